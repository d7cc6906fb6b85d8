"""Numbers and tables for people to read."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def table(header: Sequence[str], rows: Sequence[Sequence[str | int | float]]) -> str:
    """Text stands on the left of its column, and numbers on the right."""
    cells = [header, *[[f"{each:,.1f}" if isinstance(each, float) else str(each) for each in row] for row in rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if isinstance(each, str) else str.rjust for each in rows[0]]
    lines = ["  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in cells]
    return "\n".join(map(str.rstrip, lines))
