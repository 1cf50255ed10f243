"""Run a call on copies of a store, with SIGKILL at a different file operation each time.

`python kill_points.py STORE CALL` leaves the copies as killed-N. It kills at every rename of an
entry, at the operation after it, and at every seventh other operation.
"""

import importlib
import itertools
import os
import shutil
import signal
import sys

import epitool

FILE_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")


def install_kill_hook(kill_index, store):
    point_counter = itertools.count()
    operation_counter = itertools.count()
    follows_rename = False

    def handle_event(event, arguments):
        nonlocal follows_rename
        if event in FILE_EVENTS and store in str(arguments[0]):
            is_entry_rename = event == "os.rename" and os.path.isdir(arguments[0])
            is_kill_point = is_entry_rename or follows_rename or next(operation_counter) % 7 == 0
            if is_kill_point and next(point_counter) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)
            follows_rename = is_entry_rename

    sys.addaudithook(handle_event)


def run_until_complete(store, call):
    # Importing these before the forks makes each fork fast.
    getattr(epitool, call.split(".")[1].split("(")[0])
    for module in (
        "epitool.models.baselines",
        "epitool.sample.inputs",
        "pyarrow.compute",
        "scipy.spatial",
        "zarr",
    ):
        importlib.import_module(module)
    for kill_index in itertools.count():
        copy = shutil.copytree(store, f"killed-{kill_index}")
        if not (child_id := os.fork()):
            install_kill_hook(kill_index, copy)
            eval(call, {"epitool": epitool, "STORE": copy})
            os._exit(0)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])
        if exit_code != -signal.SIGKILL:
            shutil.rmtree(copy)
            return exit_code


if __name__ == "__main__":
    sys.exit(run_until_complete(*sys.argv[1:]))
