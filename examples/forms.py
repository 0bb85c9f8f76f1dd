"""Draws made-up ferry booking forms, with a table that says what is to be read from each.

python examples/forms.py [FOLDER]
"""

import csv
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

QUESTION = "What is the booking code on this form?"
_PORTS = "Arran Bute Coll Eigg Gigha Harris Iona Jura Lewis Mull Skye Tiree".split()


def _code(rng: random.Random) -> str:
    return f"{''.join(rng.choices('ABCDEFGHKLMNPRSTUVWXYZ', k=2))}-{rng.randrange(1000, 10_000)}"


def form(rng: random.Random) -> tuple[Image.Image, str]:
    """Return a form and its booking code. Two other fields hold codes that look alike, in any order."""
    fields = {name: _code(rng) for name in ("Booking", "Vehicle", "Invoice")}
    fields |= {"Port": rng.choice(_PORTS), "Fare": f"{rng.randrange(10, 99)} crowns"}
    image = Image.new("RGB", (400, 300), tuple(rng.randrange(225, 256) for _ in range(3)))
    draw, font, left = ImageDraw.Draw(image), ImageFont.load_default(22), rng.randrange(15, 50)
    draw.text((left, 12), "ISLAND FERRIES", "navy", ImageFont.load_default(26))
    for row, name in enumerate(rng.sample(list(fields), len(fields))):
        top = 60 + 46 * row
        draw.text((left, top + 5), name, "black", font)
        draw.rectangle((left + 120, top, left + 330, top + 36), outline="grey")
        draw.text((left + 130, top + 5), fields[name], "black", font)
    return image, fields["Booking"]


def write(folder: Path, name: str, count: int) -> Path:
    """Write `<name>.csv` and its pictures. The name seeds them."""
    rng, table = random.Random(name), folder / f"{name}.csv"
    (folder / name).mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["image", "question", "answer"])
        for number in range(count):
            image, code = form(rng)
            image.save(folder / name / f"{number}.png")
            rows.writerow([f"{name}/{number}.png", QUESTION, code])
    return table


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("forms")
    print(write(target, "train", 120), write(target, "test", 50), sep="\n")
