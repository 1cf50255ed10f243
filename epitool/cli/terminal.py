"""Tables, listings and paragraphs that fit a terminal's width, and the generic renderers.

Rich is imported where it is used, since a command whose output is redirected does not need it.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from epitool.formats.rows import Row, Rows

ALL_COLUMNS_HINT = "For every column, pipe the output or pass --json."
_COLUMN_GAP = 2
_MIN_WRAPPED_WIDTH = 20
# Columns whose integers are printed without thousands separators.
_UNGROUPED_COLUMN = re.compile("start|end|tss|row|seed|position", re.IGNORECASE)
_HEADER_RULE_BOX = "    \n    \n ─  \n    \n    \n    \n    \n    \n"
# The columns of pairs or links that are kept first, when the terminal is too narrow for all.
_PRIORITY_PAIR_COLUMNS = (
    *("variant", "rank", "nearest", "gene", "promoter_name", "TargetGene", "GeneSymbol"),
    *("enhancer", "score", "Score", "sample", "label", "distance", "promoter", "held_out", "fold"),
)
_MAX_LISTED_COLUMNS = 25


def escape_control_characters(text: str) -> str:
    """Escape them, so that text from a file cannot inject terminal control sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def format_value(value: Any, column: str = "") -> str:
    if is_missing(value):
        return "NA"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return str(value) if _UNGROUPED_COLUMN.search(column) else f"{value:,}"
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.3g}"
    return escape_control_characters(str(value))


def list_nonempty_columns(rows: Rows) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if not all(is_missing(row.get(name)) for row in rows)]


def _measure_column(rows: Rows, column: str) -> int:
    from rich.cells import cell_len

    values = (format_value(row.get(column), column) for row in rows)
    return max(map(cell_len, [format_value(column), *values]))


def _to_text(value: Any, column: str = "", style: str = "") -> Any:
    """Convert to Rich's `Text`, in which brackets are not markup."""
    from rich.text import Text

    return Text(format_value(value, column), style)


class Terminal:
    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console()

    def print_paragraph(self, text: str, style: str = "", indent: int = 0) -> None:
        from rich.padding import Padding

        self._console.print(Padding(_to_text(text, style=style), (0, 0, 0, indent), expand=False))

    def print_answer(self, question: str, answer: str, style: str) -> None:
        self._console.print(_to_text(f"  {question} ").append(answer, style))

    def print_blank_line(self) -> None:
        self._console.print()

    def print_listing(self, row: Row) -> None:
        """Print a line for each value that is not missing, after its column name."""
        from rich.table import Table

        grid = Table.grid(padding=(0, _COLUMN_GAP))
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(overflow="fold")
        for name in list_nonempty_columns([row]):
            grid.add_row(_to_text(name), _to_text(row[name], name))
        self._console.print(grid)

    def select_fitting_columns(self, rows: Rows, columns: Sequence[str]) -> list[str]:
        """Select the longest prefix of `columns` that fits the width, and at least two."""
        total_width = 0
        for index, name in enumerate(columns):
            total_width += _measure_column(rows, name)
            if index >= 2 and total_width > self._console.width:
                return list(columns[:index])
            total_width += _COLUMN_GAP
        return list(columns)

    def print_table(self, rows: Rows, columns: Sequence[str], wrapped_column: str = "") -> None:
        """Print a table. Only `wrapped_column` wraps, unless the others exceed the width too."""
        from rich.box import Box
        from rich.table import Table

        widths = {name: _measure_column(rows, name) for name in columns}
        available_width = self._console.width - _COLUMN_GAP * (len(columns) - 1)
        if wrapped_column in widths:
            remaining_width = available_width - sum(widths.values()) + widths[wrapped_column]
            max_width = max(remaining_width, _MIN_WRAPPED_WIDTH)
            widths[wrapped_column] = min(widths[wrapped_column], max_width)
        while sum(widths.values()) > max(available_width, len(widths)):
            widths[max(widths, key=widths.__getitem__)] -= 1
        padding = (0, _COLUMN_GAP - 1, 0, 0)
        table = Table(box=Box(_HEADER_RULE_BOX), show_edge=False, pad_edge=False, padding=padding)
        for name, width in widths.items():
            is_text = any(isinstance(row.get(name), str | bool) for row in rows)
            table.add_column(
                _to_text(name), justify="left" if is_text else "right", overflow="fold", width=width
            )
        for row in rows:
            table.add_row(*(_to_text(row.get(name), name) for name in columns))
        self._console.print(table)

    def print_wide_table(self, rows: Rows, columns: Sequence[str]) -> None:
        """Print every column, in as many tables as necessary. Each repeats the first column."""
        key_column, *remaining_columns = columns
        while True:
            shown_columns = self.select_fitting_columns(rows, [key_column, *remaining_columns])
            self.print_table(rows, shown_columns)
            remaining_columns = remaining_columns[len(shown_columns) - 1 :]
            if not remaining_columns:
                return
            self.print_blank_line()

    def print_constant_columns(self, rows: Rows, columns: Sequence[str]) -> list[str]:
        """Print in one line the `columns` that are constant, and return those that vary."""
        nonempty = [name for name in columns if name in list_nonempty_columns(rows)]
        constant = [name for name in nonempty if len({row.get(name) for row in rows}) == 1]
        if constant:
            self.print_paragraph(
                ", ".join(f"{name} {format_value(rows[0][name])}" for name in constant)
            )
        return [name for name in nonempty if name not in constant]

    def print_summary(
        self, rows: Rows, keys: Sequence[str], columns: Sequence[str], required: Sequence[str]
    ) -> None:
        """Print the `keys` that identify a row, the `required` columns, and others that fit."""
        nonempty = [name for name in columns if name in list_nonempty_columns(rows)]
        if len(rows) == 1:
            self.print_listing({name: rows[0].get(name) for name in [*keys, *nonempty]})
            return
        varying_keys = self.print_constant_columns(rows, keys)
        by_priority = sorted(nonempty, key=lambda name: name not in required)
        shown = {*required, *self.select_fitting_columns(rows, [*varying_keys, *by_priority])}
        self.print_table(rows, [*varying_keys, *(name for name in nonempty if name in shown)])


