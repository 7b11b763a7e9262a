"""Results: each row is printed and saved as it comes, and at the end all are Markdown tables."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from harness import Row


class Table(NamedTuple):
    """A row's other fields are its columns. Lists are only saved, and an error becomes a note."""

    title: str
    keys: tuple[str, ...]  # the fields that name a row
    compared: tuple[str, ...] = ()  # for a peer, these also show trtgen's figure over its own


class Report:
    """Writes `path` as .md, and as .jsonl with all raw figures."""

    def __init__(self, path: Path, machine: Row) -> None:
        self.path, self.machine = path, machine
        self.rows: dict[Table, list[Row]] = defaultdict(list)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".jsonl").write_text(json.dumps(machine) + "\n")

    def add(self, table: Table, row: Row) -> None:
        self.rows[table].append(row)
        figures = (f"{name} {_cell(row[name])}" for name in _columns([row], table.keys))
        print(*(row[key] for key in table.keys), "|", ", ".join(figures), file=sys.stderr)
        with self.path.with_suffix(".jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        self.path.with_suffix(".md").write_text(self.markdown())

    def markdown(self) -> str:
        lines = [", ".join(f"{name} {value}" for name, value in self.machine.items())]
        for table, rows in self.rows.items():
            ratios = table.compared and any(row["peer"] != "trtgen" for row in rows)
            legend = " In brackets is trtgen's figure over the peer's." if ratios else ""
            lines += ["", f"{table.title}.{legend}", ""]
            lines += grid(table, [row for row in rows if "error" not in row])
            lines += [""] * any("error" in row for row in rows)
            for row in (row for row in rows if "error" in row):
                lines.append(f"- {', '.join(str(row[key]) for key in table.keys)}: {row['error']}")
        return "\n".join(lines) + "\n"


def grid(table: Table, rows: list[Row]) -> list[str]:
    def case(row: Row) -> tuple[Any, ...]:
        return tuple(row[key] for key in table.keys if key != "peer")

    def figure(row: Row, name: str) -> str:
        own = ours.get(case(row), row)
        if name in table.compared and own is not row and own.get(name) and row.get(name):
            return f"{_cell(row[name])} ({own[name] / row[name]:.2f}x)"
        return _cell(row.get(name))

    ours = {case(row): row for row in rows if row.get("peer") == "trtgen"}
    order, columns = list(map(case, rows)), _columns(rows, table.keys)
    cells = [[*table.keys, *columns], ["---"] * len(table.keys) + ["--:"] * len(columns)]
    for row in sorted(rows, key=lambda row: order.index(case(row))):
        cells.append([str(row[key]) for key in table.keys] + [figure(row, c) for c in columns])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]


def _columns(rows: list[Row], keys: tuple[str, ...]) -> list[str]:
    shown = (n for row in rows for n, value in row.items() if not isinstance(value, list | None))
    return [name for name in dict.fromkeys(shown) if name not in keys]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    return "-" if value is None else str(value)
