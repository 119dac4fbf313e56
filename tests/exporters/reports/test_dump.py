import io

from proftail.exporters.reports import dump, reorder_buffer
from proftail.parsers.batch import DeviceInfo, ExecutionKind, Op
from proftail.parsers.plain_batch import create_plain_batch

HEADER = ["Op Name", "Task Wait Time(us)"]


def build_batch(starts_us, horizon_us, device=0):
    """Return a batch of 1 us kernels, each named after its start time."""
    size, starts = len(starts_us), [us * 1000 for us in starts_us]
    cells = {"Op Name": list(map(str, starts_us))}
    ops = [Op(ExecutionKind.KERNEL, "Add")]
    return create_plain_batch(
        DeviceInfo(device), ops, [0] * size, starts, [1000] * size, horizon_us * 1000, lambda: cells
    )


def test_rows_are_sorted_and_wait_time_counts_from_the_previous_row():
    out = io.StringIO()
    writer = dump.CsvDumpWriter(HEADER, out)
    for input_batch in (build_batch([7], 0, device=1), build_batch([30, 10], 15), build_batch([20], 40)):
        writer.add_batch(input_batch)
    writer.finish_run()
    assert out.getvalue().splitlines()[1:] == ["10,0", "20,9.000", "30,9.000", "7,0"]
    assert writer.late_row_count == 0


def test_full_buffer_is_flushed_and_a_late_row_is_written_and_counted(monkeypatch):
    monkeypatch.setattr(reorder_buffer, "MAX_BUFFERED_ROWS", 2)
    out = io.StringIO()
    writer = dump.CsvDumpWriter(HEADER[:1], out)
    writer.add_batch(build_batch([20, 30, 40, 50, 60], 0))
    assert out.getvalue().splitlines()[1:] == ["20", "30", "40"]
    writer.add_batch(build_batch([10], 0))
    writer.finish_run()
    assert out.getvalue().splitlines()[4:] == ["10", "50", "60"]
    assert writer.late_row_count == 1


def test_merged_header_keeps_the_column_order_of_all_runs():
    assert dump.merge_headers([["a", "c"], ["a", "b", "c", "d"], ["z", "a"]]) == list("zabcd")
