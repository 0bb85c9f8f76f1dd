"""Cells to rows: finding a table's header, for CSV and spreadsheets alike."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from loraworks.data import limits
from loraworks.data.rows import ROW_TOO_LARGE, Reading, Row, RowError
from loraworks.errors import DataError

HEADER_SEARCH_ROWS = 30

Cells = tuple[int, list[str]]  # a line's number and its cells


def find_header(head: Sequence[Cells], reading: Reading) -> int | None:
    """The index of the first line whose cells name a shape that we know."""
    widths = Counter(_width(cells) for _, cells in head)
    found = [i for i, (_, cells) in enumerate(head) if reading.is_header(cells)]
    # A title of one word, such as "Messages", is no header of the wider table under it.
    wide = [i for i in found if _width(head[i][1]) > 1 or widths[1] >= len(head) / 2]
    return next(iter(wide or found), None)


def table_rows(name: str, unit: str, table: Iterator[Cells], reading: Reading) -> Iterator[Row]:
    table = (line for line in table if _width(line[1]))
    head = list(islice(table, HEADER_SEARCH_ROWS))
    if not head:
        return
    at = find_header(head, reading)
    if at is None and not reading.by_position:
        # No shape is known. Take the likeliest header, so that the refusal lists its names.
        widest = max(_width(cells) for _, cells in head)
        at = next(i for i, (_, cells) in enumerate(head) if _width(cells) >= min(2, widest))
    header = [] if at is None else [cell.strip() for cell in head[at][1]]
    if at:
        reading.tally.note(f"{name}: the header is {unit} {head[at][0]}; what stands above it was not read.")
    if len(header) > limits.COLUMNS:
        raise DataError(f"{name} has more than the limit of {limits.COLUMNS:,} columns.")
    names = [] if reading.by_position else _column_names(header)

    for number, cells in chain(head[0 if at is None else at + 1 :], table):
        if header and cells[0].strip("\ufeff ") == header[0] and [c.strip() for c in cells[1:]] == header[1:]:
            reading.tally.note(f"{name}: the header comes again further down, and was not read as data.")
        elif sum(map(len, cells)) > limits.ROW_BYTES:
            raise DataError(f"{name} {unit} {number} {ROW_TOO_LARGE}")
        elif reading.by_position:
            yield Row(name, unit, number, {str(i): cell for i, cell in enumerate(cells, 1)})
        elif _width(cells[len(names) :]):
            problem = (
                f"it has {len(cells)} cells, but the header has {len(names)}. "
                "Quote any cell that holds a separator."
            )
            yield Row(name, unit, number, RowError(problem))
        else:
            padded = chain(cells, [""] * len(names))
            yield Row(name, unit, number, {n: cell for n, cell in zip(names, padded, strict=False) if n})


def _width(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip(" \t\n\x1a")) for cell in cells)


def _column_names(header: list[str]) -> list[str]:
    """Unnamed columns stay empty. A repeated name gets a space, so that both are seen as candidates."""
    seen: Counter[str] = Counter()
    names = []
    for name in header:
        names.append(name and name + " " * seen[name])
        seen[name] += 1
    return names
