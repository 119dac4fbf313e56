"""Feeds mutated inputs to every parser, and their output to serve, report, compare and dump.

A fault is an exception, a warning, a hang, excessive memory growth or an impossible value. Exits with 1 if there is
one. `--first N --count 1` repeats input N.
"""

import argparse
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from proftail.parsers.registry import PARSERS
from tests.fuzzing import seeds
from tests.fuzzing.trial import create_mutated_input, run_trial
from tests.support.requirements import REPOSITORY

# Turns a runaway allocation into a MemoryError before it exhausts the machine's memory.
_ADDRESS_SPACE = 6 << 30


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="inputs (default: 100,000)")
    parser.add_argument("--first", type=int, default=0, help="the first input's number")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        inputs = seeds.build_simulated_seeds(Path(directory)) | seeds.load_third_party_seeds(
            REPOSITORY.parent / "shared"
        )
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))

    faults, productive_counts = Counter(), Counter()
    for number in range(args.first, args.first + args.count):
        try:
            productive_counts.update(run_trial(inputs, number))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            if not faults[location]:
                print(f"Input {number}, from {create_mutated_input(inputs, number)[0]}:", file=sys.stderr)
                traceback.print_exc(limit=-6)
            faults[location] += 1

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{args.count} inputs from {len(inputs)} seeds: {time.process_time():.0f} s, {peak} MB")
    for kind in PARSERS:
        print(f"  {kind.SOURCE}: {productive_counts[kind.SOURCE]} inputs still gave data")
    for location, count in faults.most_common():
        print(f"{count} x {location}")
    print(f"{faults.total()} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
