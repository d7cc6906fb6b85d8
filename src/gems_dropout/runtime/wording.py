"""Numbers and tables for people to read."""

import textwrap
from collections.abc import Sequence

COLUMNS = 120  # of a line
_GAP = "  "


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def wrapped(text: str, *, first: str = "", indent: int = 4) -> str:
    """`first` begins its first line. Names and flags stay whole."""
    settings = {"initial_indent": first, "subsequent_indent": " " * indent}
    return textwrap.fill(text, COLUMNS, break_long_words=False, break_on_hyphens=False, **settings) or first.rstrip()  # type: ignore[arg-type]


def table_rows(header: Sequence[str], rows: Sequence[Sequence[str | int | float]]) -> list[str]:
    """With the header. Text stands on the left of its column, and numbers on the right. The last column wraps."""
    cells = [header, *[[f"{each:,.1f}" if isinstance(each, float) else str(each) for each in row] for row in rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if isinstance(each, str) else str.rjust for each in rows[0]]
    padded = [[pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in cells]
    start = sum(widths[:-1]) + len(_GAP) * (len(widths) - 1)
    return [wrapped(row[-1].rstrip(), first=_GAP.join([*row[:-1], ""]), indent=start) for row in padded]


def table(header: Sequence[str], rows: Sequence[Sequence[str | int | float]]) -> str:
    return "\n".join(table_rows(header, rows))
