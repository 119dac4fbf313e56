"""A short version of `python -m benchmarks.fuzz`."""

from pathlib import Path

from proftail.parsers.registry import PARSERS
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.fuzzing import seeds
from tests.fuzzing.trial import create_mutated_input, run_trial
from tests.support.daemon import Daemon
from tests.support.requirements import require_shared_path

SOURCES = {parser.SOURCE for parser in PARSERS} - {"unsupported"}


def collect_productive_sources(inputs, trials):
    return set().union(*(run_trial(inputs, number) for number in range(trials)))


def test_mutated_inputs_of_every_format(tmp_path):
    assert collect_productive_sources(seeds.build_simulated_seeds(tmp_path), 400) == SOURCES


def test_mutated_third_party_samples():
    reached = collect_productive_sources(seeds.load_third_party_seeds(require_shared_path(".")), 300)
    assert reached | {"msmonitor", "pypto_jit"} == SOURCES


def test_corrupt_runs_do_not_affect_a_valid_run(tmp_path):
    inputs, root = seeds.build_simulated_seeds(tmp_path / "seeds"), tmp_path / "root"
    for number in range(3 * len(inputs)):
        for path, data in create_mutated_input(inputs, number)[1].items():
            # An export is identified by its directory's name, so each gets a unique one.
            path = path.replace("PROF_0", f"PROF_{number + 1}")
            target = root / "damaged" / str(number) / Path(path).relative_to("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
    truth = write_capture(root / "sound", Job(kernels=12, hostname="sound", start=1.7e9), kernels=500)
    (expected,) = truth.group_totals(lambda device, op: None).values()
    with Daemon(root, "--path-pattern", "/root/(?P<workload>damaged|sound)/", "--settle-time", "1") as daemon:
        daemon.wait_until(lambda: len({run["source"] for run in daemon.read_logs("run found")}) >= 6)
        metrics = daemon.wait_for_total("npu_kernel_calls_total", expected.calls, workload="sound")
    seconds = metrics.sum_samples("npu_kernel_time_seconds_total", workload="sound")
    assert abs(seconds - expected.seconds) < 1e-9
    assert not metrics.sum_samples("proftail_runs", state="failed")
