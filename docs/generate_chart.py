"""Prints docs/performance.svg from the tables in docs/performance.md. `make docs` runs it."""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

WORKS = ("GSM8K", "BANKING77", "WikiText-2")
MEASURES = {"seconds a step": 260, "peak MiB": 550}  # a column of the tables, and where its bars start
WIDTH, LONGEST_BAR, ROW = 830, 215, 24
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .head { font-weight: 600 }
.page { fill: #fff } .ours { fill: #2f6feb } .peer { fill: #9aa4b2 }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .page { fill: #0d1117 } }
"""


def rows_of(page: str, work: str) -> list[dict[str, str]]:
    """From the first table under its heading: loraworks at its defaults, and each TRL."""
    table = re.findall(r"(?:^\|.*\n)+", page[page.index(f"### {work}\n") :], re.MULTILINE)[0]
    head, _, *lines = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(head, line, strict=True)) for line in lines if not line[0].startswith("loraworks,")]


def panel(work: str, rows: list[dict[str, str]], top: int) -> Iterator[str]:
    for label, left in {work: 16, **MEASURES}.items():
        yield f'<text class="head" x="{left}" y="{top}">{label}</text>'
    for number, row in enumerate(rows, 1):
        y, kind = top + number * ROW, "ours" if row["trainer"] == "loraworks" else "peer"
        yield f'<text x="16" y="{y}">{escape(row["trainer"])}</text>'
        for measure, left in MEASURES.items():
            length = round(LONGEST_BAR * value(row[measure]) / max(value(each[measure]) for each in rows))
            yield f'<rect class="{kind}" x="{left}" y="{y - 13}" width="{length}" height="16" rx="2"/>'
            yield f'<text x="{left + length + 6}" y="{y}">{row[measure].split()[0]}</text>'


def value(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def chart(page: str) -> str:
    parts, top = [], 28
    for work in WORKS:
        rows = rows_of(page, work)
        parts += panel(work, rows, top)
        top += (len(rows) + 2) * ROW
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top - ROW}" width="{WIDTH}">',
            f"<style>{STYLE}</style>",
            '<rect class="page" width="100%" height="100%"/>',
            *parts,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    print(chart(Path(__file__).with_name("performance.md").read_text()))
