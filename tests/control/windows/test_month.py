from benchmarks.windows import DAY, WindowSimulation


def test_a_month_of_windows_with_pruning_has_bounded_usage_and_loses_no_call(tmp_path):
    month = WindowSimulation(tmp_path, interval_seconds=DAY).run_days(30)
    assert len(month.daily_usages) >= 20
    assert month.find_grown_fields() == []
    assert month.counted_calls == month.expected_calls > 0
