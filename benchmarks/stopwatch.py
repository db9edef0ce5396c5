"""Runs a command, and writes its exit code, times and peak memory to a file: `stopwatch.py FILE COMMAND...`.

A new process starts with its parent's peak memory on its account, so that parent has to be a small one.
"""

import os
import sys
import time

if __name__ == "__main__":
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
    seconds = time.perf_counter() - began
    megabytes = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    with open(sys.argv[1], "w") as file:  # noqa: PTH123 - pathlib would make this process larger.
        print(os.waitstatus_to_exitcode(status), seconds, usage.ru_utime + usage.ru_stime, megabytes, file=file)
