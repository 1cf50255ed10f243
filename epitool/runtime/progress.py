"""Messages and progress, sent to the `epitool` logger. The caller's handlers display them.

A record may have the attributes `code` (stable, as UserError's), `transient` (the next record
replaces it), `interim` (its task is unfinished) and `series` (the name of a group of records).
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

log = logging.getLogger("epitool")

_UPDATE_INTERVAL_SECONDS = 0.5
# Start-up time dominates the first steps, so no remaining time is estimated during this warm-up.
_WARMUP_FRACTION = 0.05
_WARMUP_SECONDS = 30


def log_info(message: str, *, code: str | None = None) -> None:
    log.info(message, extra={"code": code})


def log_warning(message: str, *, code: str) -> None:
    log.warning(message, extra={"code": code})


def log_status(message: str) -> None:
    """Log the current state, which a terminal overwrites with the next record."""
    log.info(message, extra={"transient": True})


def log_series_item(series: str, message: str) -> None:
    """Log one of many similar messages, which a handler may collapse to "N more `series`"."""
    log.info(message, extra={"series": series})


def format_remaining_time(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s left"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min left" if hours else f"{minutes} min left"


def _estimate_remaining_time(elapsed: float, completed: float, total: float) -> str:
    """Return a suffix such as ", 5 s left", which is empty during the warm-up."""
    if completed <= 0 or (completed < _WARMUP_FRACTION * total and elapsed < _WARMUP_SECONDS):
        return ""
    return f", {format_remaining_time(elapsed * max(total - completed, 0) / completed)}"


class ProgressGroup:
    """Steps that may run concurrently. `costs` maps each step's key to its work, in any unit."""

    def __init__(self, unit: str, costs: Mapping[str, float]) -> None:
        self.step_count = len(costs)
        self._unit = unit
        self._pending_costs = dict(costs)
        self._total_cost = sum(costs.values())
        self._started_steps: list[_Step] = []
        self._lock = threading.Lock()
        self._start_time = time.monotonic()

    @contextmanager
    def track_step(self, key: str, task: str) -> Iterator[None]:
        """Make each `Progress` in the context show the step's number and the group's time left.

        A key that is not in `costs`, or was tracked before, is not counted.
        """
        if key not in self._pending_costs:
            yield
            return
        with self._lock:
            step = _Step(self, len(self._started_steps) + 1, self._pending_costs.pop(key))
            self._started_steps.append(step)
        log_status(f"{self.format_status(step.number)}: {task}")
        token = _current_step.set(step)
        try:
            yield
        finally:
            _current_step.reset(token)
        step.completed_fraction = 1

    def format_status(self, number: int) -> str:
        counter = f"{self._unit} {number} of {self.step_count}"
        completed_cost = sum(step.cost * step.completed_fraction for step in self._started_steps)
        elapsed = time.monotonic() - self._start_time
        return counter + _estimate_remaining_time(elapsed, completed_cost, self._total_cost)


@dataclass
class _Step:
    group: ProgressGroup
    number: int
    cost: float
    completed_fraction: float = 0


_current_step: ContextVar[_Step | None] = ContextVar("step", default=None)


class Progress:
    """Logs a task's count, rate and remaining time, at most twice a second."""

    def __init__(self, task: str, total: int | None, unit: str) -> None:
        self.task = task
        self.total = total
        self.unit = unit
        self.completed = 0
        self.start_time = time.monotonic()
        self._last_log_time = self.start_time
        # The first `advance` includes start-up time, so the remaining time is estimated after it.
        self._baseline_time = self.start_time
        self._baseline_count = 0
        self._step = _current_step.get()

    @property
    def rate(self) -> float:
        return self.completed / max(time.monotonic() - self.start_time, 1e-9)

    def is_update_due(self) -> bool:
        return time.monotonic() - self._last_log_time > _UPDATE_INTERVAL_SECONDS

    def advance(self, amount: int) -> None:
        if not self.completed:
            self._baseline_time = time.monotonic()
            self._baseline_count = amount
        self.completed += amount
        if self.is_update_due():
            self.log_state()

    def log_state(self, detail: str = "", *, persistent: bool = False) -> None:
        """Log the state. A log file keeps every `persistent` line, and a terminal the last."""
        self._last_log_time = time.monotonic()
        total_suffix = f" of {self.total:,}" if self.total else ""
        unit = self.unit.removesuffix("s") if (self.total or self.completed) == 1 else self.unit
        detail = detail or f"{self.completed:,}{total_suffix} {unit}"
        decimals = 1 if self.rate < 10 else 0
        line = f"{self.task}: {detail}, {self.rate:,.{decimals}f} {self.unit}/s"
        if self._step and self._step.group.step_count > 1:
            if self.total:
                self._step.completed_fraction = min(self.completed / self.total, 1)
            line = f"{self._step.group.format_status(self._step.number)}: {line}"
        elif self.total and 0 < self.completed < self.total:
            line += _estimate_remaining_time(
                self._last_log_time - self._baseline_time,
                self.completed - self._baseline_count,
                self.total - self._baseline_count,
            )
        is_unfinished = self.completed < (self.total or 0)
        log.info(line, extra={"transient": not persistent, "interim": is_unfinished})
