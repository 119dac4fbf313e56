"""Counter metrics, with expected values computed from the vendor's formulas."""

import struct

import pytest

from proftail.parsers.batch import CounterKey
from tests.parsers.msprof.harness import IncrementalRun, parse_files
from tests.parsers.msprof.record_builders import CUBE_PIPES, RawRunBuilder, to_device_tick

COUNTS = (1000, 2000, 3000, 4000, 5000, 6000, 7000, 700)
CYCLES = 80_000  # Of 8 blocks, in 10 µs.
PER_COUNT = 1e9 / CYCLES / 2**30  # GB/s for each byte that one event represents.


def build_counter_run(events, **settings):
    run = RawRunBuilder(events=",".join(f"0x{event}" for event in events.replace("0x", "").split(",")))
    run.add_kernel("k", 0, 100)
    run.add_counters(0, 129, settings.pop("cycles", CYCLES), COUNTS, **settings)
    return run


@pytest.mark.parametrize(
    ("events", "vector", "expected"),
    [
        (
            CUBE_PIPES,
            False,
            {
                "aicore_time(us)": 10,
                "aic_mac_ratio": 3000 / CYCLES,
                "aic_mte2_time(us)": 0.625,
                "aic_icache_miss_rate": 0.1,
                "cube_utilization(%)": 40,
            },
        ),
        ("49,4a,4b,4c,4d,4e,4f", False, {"aic_cube_fops": 8192 * 1000 + 16384 * 2000}),
        ("49,4a,4b,4c,4d,4e,4f", True, {"aiv_vec_fp16_ratio": 9000 / CYCLES}),
        ("15,16,31,32,f,10,12,13", False, {"aic_l1_read_bw(GB/s)": 3000 * 512 * PER_COUNT}),
        ("1b,1c,21,22,27,28,29,2a", False, {"aic_l0c_read_bw_cube(GB/s)": 6000 * 256 * PER_COUNT}),
        ("10,13,37,38,3d,3e,43,44", True, {"aiv_ub_read_bw_vector(GB/s)": 7000 * 32 * PER_COUNT}),
        ("64,65,66", True, {"aiv_vec_bank_cflt_ratio": 2000 / CYCLES}),
        ("500,502,504,506,508,50a", False, {"aic_r1_read_cache_hit": 5000}),
        ("32,3d,3e,206,20c,50c,50d,50e", False, {"aic_l0c_to_gm_datas(KB)": 1000 / 8}),
    ],
)
def test_metrics_of_every_event_group(events, vector, expected):
    result = parse_files(build_counter_run(events, vector=vector).build_files())
    assert {name: float(result.rows[0][name]) for name in expected} == pytest.approx(expected, abs=0.00051)
    assert not result.diagnostics


@pytest.mark.parametrize(
    ("events", "excluded_column"),
    [
        ("12c,49,4a,9,302,c,d,303", "aic_cube_fops"),
        ("10,13,37,38,3d,3e,43,44", "aic_main_mem_write_bw(GB/s)"),
        ("32,3d,3e,206,20c,50c,50d,50e", "aic_l1_write_bw(GB/s)"),
    ],
)
def test_shared_event_gives_only_the_configured_groups_column(events, excluded_column):
    (row,) = parse_files(build_counter_run(events).build_files()).rows
    assert "aic_total_cycles" in row and excluded_column not in row


def test_an_unknown_event_is_a_plain_count_and_is_reported():
    result = parse_files(build_counter_run("9,7777").build_files())
    assert result.get_column("aic_r7777") == ["2000"]
    assert [diagnostic.reason for diagnostic in result.diagnostics] == ["unknown_event"]


def test_core_time_uses_the_frequency_at_task_end():
    run = build_counter_run(CUBE_PIPES)
    entries = struct.pack("<QI4xQI4x", to_device_tick(0), 500, to_device_tick(900), 1800)
    run.append_device_bytes("lpmFreqConv", (struct.pack("<II", 2, 0) + entries).ljust(888, b"\0"))
    assert parse_files(run.build_files()).get_column("aicore_time(us)") == ["20.000"]


def test_impossible_cycles_are_printed_but_not_aggregated():
    result = parse_files(build_counter_run(CUBE_PIPES, cycles=10**12).build_files())
    assert result.get_column("aic_total_cycles") == [str(10**12)]
    assert not any(result.counters.values())
    assert result.dropped == {"impossible_counters": 1}


def test_a_kernel_of_few_blocks_cannot_have_the_cycles_of_all_cores():
    result = parse_files(build_counter_run(CUBE_PIPES, cycles=7 * CYCLES).build_files())
    assert not any(result.counters.values())
    assert result.dropped == {"impossible_counters": 1}


def test_an_overflowed_record_is_dropped():
    result = parse_files(build_counter_run(CUBE_PIPES, flags=1 << 10).build_files())
    assert result.get_column("aic_total_cycles") == ["N/A"]
    assert result.dropped == {"impossible_counters": 1}


def test_a_duration_does_not_wait_for_counters_and_they_still_attach():
    run = build_counter_run(CUBE_PIPES)
    run.add_kernel("next", 1, 5000, duration=3)
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except("ffts_profile")
    assert incremental_run.parse_available().get_column("Task Duration(us)") == ["10.000", "3.000"]
    incremental_run.deliver_all_except()
    assert not incremental_run.parse_available().counters  # Without new kernels, reads are deferred.
    incremental_run.run.now += 5
    result, mac = incremental_run.parse_available(), CounterKey("pipe", "cube", "mac")
    assert (result.counters[mac, "part"], result.counters[mac, "whole"]) == (3000, CYCLES)
    assert len(result.rows) == 2