# Draws a command's rows, of which there is at least one.
type Renderer = Callable[[Terminal, Rows], None]


def render_all_columns(terminal: Terminal, rows: Rows) -> None:
    if len(rows) == 1:
        terminal.print_listing(rows[0])
    else:
        terminal.print_wide_table(rows, list_nonempty_columns(rows) or list(rows[0]))


def _merge_coordinates(row: Row) -> Row:
    """Merge each element's three coordinate columns into one, as in "chr1:100-200"."""
    regions = {}
    merged_columns = set()
    for element in (name.removesuffix("_chrom") for name in row if name.endswith("_chrom")):
        columns = [f"{element}_{field}" for field in ("chrom", "start", "end")]
        if element not in row and all(name in row for name in columns):
            regions[element] = "{}:{}-{}".format(*(row[name] for name in columns))
            merged_columns.update(columns)
    return regions | {name: value for name, value in row.items() if name not in merged_columns}


@dataclass(frozen=True)
class TableView:
    """The part of a streamed table that a terminal shows. Redirected output does not use it."""

    priority_columns: Sequence[str] = _PRIORITY_PAIR_COLUMNS  # kept first, if not all fit
    omitted_columns: Sequence[str] = ()
    wrapped_column: str = ""  # always shown
    # Maps an Arrow table to the indices of the rows to show, in order. Default: the first rows.
    select_rows: Callable[[Any], Any] | None = None
    selection_note: str = ""  # describes `select_rows`, in the message that counts hidden rows


PAIR_VIEW = TableView()


def sort_descending(values: Any) -> Any:
    """Return the indices that sort an Arrow array stably, with missing values last."""
    import pyarrow.compute as pc

    return pc.array_sort_indices(values, order="descending")


def _is_redundant_column(rows: Rows, column: str) -> bool:
    """Test whether `column` is empty, or is a name that repeats coordinates. A score never is."""
    if column in ("score", "Score"):
        return False
    element = column.removesuffix("_name")
    return all(
        is_missing(row[column]) or (element != column and row[column] == row.get(element))
        for row in rows
    )


def render_pairs(terminal: Terminal, rows: Rows, view: TableView = PAIR_VIEW) -> list[str]:
    """Draw rows of a streamed table, and return the columns with values that are not shown."""
    rows = [_merge_coordinates(row) for row in rows]
    informative_columns = [name for name in rows[0] if not _is_redundant_column(rows, name)]
    columns = [name for name in informative_columns if name not in view.omitted_columns]
    if len(rows) == 1 and len(columns) <= _MAX_LISTED_COLUMNS:
        terminal.print_listing({name: rows[0][name] for name in columns})
    else:
        by_priority = dict.fromkeys([*view.priority_columns, *columns])
        candidates = [name for name in by_priority if name in columns]
        fitting_columns = {*terminal.select_fitting_columns(rows, candidates), view.wrapped_column}
        columns = [name for name in columns if name in fitting_columns]
        columns.sort(key=lambda name: name not in ("variant", "group"))
        terminal.print_table(rows, columns, view.wrapped_column)
    return [name for name in informative_columns if name not in columns]
