"""The entry point of the command line: it runs one command and exits with its status.

This module imports its dependencies inside `main`, where Ctrl-C is handled.
"""

import os
import sys

INTERRUPTED_EXIT_CODE = 130
# How long a failed command waits for its threads and exit handlers.
_SHUTDOWN_TIMEOUT_SECONDS = 1


def main() -> None:
    try:
        import gc

        # The numerical libraries create many long-lived objects, which each collection would scan.
        gc.set_threshold(100_000)
        from epitool.cli.app import run_command_line

        exit_code = run_command_line(sys.argv[1:])
        gc.freeze()  # exempts those objects from the collections at shutdown
    except KeyboardInterrupt:
        exit_code = INTERRUPTED_EXIT_CODE
    if exit_code:
        _limit_shutdown(exit_code)
    sys.exit(exit_code)


def _limit_shutdown(exit_code: int) -> None:
    """Exit after a timeout, since shutdown joins threads that may be in the middle of a long fit.

    The store is consistent whenever the process ends.
    """
    import signal
    import threading

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    timer = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, os._exit, [exit_code])
    timer.daemon = True
    timer.start()
