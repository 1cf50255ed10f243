"""A benchmark case's argument and result."""

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
PYTHON = shlex.quote(sys.executable)
PEER = f"{PYTHON} -m tests.benchmarks.peers"
STOCK_TORCH = f"{PYTHON} -m tests.benchmarks.stock_torch"


@dataclass(frozen=True)
class Job:
    description: str  # of the work at size "real"
    command: str  # a shell command, in which `epitool` is the release under test
    call: str  # the same work through the Python API
    peer_name: str = ""
    peer_commands: tuple[str, ...] = ()  # the fastest one counts
    item_count: int | None = None  # scales a peer that prints its items per second
    has_cold_cache: bool = False  # whether Numba's cache starts empty


@dataclass(frozen=True)
class Benchmark:
    """A case writes its inputs to the working directory, and fills the store with `run_shell`."""

    scale: float  # 1 is size "real"
    source_directory: Path = ROOT  # contains the epitool package under test

    def scale_count(self, real_count):
        return int(real_count * self.scale)

    def get_environment(self):
        return os.environ | {"PYTHONPATH": str(self.source_directory)}

    def build_arguments(self, command):
        function = f'epitool() {{ {PYTHON} -m epitool "$@" --quiet; }}'
        return ["bash", "-o", "pipefail", "-c", f"{function}; {command}"]

    def run_shell(self, command):
        arguments = self.build_arguments(command)
        return subprocess.check_output(arguments, env=self.get_environment(), text=True)


class CaseUnavailableError(Exception):
    """A case cannot run at this size, or without the real data."""
