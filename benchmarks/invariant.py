"""Runs random event schedules on a watched directory, and checks that `serve` ends with the values of `report`.

Exits with 1 on a mismatch. `--first N --count 1` repeats schedule N and prints its events.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from proftail.daemon import logs
from tests.daemon.invariant.schedule import Schedule


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.invariant", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="schedules (default: 2,000)")
    parser.add_argument("--first", type=int, default=0, help="the first schedule's seed")
    args = parser.parse_args()
    logs.configure_logging("info" if args.count == 1 else "error", "text")

    faults, event_counts, incomplete = 0, Counter(), Counter()
    for seed in range(args.first, args.first + args.count):
        with tempfile.TemporaryDirectory() as directory:
            schedule = Schedule(seed, Path(directory).resolve())
            try:
                incomplete.update(schedule.run_and_check())
            except AssertionError as error:
                faults += 1
                message = str(error) if args.count == 1 else str(error).partition("\n")[0]
                print(f"Schedule {seed}: {message}", flush=True)
            event_counts += schedule.event_counts
        if (completed_count := seed - args.first + 1) % 50 == 0:
            print(f"{completed_count} done, {faults} faults, incomplete: {dict(incomplete)}", flush=True)

    print(f"{args.count} schedules in {time.process_time():.0f} CPU seconds")
    print("Events:", ", ".join(f"{count} {name}" for name, count in event_counts.most_common()))
    print("Incomplete:", ", ".join(f"{count} {reason}" for reason, count in incomplete.items()))
    print(f"{faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
