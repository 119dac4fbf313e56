"""Checks every counter group against the vendor's exporter, by relabelling a capture's events.

The counts are unchanged; only `sample.json` assigns them to another group, for both readers.
"""

import argparse
import csv
import io
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import BenchmarkContext
from benchmarks.processes import measure_command
from benchmarks.vendor import compare_rows, run_exporter
from tests.support.daemon import PROFTAIL

EVENTS_BEFORE_950 = {
    "ArithmeticUtilization": "49 4a 4b 4c 4d 4e 4f",
    "Memory": "15 16 31 32 f 10 12 13",
    "MemoryL0": "1b 1c 21 22 27 28 29 2a",
    "MemoryUB": "10 13 37 38 3d 3e 43 44",
    "ResourceConflictRatio": "64 65 66",
    "L2Cache": "500 502 504 506 508 50a",
}
EVENTS_ON_950 = {
    "ArithmeticUtilization": "323 324",
    "Memory": "400 401 56f 571 570 707 709",
    "MemoryL0": "304 703 306 705 712 30a 308",
    "MemoryUB": "3 5 70c 206 204 571 572",
    "ResourceConflictRatio": "540 556 502 528",
    "L2Cache": "424 425 426 42a 42b 42c",
}


def relabel_events(capture, group, events):
    for path in capture.glob("*/sample.json"):
        sample = json.loads(path.read_text())
        for core in ("ai_core", "aiv"):
            if sample.get(f"{core}_metrics"):
                sample[f"{core}_metrics"] = group
                sample[f"{core}_profiling_events"] = ",".join(f"0x{e}" for e in events.split())
        path.write_text(json.dumps(sample))


def check_capture(bench, capture):
    platform = json.loads((capture / "host/info.json").read_text())["platform_version"]
    for group, events in (EVENTS_ON_950 if platform in ("15", "16") else EVENTS_BEFORE_950).items():
        with bench.create_directory() as directory:
            copy = shutil.copytree(capture, directory / capture.name, copy_function=shutil.copyfile)
            relabel_events(copy, group, events)
            _, vendor_rows = run_exporter(bench, copy)
            dump_rows = list(csv.DictReader(io.StringIO(measure_command(*PROFTAIL, "dump", copy)[1])))
            compare_rows(vendor_rows, dump_rows, "proftail dump")
            print(f"{capture.name}, {group}: {len(dump_rows)} rows agree in {len(vendor_rows[0])} columns")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("msprof", type=Path, help="a checkout of Ascend/msprof")
    parser.add_argument("captures", type=Path, nargs="+", help="PROF_* directories with counters")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for capture in args.captures:
            check_capture(BenchmarkContext(Path(scratch), msprof=args.msprof), capture)


if __name__ == "__main__":
    main()
