"""Results as Markdown."""

from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]


def heading(machine: Row) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def table(
    keys: tuple[str, ...], columns: dict[str, tuple[str, str]], rows: Iterable[Row]
) -> list[str]:
    """`keys` name a row. `columns` has each title's key and format."""
    cells = [[*keys, *columns], ["---"] * len(keys) + ["--:"] * len(columns)]
    for row in rows:
        figures = (
            "-" if row.get(k) is None else f"{row[k]:{form}}" for k, form in columns.values()
        )
        cells.append([*(str(row[key]) for key in keys), *figures])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]
