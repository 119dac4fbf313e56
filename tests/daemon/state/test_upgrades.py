"""Tests the state samples of released versions. Never regenerate one: a format change needs a migration."""

from pathlib import Path, PurePath

import pytest

from proftail.daemon.state import schema
from proftail.daemon.state.codec import decompress_state, pack_state, unpack_state
from proftail.daemon.state.parser_states import upgrade_parser_state
from proftail.daemon.state.schema_types import find_mismatches
from proftail.daemon.state.store import CHECKPOINT, StateStore
from proftail.parsers import registry
from proftail.parsers.base import ParserOptions
from tests.daemon.daemon_harness import CALLS, parse_counters
from tests.daemon.state.sample import SAMPLES as RELEASED
from tests.daemon.state.sample import StateSample, read_state_file
from tests.daemon.state.write_sample import SLOW_FACTOR, write_sample

UNRELEASED = Path("written-now")  # Written by the current code, like the next release's sample.
SAMPLES = [*RELEASED, UNRELEASED]
ALL_SOURCES = [directory for directory in SAMPLES if directory.name != "version-1"]
PARSER_CLASSES = {parser_class.SOURCE: parser_class for parser_class in registry.PARSERS}


@pytest.fixture(scope="module")
def current_sample(tmp_path_factory):
    write_sample(directory := tmp_path_factory.mktemp("samples") / UNRELEASED)
    return directory


@pytest.fixture
def sample_directory(request):
    return request.getfixturevalue("current_sample") if request.param == UNRELEASED else request.param


def parametrize_samples(directories):
    return pytest.mark.parametrize("sample_directory", directories, ids=lambda path: path.name, indirect=True)


def load_migrated_checkpoint(directory):
    return StateStore(directory).read_file(CHECKPOINT, lambda checkpoint: unpack_state(pack_state(checkpoint)))


def list_stored_parsers(checkpoint):
    """Yield the source, path and stored parser state of each run that has one, active or idle."""
    for run in checkpoint["catalog"]["runs"]:
        reader = run["reader"] or (run["released"] and decompress_state(run["released"]))
        if reader and (saved := reader["parser"] or reader["kept_parser"]):
            saved = decompress_state(saved) if isinstance(saved, bytes) else saved
            yield run["source"], run["sites"][0][0], saved


def find_changed_keys(stored, saved, path=""):
    """Yield the paths at which the structure of `saved` differs from that of `stored`."""
    if isinstance(stored, dict) and isinstance(saved, dict):
        if stored and saved:  # Expiry may empty a table.
            yield from (f"{path}/{key}" for key in stored.keys() ^ saved.keys())
        for key in stored.keys() & saved.keys():
            yield from find_changed_keys(stored[key], saved[key], f"{path}/{key}")
    elif isinstance(stored, list | tuple) and isinstance(saved, list | tuple):
        if isinstance(saved, tuple) and len(stored) != len(saved):
            yield f"{path} has {len(saved)} fields, not {len(stored)}"
        for before, after in zip(stored, saved, strict=False):
            yield from find_changed_keys(before, after, f"{path}/*")


@parametrize_samples(SAMPLES)
@pytest.mark.parametrize("remaining_input_time", ["before the start", "after the start", "after a restart"])
def test_counting_resumes_and_reaches_the_expected_totals(
    sample_directory, remaining_input_time, daemon_harness, monkeypatch
):
    sample = StateSample(sample_directory, daemon_harness, monkeypatch)
    # Without the high-water marks, the counters show the checkpoint's own values.
    _, published = read_state_file(daemon_harness.state / "published")
    (daemon_harness.state / "published").unlink()
    if remaining_input_time == "before the start":
        sample.write_remaining_input()
    pipeline_harness = sample.start_pipeline()
    loaded = pipeline_harness.scrape_metrics()
    assert loaded.sum_samples(CALLS) == next(sum(row[5]) for row in published if row[0] == CALLS) > 0
    if remaining_input_time != "before the start":
        pipeline_harness.run_round()
        if remaining_input_time == "after a restart":
            pipeline_harness.restart_pipeline()
        sample.write_remaining_input()
    pipeline_harness.run_until_settled()
    sample.assert_expected_totals(pipeline_harness.scrape_metrics())
    assert parse_counters(loaded) <= parse_counters(pipeline_harness.scrape_metrics())


@parametrize_samples(ALL_SOURCES)
def test_stored_baseline_still_detects_a_slowdown(sample_directory, daemon_harness, monkeypatch):
    sample = StateSample(sample_directory, daemon_harness, monkeypatch)
    sample.write_remaining_input()
    pipeline_harness = sample.start_pipeline()
    pipeline_harness.run_until_settled()
    ratios = pipeline_harness.scrape_metrics().sum_by_label("kernel", "npu_kernel_slowdown_ratio", workload="train")
    assert ratios.pop(sample.metadata["slow_kernel"]) == pytest.approx(SLOW_FACTOR, rel=0.15)
    assert ratios
    assert list(ratios.values()) == pytest.approx([1] * len(ratios), abs=0.1)


@parametrize_samples(SAMPLES)
def test_migrated_state_matches_the_schema(sample_directory):
    assert not set(find_mismatches(load_migrated_checkpoint(sample_directory), schema.CHECKPOINT))
    assert not set(find_mismatches(read_state_file(sample_directory / "published")[1], schema.PUBLISHED))


@parametrize_samples(ALL_SOURCES)
def test_saved_state_matches_the_schema(sample_directory, daemon_harness, monkeypatch):
    sample = StateSample(sample_directory, daemon_harness, monkeypatch)
    pipeline_harness = sample.start_pipeline()
    for step in (
        pipeline_harness.run_round,
        sample.write_remaining_input,
        pipeline_harness.run_until_settled,
        lambda: pipeline_harness.run_round(700),
    ):
        step()
        assert not set(
            find_mismatches(unpack_state(pack_state(pipeline_harness.pipeline.save_state())), schema.CHECKPOINT)
        )
    pipeline_harness.scrape_metrics()
    assert not set(find_mismatches(read_state_file(daemon_harness.state / "published")[1], schema.PUBLISHED))


@parametrize_samples(ALL_SOURCES)
def test_parser_saves_the_same_keys_as_its_upgraded_state(sample_directory):
    """If this fails, increment the parser's `STATE_VERSION` and implement the change in `upgrade_state`."""
    sources, changed = set(), set()
    for source, path, saved in list_stored_parsers(load_migrated_checkpoint(sample_directory)):
        sources.add(source)
        state = pack_state(upgrade_parser_state(PARSER_CLASSES[source], saved))
        parser = PARSER_CLASSES[source](PurePath(path), ParserOptions())
        parser.restore_state(unpack_state(state))
        changed.update(find_changed_keys(unpack_state(state), parser.save_state(), source))
    assert not changed
    assert len(sources) >= 8


def test_the_next_sample_has_every_source_and_replaces_none(current_sample):
    sources = {source for source, _, _ in list_stored_parsers(load_migrated_checkpoint(current_sample))}
    assert sources == {source for source, parser_class in PARSER_CLASSES.items() if parser_class.SAVED}
    assert list(current_sample.glob("pages/*"))
    with pytest.raises(FileExistsError):
        write_sample(current_sample)


def test_no_stored_key_is_a_private_name(current_sample):
    def list_keys(value):
        if isinstance(value, dict):
            yield from value
            value = list(value.values())
        for item in value if isinstance(value, list) else ():
            yield from list_keys(item)

    assert not {key for key in list_keys(load_migrated_checkpoint(current_sample)) if str(key).startswith("_")}
