"""The stored keys and the status transitions of a run."""

import pytest

from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.daemon.tailing.run import Run, Status
from tests.daemon.pipeline_harness import PipelineHarness

RUN_KEYS = (
    "account coverage covers device earlier ended filled_at given_up_at gone_since host_calls hostname id "
    "identities inherited_row_count is_filling "
    "is_replaced kernels links mark note opening rank read_bytes reader released sites source status"
)
RUN_COUNTS_KEYS = (
    "checksum counted counted_elsewhere dropped known lost_slices open plausibility shortfall skipped_bytes "
    "unattributed unconfirmed vanished_bytes"
)


@pytest.fixture
def run(daemon_harness):
    daemon_harness.write_capture(daemon_harness.root / "not-utf8-\udcff")
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    (finished_run,) = harness.pipeline.tailer.index.runs.values()
    return finished_run


def restore_run(run, state):
    return Run.restore_state(state, {run.parser_class.SOURCE: run.parser_class}, None)


def test_stored_keys_are_fixed_and_round_trip(run):
    state = unpack_state(pack_state(run.save_state()))
    assert sorted(state) == RUN_KEYS.split()
    assert sorted(state["account"]) == RUN_COUNTS_KEYS.split()
    assert sorted(state["coverage"][0]) == ["latest_step", "latest_unattributed", "open_at", "recent", "spans"]
    restored = restore_run(run, state)
    assert (restored.status, restored.counts, restored.path) == (Status.FINISHED, run.counts, run.path)
    assert pack_state(restored.save_state()) == pack_state(state)


def test_missing_stored_key_is_an_error(run):
    state = unpack_state(pack_state(run.save_state()))
    del state["kernels"]
    with pytest.raises(ValueError, match="kernels"):
        restore_run(run, state)


def test_transition_outside_the_table_is_an_error(run):
    run.stop_reading(Status.IGNORED, "excluded")
    with pytest.raises(RuntimeError, match="from status ignored to idle"):
        run.finish_reading()
    assert (run.status, run.note) == (Status.IGNORED, "excluded")
