"""Measures the real `proftail` process against its targets, and checks its totals each time."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import backlog, idle, live, pypto_program, reports, stress
from benchmarks.harness import BenchmarkContext, BenchmarkRow, WrongResultError
from benchmarks.vendor import get_exporter_path

BENCHMARKS = {
    "backlog": backlog.measure_eager,
    "graph": backlog.measure_graph,
    "cluster": backlog.measure_cluster,
    "level0": backlog.measure_level0,
    "ranks": backlog.measure_ranks,
    "shapes": backlog.measure_shapes,
    "scaling": backlog.measure_scaling,
    "live": live.measure_light_load,
    "heavy": live.measure_heavy_load,
    "idle": idle.measure_idle,
    "real": reports.measure_real_capture,
    "report": reports.measure_raw_capture,
    "cores": reports.measure_cores,
    "timeline": reports.measure_timeline,
    "csv": reports.measure_op_summary,
    "jsonl": reports.measure_msmonitor,
    "program": pypto_program.measure_large_program,
    "zeros": stress.measure_trailing_zeros,
    "unfinished": stress.measure_unfinished_runs,
    "clients": stress.measure_stalled_clients,
    "value": stress.measure_long_value,
    "writes": stress.measure_incremental_writes,
    "cases": stress.measure_many_cases,
}
VERDICTS = {True: "met", False: "MISSED", None: ""}


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: all)")
    add("--msprof", type=Path, metavar="PATH", help="a checkout of Ascend/msprof to compare with")
    add("--capture", type=Path, metavar="PATH", help="a small real capture, for `real`")
    add("--repeats", type=int, metavar="N", help="runs per median (default: 3, or 1 if quick)")
    add("--quick", action="store_true", help="tiny inputs: checks the totals, evaluates no target")
    add("--scratch", type=Path, metavar="DIR", help="where to write the inputs, up to 6 GB")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    if args.msprof and not get_exporter_path(args.msprof).is_file():
        parser.error(f"{get_exporter_path(args.msprof)} does not exist")
    return args


def main(argv=None):
    """Print the results as a Markdown table. Return 1 if a total is wrong or a target is missed."""
    args = parse_arguments(argv)
    # Keep bytecode compilation out of the timings of both proftail and the exporter.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    table = Table("Name", "Measure", "Result", "Target", "Verdict", box=box.MARKDOWN)
    failed = False
    with tempfile.TemporaryDirectory(prefix="proftail-bench-", dir=args.scratch) as scratch:
        repeats = args.repeats or (1 if args.quick else 3)
        bench = BenchmarkContext(Path(scratch), args.quick, repeats, args.msprof, args.capture)
        for name in args.names or BENCHMARKS:
            for row, verdict in evaluate_benchmark(BENCHMARKS[name], bench):
                print(f"{name}: {row.measure}: {row.result}", file=sys.stderr)
                table.add_row(name, row.measure, row.result, row.target, verdict)
                failed |= verdict in ("MISSED", "WRONG")
    Console(width=250, markup=False, highlight=False).print(table)
    return int(failed)


def evaluate_benchmark(benchmark, bench):
    """Yield each result row of `benchmark` with its verdict; a wrong result or failed daemon gives "WRONG"."""
    try:
        for row in benchmark(bench):
            yield row, VERDICTS[None if bench.quick else row.is_target_met]
    except WrongResultError as error:
        yield BenchmarkRow("Totals", str(error), "equal to the truth"), "WRONG"
    except AssertionError as error:  # The daemon exited or hung. The other benchmarks continue.
        print(error, file=sys.stderr)
        yield BenchmarkRow("The daemon", str(error).splitlines()[0], "keeps running"), "WRONG"


if __name__ == "__main__":
    sys.exit(main())
