"""Execution of independent fits, locally or on a Dask cluster that shares the store."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from epitool.errors import UserError, import_extra, require
from epitool.registry import NetworkParameters, TreeParameters
from epitool.runtime import parallel
from epitool.runtime.progress import ProgressGroup, log_info, log_warning
from epitool.store.records import FITS
from epitool.store.store import Store
from epitool.training.fit_tasks import ExampleLoader, FitTask, execute_fit

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.2
_WORKER_TIMEOUT_VARIABLE = "EPITOOL_WORKER_TIMEOUT"
_DEFAULT_WORKER_TIMEOUT = 600  # seconds


def _estimate_cost(fit: FitTask) -> int:
    """Estimate the work as pairs times passes, which suffices to weight the progress display."""
    pair_count = sum(cell.record.pair_count for cell in fit.data.cells)
    settings = fit.config.settings
    if isinstance(settings, NetworkParameters):
        # Class balancing roughly doubles the size of an epoch.
        return pair_count * (settings.epochs + 2 * settings.augment_epochs)
    return pair_count * settings.trees if isinstance(settings, TreeParameters) else pair_count


def create_progress_group(store: Store, fits: Sequence[FitTask]) -> ProgressGroup:
    """Create a progress group for `fits` and their prerequisites, except the cached ones."""
    tasks = [task for fit in fits for task in (*fit.prerequisites, fit)]
    costs = {task.key: _estimate_cost(task) for task in tasks if not store.find(FITS, task.key)}
    return ProgressGroup("Fit", costs)


def _run_fits_locally(fits: Sequence[FitTask], progress: ProgressGroup) -> None:
    loader = ExampleLoader()

    def execute_with_progress(fit: FitTask) -> None:
        with progress.track_step(fit.key, fit.description):
            execute_fit(fit, loader)

    if fits[0].spec.fits_serially:
        for fit in fits:
            execute_with_progress(fit)
    else:
        parallel.map_parallel_blas(execute_with_progress, fits)


def _get_worker_timeout() -> float:
    """Get the number of seconds for which the cluster may have no workers."""
    value = os.environ.get(_WORKER_TIMEOUT_VARIABLE) or _DEFAULT_WORKER_TIMEOUT
    try:
        timeout = float(value)
    except ValueError:
        timeout = math.nan
    require(
        timeout > 0,
        f"{_WORKER_TIMEOUT_VARIABLE} must be a positive number of seconds or inf, not {value!r}.",
        code="invalid_environment",
    )
    return timeout


def _count_workers(client: Any, address: str) -> int:
    try:
        return len(client.nthreads())
    except OSError as error:
        raise UserError(
            f"Lost the connection to the Dask scheduler at {address} ({error}).",
            code="cluster_unreachable",
        ) from None


def _iterate_completed(client: Any, completed: Any, address: str, timeout: float) -> Iterator[Any]:
    """Yield the futures of `completed`. Fail after `timeout` consecutive seconds without workers.

    The tasks must be queued already: an adaptive cluster starts no worker before that.
    """
    deadline = None
    while not completed.is_empty():
        if completed.has_ready():
            deadline = None
            yield next(completed)
            continue
        if _count_workers(client, address):
            deadline = None
        elif deadline is None:
            deadline = time.monotonic() + timeout
            log_warning(
                f"The Dask cluster at {address} has no workers; waiting up to {timeout:g} s.",
                code="no_workers",
            )
        elif time.monotonic() > deadline:
            raise UserError(
                f"The Dask cluster at {address} had no workers for {timeout:g} s. Start one with "
                f"'dask worker', or increase {_WORKER_TIMEOUT_VARIABLE} if they are queued.",
                code="no_workers",
            )
        time.sleep(_POLL_SECONDS)


def _run_fits_on_cluster(fits: Sequence[FitTask], address: str, progress: ProgressGroup) -> None:
    distributed = import_extra("distributed", "cluster")
    worker_timeout = _get_worker_timeout()
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot connect to a Dask scheduler at {address} ({error}). Check `cluster`.",
            code="cluster_unreachable",
        ) from None
    with client:
        if worker_count := _count_workers(client, address):
            log_info(f"Fitting on {worker_count} workers.")
        # If a worker dies, Dask reschedules its fit, which resumes from the checkpoint.
        futures = dict(zip(client.map(execute_fit, fits, pure=False), fits))
        completed = distributed.as_completed(futures, loop=client.loop)
        for future in _iterate_completed(client, completed, address, worker_timeout):
            fit = futures[future]
            try:
                with progress.track_step(fit.key, f"{fit.description} finished"):
                    future.result()
            except distributed.KilledWorker:
                raise UserError(
                    f"Several workers died while running {fit.description}. The probable cause is "
                    "their memory limit; increase it.",
                    code="worker_killed",
                ) from None
            except CancelledError:
                raise UserError(
                    f"A fit was cancelled: the Dask scheduler at {address} stopped or restarted.",
                    code="fit_cancelled",
                ) from None


def run_fits(fits: Sequence[FitTask], cluster: str | None, progress: ProgressGroup) -> None:
    """Run each distinct fit once, after its prerequisites. `progress` may include other fits."""
    if fits:
        run_fits([task for fit in fits for task in fit.prerequisites], cluster, progress)
        distinct_fits = list({fit.key: fit for fit in fits}.values())
        if cluster:
            _run_fits_on_cluster(distinct_fits, cluster, progress)
        else:
            _run_fits_locally(distinct_fits, progress)
