"""Results on stdout, and messages and progress on stderr.

A result is TSV or JSON with every column, or on a terminal what the command's renderer draws.
"""

import contextlib
import json
import logging
import math
import os
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from epitool.cli.terminal import (
    PAIR_VIEW,
    Renderer,
    TableView,
    Terminal,
    escape_control_characters,
    is_missing,
    render_pairs,
)
from epitool.formats.rows import Rows
from epitool.formats.spreadsheet import escape_cell
from epitool.runtime.progress import log, log_info

_PROGRESS_LOG_INTERVAL_SECONDS = 10  # when stderr is not a terminal
_MAX_SERIES_LENGTH = 8
_PREVIEW_ROW_COUNT = 40
_ERASE_LINE = "\r\x1b[K"


def _get_stderr_width() -> int:
    """Get the width of stderr's terminal, which remains attached when stdout is piped."""
    return os.get_terminal_size(sys.stderr.fileno()).columns or 80


def _discard_stream(stream: Any) -> None:
    """Redirect a stream that failed to the null device, or its flush at exit would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _write_stderr(text: str) -> None:
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        _discard_stream(sys.stderr)


def _clear_progress() -> None:
    if sys.stderr.isatty():
        _write_stderr(_ERASE_LINE)


def print_message(message: str) -> None:
    """Print to stderr. On a terminal, wrap between words, and never within a path or a flag."""
    lines = [escape_control_characters(line) for line in message.split("\n")]
    if sys.stderr.isatty():
        wrapper = textwrap.TextWrapper(
            _get_stderr_width(),
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines = [wrapper.fill(line) for line in lines]
    _clear_progress()
    _write_stderr("\n".join(lines) + "\n")


class _MessageHandler(logging.Handler):
    """Prints each distinct message once, and the first few of a series with a count of the rest."""

    def __init__(self, respell: Callable[[str], str]) -> None:
        super().__init__()
        self._respell = respell
        self._seen_messages: set[str] = set()
        self._series_counts: Counter[str] = Counter()
        self._omitted_counts: Counter[str] = Counter()
        self._last_progress_time = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        message = self._respell(record.getMessage())
        is_interim = getattr(record, "interim", False) and sys.stderr.isatty()
        if is_interim or getattr(record, "transient", False):
            self._print_progress(message)
            return
        if message in self._seen_messages:
            return
        self._seen_messages.add(message)
        if series := getattr(record, "series", None):
            self._series_counts[series] += 1
            if self._series_counts[series] > _MAX_SERIES_LENGTH:
                self._omitted_counts[series] += 1
                self._print_progress(message)
                return
        else:
            self.flush()
        if record.levelno >= logging.WARNING:
            code = getattr(record, "code", None)
            message = f"Warning: {message} [{code}]" if code else f"Warning: {message}"
        print_message(message)

    def flush(self) -> None:
        for series, count in self._omitted_counts.items():
            print_message(f"And {count:,} more: {series}.")
        self._omitted_counts.clear()

    def _print_progress(self, message: str) -> None:
        if sys.stderr.isatty():
            line = escape_control_characters(message)[: _get_stderr_width() - 1]
            _write_stderr(f"{_ERASE_LINE}{line}\r")
        elif time.monotonic() - self._last_progress_time > _PROGRESS_LOG_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            print_message(message)


def _flush_messages() -> None:
    """Print the counts of omitted messages, and erase the progress line."""
    for handler in log.handlers:
        handler.flush()
    _clear_progress()


@contextlib.contextmanager
def display_messages(respell: Callable[[str], str] = str) -> Iterator[None]:
    """Print the logger's records to stderr within the context, each passed through `respell`."""
    previous_state = log.handlers, log.propagate
    log.handlers = [_MessageHandler(respell)]
    log.propagate = False
    try:
        yield
    finally:
        _flush_messages()
        log.handlers, log.propagate = previous_state


@contextlib.contextmanager
def _translate_stdout_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _discard_stream(sys.stdout)
        raise OSError(error.errno, error.strerror, "standard output") from None


