"""Reads CSV as spreadsheets save it and as people type it, and refuses a row that is ambiguous."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

DELIMITERS = ",;\t|"
TITLE_LINES = 10  # The most above the header.


@dataclass(frozen=True)
class Header:
    line: int  # From 0.
    names: list[str]
    delimiter: str
    is_padded: bool  # Whether spaces follow each delimiter, which are then no part of a cell.


def find_header(start: str, wanted: Sequence[str], known: Sequence[str]) -> Header | None:
    """The first line that names a wanted column, with no row above it. Known names get their
    usual spelling."""
    spellings = {name.strip().casefold(): name for name in (*known, *wanted)}
    lines = start.splitlines()[: TITLE_LINES + 1]
    for number, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            names = [spellings.get(name.casefold(), name) for name in names]
            above = (len([*filter(None, own.split(delimiter))]) for own in lines[:number])
            if not set(names).isdisjoint(wanted) and max(above, default=0) < max(len(names), 2):
                is_padded = len(names) > 1 and line.count(f"{delimiter} ") >= len(names) - 1
                return Header(number, names, delimiter, is_padded)
    return None


def numbered_rows(lines: Iterator[str], header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Each with the number of its first line. csv.Error names the line of a faulty one."""
    deque(islice(lines, header.line + 1), maxlen=0)
    names, number, raw = header.names, header.line + 2, list[str]()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise csv.Error(f"line {number - 1} has two columns named {twice[0]!r}")

    def noted() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    padded = header.is_padded
    try:
        for cells in csv.reader(
            noted(), delimiter=header.delimiter, skipinitialspace=padded, strict=True
        ):
            if len(names) == 1 < len(cells):  # With one column, a comma parts nothing.
                cells = ["".join(raw).removesuffix("\n")]
            if any(cell.strip() for cell in cells) and not _repeats(cells, names):
                if len(cells) < len([*filter(None, names)]) or any(cells[len(names) :]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
                yield number, dict(zip(names, cells, strict=False))
            number += len(raw)
            raw.clear()
    except csv.Error as error:
        advice = f'put a cell with {header.delimiter!r} or " in quotes, and double each " in it'
        raise csv.Error(f"line {number}: {error}. If need be, {advice}") from error


def _repeats(cells: list[str], names: list[str]) -> bool:
    """The header, as where files were joined."""
    return [cell.strip().casefold() for cell in cells] == [name.casefold() for name in names]
