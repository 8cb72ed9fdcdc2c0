"""Timing the command line. A child's peak memory starts from its parent's, so call this before importing torch."""

import os
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "attnlayers"]


def run_command(*arguments: object) -> tuple[float, float, int]:
    """Return the wall seconds, the CPU seconds and the peak bytes of ``attnlayers ARGUMENTS``."""
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([*COMMAND, *map(str, arguments)]).pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
