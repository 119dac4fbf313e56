"""`launcher.py FILE COMMAND...` runs COMMAND, then writes its CPU seconds, wall seconds and peak MB to FILE.

A child's recorded peak memory is never below its parent's size, so this parent process is kept small.
"""

import os
import sys
import time

start_time = time.perf_counter()
_, status, rusage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
wall = time.perf_counter() - start_time
with open(sys.argv[1], "w") as file:
    print(rusage.ru_utime + rusage.ru_stime, wall, rusage.ru_maxrss * 1024 / 1e6, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
