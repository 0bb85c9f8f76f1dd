"""How a classifier that is trained with the defaults compares with logistic regression on the frozen encoder.

    python -m benchmarks.classifiers DATA [--task banking77] [--sizes 10 30 all 400rows] [--draws 3]

A job has only `base_model` and a random draw of the training file. A size is a number of examples of each
label, or of rows whatever their labels. A draw of `all` is the file in another order. The frozen encoder gets
every row of the same draw, and chooses its regularisation by cross-validation. Nothing is chosen on the test
file. Exits with 1 unless the defaults have the highest mean accuracy at every size.
"""

import argparse
import csv
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from transformers import AutoModel, AutoTokenizer

import loraworks

Row = tuple[str, str]  # a text and its label
_INVERSE_PENALTIES = [1, 3, 10, 30, 100, 300, 1000]  # scikit-learn's C, for embeddings of length 1


def banking77(folder: Path, split: str) -> list[Row]:
    with (folder / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def goemotions(folder: Path, split: str) -> list[Row]:
    """Return the comments that have one emotion. The corpus's small dev file serves for training."""
    names = (folder / "labels.txt").read_text().split()
    lines = (folder / ("dev.tsv" if split == "train" else "test.tsv")).read_text("utf-8").strip().split("\n")
    cells = (line.split("\t") for line in lines)
    return [(text, names[int(emotions)]) for text, emotions, *_ in cells if "," not in emotions]


TASKS = {"banking77": banking77, "goemotions": goemotions}


def drawn(rows: list[Row], size: str, seed: int) -> list[Row]:
    shuffled, taken, kept = random.Random(seed).sample(rows, len(rows)), Counter[str](), []
    if size.endswith("rows"):
        return shuffled[: int(size.removesuffix("rows"))]
    for text, label in shuffled:
        taken[label] += 1
        if size == "all" or taken[label] <= int(size):
            kept.append((text, label))
    return kept


def fine_tuned(settings: dict[str, object], rows: list[Row], texts: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "train.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "category"), *rows])
        report = loraworks.train(settings | {"dataset_path": path}, run := Path(folder, "run"))
        verdicts = [verdict["code"] for verdict in report["verdicts"]]
        print(f"{len(rows):,} rows, {report['steps']} steps, verdicts: {verdicts}", file=sys.stderr)
        return [each["category"] for each in loraworks.load(run).predict(texts)]


class FrozenEncoder:
    """Logistic regression on mean-pooled, normalised embeddings, in plain transformers and scikit-learn."""

    def __init__(self, encoder: str, texts: set[str]) -> None:
        tokenizer, model = AutoTokenizer.from_pretrained(encoder), AutoModel.from_pretrained(encoder)
        by_length, self._embeddings = sorted(texts, key=lambda text: (len(text), text)), {}
        for batch in (by_length[start : start + 32] for start in range(0, len(by_length), 32)):
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            with torch.no_grad():
                summed = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            self._embeddings |= zip(batch, torch.nn.functional.normalize(summed).numpy(), strict=True)
        self._fitted = cache(self._fit)

    def _embed(self, texts: list[str]) -> np.ndarray:
        return np.stack([self._embeddings[text] for text in texts])

    def _fit(self, rows: frozenset[Row]) -> GridSearchCV:
        texts, labels = zip(*random.Random(0).sample(sorted(rows), len(rows)), strict=True)
        search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": _INVERSE_PENALTIES}, cv=3)
        print(f"The baseline chose {search.fit(self._embed(texts), labels).best_params_}.", file=sys.stderr)
        return search

    def predict(self, rows: list[Row], texts: list[str]) -> list[str]:
        return self._fitted(frozenset(rows)).predict(self._embed(texts)).tolist()


def summary(accuracies: list[float]) -> str:
    return f"{mean(accuracies):.2%} ({', '.join(f'{each:.2%}' for each in accuracies)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with banking77/ or goemotions/")
    parser.add_argument("--task", choices=TASKS, default="banking77")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sizes", nargs="+", default=["10", "30", "all"])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--no-frozen", action="store_true", help="leave the frozen encoder out")
    parser.add_argument("--first-release", action="store_true", help="train with defaults_version 1 too")
    asked = parser.parse_args()
    train, test = (TASKS[asked.task](asked.data / asked.task, split) for split in ("train", "test"))
    texts, job, met = [text for text, _ in test], {"base_model": asked.encoder}, []
    draws = {size: [drawn(train, size, seed) for seed in range(asked.draws)] for size in asked.sizes}

    methods: dict[str, Callable[[list[Row], list[str]], list[str]]] = {"defaults": partial(fine_tuned, job)}
    if not asked.no_frozen:
        used = {text for each in draws.values() for rows in each for text, _ in rows}
        methods["frozen encoder"] = FrozenEncoder(asked.encoder, used | {*texts}).predict
    if asked.first_release:
        methods["first release's defaults"] = partial(fine_tuned, job | {"defaults_version": 1})

    def accuracy(predictions: list[str]) -> float:
        found = mean(given == label for given, (_, label) in zip(predictions, test, strict=True))
        print(f"Its test accuracy is {found:.2%}.", file=sys.stderr)
        return found

    print(f"| size | {' | '.join(methods)} |\n|---{'|---' * len(methods)}|")
    for size, files in draws.items():
        ours, *others = ([accuracy(method(rows, texts)) for rows in files] for method in methods.values())
        print(f"| {size} | {' | '.join(map(summary, (ours, *others)))} |", flush=True)
        met += [mean(ours) > mean(other) for other in others]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
