"""Finds the table in a CSV file, as people save and type them."""

import csv
import difflib
import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")

    def by_column(self, header: Sequence[str]) -> dict[str, str]:
        # Either fault would move the numbers that follow it to other columns.
        if len(self.cells) < len(header):
            raise ValueError(f"it has {len(self.cells)} cells, and the header {len(header)}")
        if any(cell[:1].isdigit() for cell in self.cells[len(header) :]):
            raise ValueError(
                "it has more numbers than the header has columns; is one split in two?"
            )
        return {name: cell for name, cell in zip(header, self.cells, strict=False) if cell}


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def read(
    path: Path, required: Collection[str], optional: Collection[str]
) -> tuple[list[str], list[Row]]:
    """The columns' names, and the rows below them. The header is the line that names the most."""
    known = {*required, *optional}

    def score(row: Row) -> int:
        return len(known.intersection(map(_column_name, row.cells)))

    try:
        text = path.read_text(encoding="utf-8-sig")
        splits = [_rows(text, delimiter) for delimiter in _DELIMITERS]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a CSV file in UTF-8; save it as one ({error})") from None
    rows = max(splits, key=lambda rows: max(map(score, rows), default=0))
    if max(map(score, rows), default=0) < 2:
        raise ValueError(
            f"{path} has no header: a line must name the columns {', '.join(required)}"
        )

    first = max(rows, key=score)
    header = list(map(_column_name, first.cells))
    while not header[-1]:
        header.pop()
    if fault := _fault_of(header, required, known):
        raise ValueError(f"{path}, line {first.line}: {fault}")
    # Files that were joined end to end repeat their header.
    return header, [row for row in rows if row.line > first.line and score(row) < score(first)]


def _fault_of(header: list[str], required: Collection[str], known: set[str]) -> str | None:
    missing = sorted(known.difference(header))
    for name in filter(None, header):
        if name in known and header.count(name) > 1:
            return f"the header has two columns named {name!r}"
        # A misspelt column would otherwise give way to its default without a word.
        similar = difflib.get_close_matches(name, missing, 1, cutoff=0.75)
        similar += [each for each in missing if each.startswith(name) or name.startswith(each)]
        if name not in known and similar:
            return f"the column {name!r} is unknown; if it is {similar[0]!r}, name it so"
    lacking = [name for name in required if name in missing]
    return f"the header has no column {lacking[0]!r}" if lacking else None