def write_stdout(chunks: Iterable[str | bytes]) -> None:
    """Write the chunks. A reader that closes the pipe early is not an error."""
    with contextlib.suppress(BrokenPipeError):
        for chunk in chunks:
            if sys.stdout.isatty():
                _clear_progress()
            with _translate_stdout_errors():
                sys.stdout.buffer.write(chunk.encode() if isinstance(chunk, str) else chunk)
        with _translate_stdout_errors():
            sys.stdout.flush()


def _format_tsv_value(value: Any) -> str:
    if is_missing(value):
        return "NA"
    if isinstance(value, bool):
        return str(int(value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _format_tsv(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    yield "\t".join(map(escape_cell, columns)) + "\n"
    for row in rows:
        yield "\t".join(escape_cell(_format_tsv_value(row.get(name))) for name in columns) + "\n"


def _to_json_value(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format_json_array(rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    separator = "["
    for row in rows:
        text = json.dumps({name: _to_json_value(value) for name, value in row.items()})
        yield f"{separator}\n{text}"
        separator = ","
    yield "[]\n" if separator == "[" else "\n]\n"


def print_rows(result: Iterable[Mapping[str, Any]], as_json: bool, renderer: Renderer) -> None:
    """Print rows as JSON, as TSV, or on a terminal with `renderer`."""
    rows = [dict(row) for row in result]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = sorted(names, key=lambda name: name == "verdict")  # the longest text goes last
    if as_json:
        write_stdout(_format_json_array({name: row.get(name) for name in columns} for row in rows))
    elif rows and sys.stdout.isatty():
        _flush_messages()
        renderer(Terminal(), rows)
    elif rows:
        write_stdout(_format_tsv(columns, rows))


def _collect_preview_rows(tables: Iterable[Any], view: TableView) -> tuple[Rows, str]:
    """Return the rows to show, and a description of the others, which is empty if there are none.

    Only a view that selects rows reads the whole stream.
    """
    import pyarrow as pa

    if view.select_rows is None:
        rows: Rows = []
        for table in tables:
            rows += table.slice(0, _PREVIEW_ROW_COUNT + 1).to_pylist()
            if len(rows) > _PREVIEW_ROW_COUNT:
                return rows[:_PREVIEW_ROW_COUNT], f"rows after the first {_PREVIEW_ROW_COUNT}"
        return rows, ""
    selected: list[Any] = []
    row_count = 0
    for table in tables:
        row_count += len(table)
        candidates = pa.concat_tables([*selected, table])
        selected = [candidates.take(view.select_rows(candidates)[:_PREVIEW_ROW_COUNT])]
    rows = [row for table in selected for row in table.to_pylist()]
    if len(rows) == row_count:
        return rows, ""
    return rows, f"{row_count - len(rows):,} of {row_count:,} rows ({view.selection_note})"


def _print_preview(tables: Iterable[Any], view: TableView) -> None:
    rows, hidden_rows = _collect_preview_rows(tables, view)
    if not rows:
        log_info("The result has no rows.")
        return
    _flush_messages()
    hidden_columns = render_pairs(Terminal(), rows, view)
    omissions = [hidden_rows] if hidden_rows else []
    if len(hidden_columns) > 3:
        omissions.append(f"{len(hidden_columns)} more columns")
    elif hidden_columns:
        omissions.append(", ".join(f"column {name}" for name in hidden_columns))
    if omissions:
        print_message(f"Not shown: {'; '.join(omissions)}. Redirect or pipe the output to get all.")


def print_tables(tables: Iterable[Any], as_json: bool, view: TableView = PAIR_VIEW) -> None:
    """Stream Arrow tables as JSON or TSV. On a terminal, print only what `view` selects."""
    from epitool.formats.tables.writer import format_tables

    if as_json:
        batches = (batch for table in tables for batch in table.to_batches(10_000))
        write_stdout(_format_json_array(row for batch in batches for row in batch.to_pylist()))
    elif sys.stdout.isatty():
        _print_preview(tables, view)
    else:
        write_stdout(format_tables(tables))
