"""Time commands and their Python functions, and print a Markdown table.

Without arguments it times the headline cases, and writes their rows to docs/performance.md.
"""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from tests.benchmarks.job import ROOT, Benchmark, CaseUnavailableError
from tests.benchmarks.timing import PREPARED_STORE, time_best_run

SCALES = {"small": 0.1, "real": 1, "large": 10}
PAGE = ROOT / "docs/performance.md"
COLUMNS = ["Case", "Work", "Command, s", "Function, s", "GB", "Peer", "Peer, s", "Ratio"]
COMMIT_COLUMNS = ["Commit, s", "Commit, GB", "Ratio"]
# These restrict Numba and PyTorch to the instructions of a CPU with AVX2 and no bf16.
AVX2_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
API_SCRIPT = """
import collections.abc, time, zarr
from epitool import *
start_time = time.perf_counter()
result = {call}
if isinstance(result, collections.abc.Iterator):
    collections.deque(result, 0)
print(time.perf_counter() - start_time)
"""


def list_cases():
    """Return the names of all cases, and of the headline ones."""
    from tests.benchmarks.cases import CASES, HEADLINE_CASES

    return list(CASES), HEADLINE_CASES


def create_job(name, benchmark):
    from tests.benchmarks.cases import CASES

    return CASES[name](benchmark)


def run_in_subprocess(function, *arguments):
    """Keep this process small, because a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def prepare_job(name, benchmark):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        job = run_in_subprocess(create_job, name, benchmark)
        with contextlib.suppress(FileNotFoundError):
            os.rename("epitool.zarr", PREPARED_STORE)
        yield job


def time_function(benchmark, job, repeat_count):
    command = shlex.join([sys.executable, "-c", API_SCRIPT.format(call=job.call)])
    return float(time_best_run(benchmark, command, repeat_count, job.has_cold_cache).last_line)


def time_peers(benchmark, job, repeat_count):
    if job.item_count:
        timings = [time_best_run(benchmark, command, 1) for command in job.peer_commands]
        return job.item_count / max(float(timing.last_line) for timing in timings)
    return min(
        time_best_run(benchmark, command, repeat_count).seconds for command in job.peer_commands
    )


def extract_commit(commit):
    """Return a directory with that commit's package. It stays in build/, with its kernel cache."""
    command = ["git", "rev-parse", "--short", commit]
    directory = ROOT / "build" / subprocess.check_output(command, cwd=ROOT, text=True).strip()
    if not directory.exists():
        with tempfile.TemporaryFile() as archive:
            command = ["git", "archive", commit, "epitool"]
            subprocess.run(command, cwd=ROOT, stdout=archive, check=True)
            archive.seek(0)
            with tarfile.open(fileobj=archive) as files:
                files.extractall(directory, filter="data")
    return directory


def compare_with_commit(name, scale, seconds, options):
    benchmark = Benchmark(scale, extract_commit(options.against))
    try:
        with prepare_job(name, benchmark) as job:
            timing = time_best_run(benchmark, job.command, options.repeats, job.has_cold_cache)
    except subprocess.CalledProcessError:
        return ["fails", "", ""]
    return [
        f"{timing.seconds:.2f}",
        f"{timing.peak_gigabytes:.2f}",
        f"{timing.seconds / seconds:.2f}",
    ]


def measure_case(name, size, options):
    """Return the cells of the case's row."""
    benchmark = Benchmark(SCALES[size])
    function_cell = ""
    peer_cells = ["", "", ""]
    with prepare_job(name, benchmark) as job:
        timing = time_best_run(benchmark, job.command, options.repeats, job.has_cold_cache)
        if options.api:
            function_cell = f"{time_function(benchmark, job, options.repeats):.1f}"
        if options.peers and job.peer_commands:
            seconds = time_peers(benchmark, job, options.repeats)
            peer_cells = [job.peer_name, f"{seconds:.1f}", f"{seconds / timing.seconds:.1f}"]
    work = job.description if size == "real" else f"{SCALES[size]} times: {job.description}"
    cells = [f"`{name}`", work, f"{timing.seconds:.2f}", function_cell]
    cells += [f"{timing.peak_gigabytes:.2f}", *peer_cells]
    if options.against:
        cells += compare_with_commit(name, benchmark.scale, timing.seconds, options)
    return cells


def format_row(cells):
    return f"| {' | '.join(cells)} |"


def write_row(cells):
    """Replace the case's row in the page's table, or append it to that table."""
    lines = PAGE.read_text().split("\n")
    first_row = lines.index(format_row(COLUMNS)) + 2
    end = lines.index("", first_row)
    rows = {line.split(" | ")[0]: line for line in lines[first_row:end]}
    rows[f"| {cells[0]}"] = format_row(cells[: len(COLUMNS)])
    lines[first_row:end] = rows.values()
    PAGE.write_text("\n".join(lines))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="default: the headline cases")
    parser.add_argument("--sizes", default="real", help=f"comma-separated, of {', '.join(SCALES)}")
    parser.add_argument("--write", action="store_true", help="update the rows of size real")
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit's commands")
    parser.add_argument("--repeats", type=int, default=2, help="of short runs")
    parser.add_argument("--no-api", dest="api", action="store_false")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--avx2", action="store_true", help="use no later instructions")
    options = parser.parse_args()
    case_names, headline_names = run_in_subprocess(list_cases)
    if unknown := set(options.cases) - set(case_names):
        parser.error(f"unknown case {', '.join(unknown)}. Choose from: {', '.join(case_names)}")
    options.write |= len(sys.argv) == 1
    options.cases = options.cases or headline_names
    return options


def main():
    options = parse_options()
    if options.avx2:
        os.environ.update(AVX2_VARIABLES)
    columns = COLUMNS + (COMMIT_COLUMNS if options.against else [])
    print(format_row(columns), "|---" * len(columns) + "|", sep="\n")
    for name in options.cases:
        for size in options.sizes.split(","):
            try:
                cells = measure_case(name, size, options)
            except CaseUnavailableError as reason:
                print(f"Skipped {name} at size {size}: {reason}.", file=sys.stderr)
                continue
            print(format_row(cells), flush=True)
            if options.write and size == "real":
                write_row(cells)


if __name__ == "__main__":
    main()
