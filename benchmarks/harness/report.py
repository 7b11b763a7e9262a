"""Results: each row is printed and saved as it comes, and at the end all are Markdown tables."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from harness import Row


class Table(NamedTuple):
    """How a benchmark's rows are laid out as a table.

    A row's other fields are its columns. Lists are only saved, and an error becomes a note.
    """

    title: str
    keys: tuple[str, ...]  # These fields name a row.
    compared: tuple[str, ...] = ()  # For a peer, these also show trtgen's figure over its own.


class Report:
    """Writes the tables to `path`.md, and all raw figures to `path`.jsonl."""

    def __init__(self, path: Path, machine: Row) -> None:
        self.path = path
        self.machine = machine
        self.rows: dict[Table, list[Row]] = defaultdict(list)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".jsonl").write_text(json.dumps(machine) + "\n")

    def add(self, table: Table, row: Row) -> None:
        self.rows[table].append(row)
        names = " ".join(str(row[key]) for key in table.keys)
        figures = ", ".join(f"{name} {_cell(row[name])}" for name in _columns(table, [row]))
        print(f"{names} | {figures}", file=sys.stderr)
        with self.path.with_suffix(".jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        self.path.with_suffix(".md").write_text(self.markdown())

    def markdown(self) -> str:
        lines = [", ".join(f"{name} {value}" for name, value in self.machine.items())]
        for table, rows in self.rows.items():
            caption = f"{table.title}."
            if table.compared and any(row["peer"] != "trtgen" for row in rows):
                caption += " In brackets is trtgen's figure over the peer's."
            lines += ["", caption, ""]
            lines += markdown_table(table, [row for row in rows if "error" not in row])
            if failed := [row for row in rows if "error" in row]:
                lines.append("")
                for row in failed:
                    names = ", ".join(str(row[key]) for key in table.keys)
                    lines.append(f"- {names}: {row['error']}")
        return "\n".join(lines) + "\n"


def markdown_table(table: Table, rows: list[Row]) -> list[str]:
    """Return the table's lines. Rows that differ only in their peer are put together."""
    by_case = defaultdict(list)
    for row in rows:
        by_case[tuple(row[key] for key in table.keys if key != "peer")].append(row)
    columns = _columns(table, rows)
    lines = [[*table.keys, *columns], ["---"] * len(table.keys) + ["--:"] * len(columns)]
    for peers_rows in by_case.values():
        ours = next((row for row in peers_rows if row.get("peer") == "trtgen"), {})
        for row in peers_rows:
            cells = [str(row[key]) for key in table.keys]
            for name in columns:
                cell = _cell(row.get(name))
                if name in table.compared and row is not ours and ours.get(name) and row.get(name):
                    cell += f" ({ours[name] / row[name]:.2f}x)"
                cells.append(cell)
            lines.append(cells)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines]


def _columns(table: Table, rows: list[Row]) -> list[str]:
    columns = []
    for row in rows:
        for name, value in row.items():
            if not isinstance(value, list | None) and name not in (*table.keys, *columns):
                columns.append(name)
    return columns


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    return "-" if value is None else str(value)
