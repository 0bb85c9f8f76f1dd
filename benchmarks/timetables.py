"""A task with a checkable answer: finding one number in a made-up timetable of three ferries.

python -m benchmarks.timetables > examples/timetables.jsonl
"""

import json
import random

_PLACES = "Arran Bute Coll Eigg Fetlar Gigha Harris Iona Jura Lewis Mull Rum Skye Tiree Unst Yell".split()
_FACTS = "The ferry to {} takes {} minutes and costs {} crowns."
_QUESTIONS = ("How many minutes does the ferry to {} take?", "How many crowns does the ferry to {} cost?")
_FERRIES, _EXAMPLE_ROWS = 3, 200


def _row(rng: random.Random) -> dict[str, str | int]:
    """The six numbers all differ, so a guess among those of the right unit is right once in three."""
    numbers = iter(rng.sample(range(10, 100), _FERRIES * len(_QUESTIONS)))
    ferries = {place: [next(numbers) for _ in _QUESTIONS] for place in rng.sample(_PLACES, _FERRIES)}
    timetable = " ".join(_FACTS.format(place, *facts) for place, facts in ferries.items())
    place, fact = rng.choice(list(ferries)), rng.randrange(len(_QUESTIONS))
    prompt = f"{timetable}\n{_QUESTIONS[fact].format(place)} Answer in one sentence."
    return {"prompt": prompt, "answer": ferries[place][fact]}


def as_jsonl(count: int, seed: int) -> str:
    rng = random.Random(seed)
    return "".join(json.dumps(_row(rng)) + "\n" for _ in range(count))


if __name__ == "__main__":
    print(as_jsonl(_EXAMPLE_ROWS, seed=0), end="")
