"""Timing of shell commands, each in a new process and on a new copy of the store."""

import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PREPARED_STORE = "prepared"
MAX_REPEATED_SECONDS = 10  # a longer command runs once


@dataclass(frozen=True, order=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float  # of the largest process
    last_line: bytes  # of stdout


def time_command(benchmark, command, **variables):
    with tempfile.TemporaryFile() as output:
        start_time = time.perf_counter()
        environment = benchmark.get_environment() | variables
        process = subprocess.Popen(
            benchmark.build_arguments(command), stdout=output, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        output.seek(max(output.tell() - 99, 0))
        last_line = output.read().strip().rpartition(b"\n")[2]
    return Timing(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, last_line)


def _time_on_new_store(benchmark, command, **variables):
    shutil.rmtree("epitool.zarr", ignore_errors=True)
    if Path(PREPARED_STORE).exists():
        shutil.copytree(PREPARED_STORE, "epitool.zarr")
    os.sync()
    return time_command(benchmark, command, **variables)


def _list_compiled_kernels(benchmark):
    cache = Path(os.environ.get("NUMBA_CACHE_DIR") or benchmark.source_directory / "epitool")
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*.nbc")}


def time_best_run(benchmark, command, repeat_count, has_cold_cache=False):
    """Time the fastest run. One that compiled a kernel is discarded, unless `has_cold_cache`."""
    if has_cold_cache:
        with tempfile.TemporaryDirectory() as cache:
            return _time_on_new_store(benchmark, command, NUMBA_CACHE_DIR=cache)
    kernels = _list_compiled_kernels(benchmark)
    timings = [_time_on_new_store(benchmark, command)]
    if _list_compiled_kernels(benchmark) != kernels:
        timings = [_time_on_new_store(benchmark, command)]
    while timings[0].seconds < MAX_REPEATED_SECONDS and len(timings) < repeat_count:
        timings.append(_time_on_new_store(benchmark, command))
    return min(timings)
