import os
import shutil
import subprocess
import sys

from tests.support import ROOT

KERNEL_SOURCE = """
from epitool.reexport import STEP
from epitool.jit import kernel

@kernel
def add_step(number):
    return number + STEP
"""
CALL = "from epitool.counting import add_step; print(add_step(1), len(add_step.stats.cache_hits))"


def test_kernel_cache_is_invalidated_by_transitive_import(tmp_path):
    package = tmp_path / "epitool"
    package.mkdir()
    shutil.copy(ROOT / "epitool/runtime/jit.py", package)
    (package / "__init__.py").touch()
    (package / "counting.py").write_text(KERNEL_SOURCE)
    (package / "reexport.py").write_text("from epitool.constants import STEP")

    def get_result_and_cache_hits(step):
        (package / "constants.py").write_text(f"STEP = {step}")
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        output = subprocess.check_output([sys.executable, "-B", "-c", CALL], env=environment)
        return tuple(map(int, output.split()))

    assert get_result_and_cache_hits(step=1) == (2, 0)
    assert get_result_and_cache_hits(step=1) == (2, 1)
    assert get_result_and_cache_hits(step=5) == (6, 0)


def test_kernel_runs_as_python_when_jit_is_disabled():
    call = "from epitool.runtime.jit import allocate_aligned; print(allocate_aligned(2, 3).shape)"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", call], env=environment, text=True)
    assert output == "(2, 3)\n"
