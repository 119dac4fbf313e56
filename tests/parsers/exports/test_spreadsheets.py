import re

import pytest

from tests.parsers.exports.batch_collector import BatchCollector, parse_files
from tests.parsers.exports.sample import MSPROF_OP, PATH, START, format_export, rewrite_export
from tests.support.in_memory import find_runs


def _transform_numbers(transform):
    return lambda rows: [
        [transform(cell) if re.fullmatch(r"[\d.]+\t?", cell) else cell for cell in row] for row in rows
    ]


def _group_digits(cell):
    integer_part, point, fraction = cell.partition(".")
    return f"{int(integer_part):,}{point}{fraction}"


_decimal_commas = _transform_numbers(lambda cell: cell.replace(".", ","))
_SWAP_SEPARATORS = str.maketrans(",.", ".,")
VARIANTS = {
    "clean": format_export(),
    "byte-order mark": format_export().encode("utf-8-sig"),
    "UTF-16 with tabs": rewrite_export(delimiter="\t").encode("utf-16"),
    "CRLF": format_export().replace("\n", "\r\n"),
    "CR": format_export().replace("\n", "\r"),
    "no last line end": format_export()[:-1],
    "semicolons": rewrite_export(delimiter=";"),
    "semicolons, decimal commas": rewrite_export(_decimal_commas, delimiter=";"),
    "tabs, decimal commas": rewrite_export(_decimal_commas, delimiter="\t"),
    "commas, decimal commas": rewrite_export(_decimal_commas),
    "grouped digits": rewrite_export(_transform_numbers(_group_digits)),
    "grouped by points": rewrite_export(
        _transform_numbers(lambda cell: _group_digits(cell).translate(_SWAP_SEPARATORS)), delimiter=";"
    ),
    "blank rows": format_export().replace("\n", "\n\n" + "," * 15 + "\n"),
    "title": 'Profile of "Tuesday\n\nby me,,\n' + format_export(),
    "header case": rewrite_export(lambda rows: [[f" {n.upper()} " for n in rows[0]], *rows[1:]]),
    "full-width brackets": format_export().replace("(us)", "\uff08us\uff09"),
    "header again": rewrite_export(lambda rows: [*rows[:2], rows[0], *rows[2:]]),
    "all quoted": rewrite_export(quoting=1),
    "empty columns": rewrite_export(lambda rows: [["", *row, ""] for row in rows]),
    "column order": rewrite_export(lambda rows: [row[::-1] for row in rows]),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunk_size", [1, 97, 5000])
def test_result_is_independent_of_csv_variant_and_chunk_size(variant, chunk_size):
    clean = parse_files({PATH: format_export()})
    collector = parse_files({"/p/Tuesday.CSV": VARIANTS[variant]}, chunk_size, restart=chunk_size > 1)
    assert (collector.executions, collector.cells) == (clean.executions, clean.cells)
    assert collector.counter_values == pytest.approx(clean.counter_values)
    assert not collector.diagnostics and not collector.dropped


@pytest.mark.parametrize("chunk_size", [1, 5000])
def test_decimal_mark_is_decided_once_per_file(chunk_size):
    content = 'Name,Start Time(us),Duration(us)\na,"5,25","1,5"\nb,9,"1,234"\n'
    assert [kernel.duration_ns for kernel in parse_files({PATH: content}, chunk_size).get_executions()] == [1500, 1234]
    collector = parse_files({PATH: "Name\tStart Time(us)\tDuration(us)\na\t5.25\t1.5\nb\t9\t1,234\n"}, chunk_size)
    assert collector.names == ["a"] and "ambiguous" in collector.diagnostics[0]


def test_rounded_start_times_are_reported_and_durations_kept():
    collector = parse_files({PATH: re.sub(rf"{str(START)[:10]}[\d.]+\t", "1.78E+15", format_export())})
    assert [(k.start_ns, k.duration_ns) for k in collector.get_executions()] == [(0, 1_200_500), (0, 400_500)]
    (message,) = collector.diagnostics
    assert "spreadsheet" in message


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
@pytest.mark.parametrize("row", ["Total,5,1.5", "合计,5,1.5", "合计,,1.5", "Summe,,1.5", "all kernels,N/A,1.5"])
def test_row_of_totals_is_ignored(row, encoding):
    collector = parse_files({PATH: f"Name,Start Time(us),Duration(us)\nmm,5,1.5\n{row}\n".encode(encoding)})
    assert collector.names == ["mm"] and collector.dropped == {"total_row": 1}
    assert collector.diagnostics[-1] == "line 3: ignored a spreadsheet's row of totals"


def test_row_of_totals_in_msprof_op_is_ignored():
    path = next(iter(MSPROF_OP))
    assert parse_files({path: (MSPROF_OP[path] + "合计,,12.5,2,3,\n").encode("gbk")}).names == ["add"]


def test_undecodable_bytes_are_reported_by_line():
    collector = parse_files({PATH: format_export().replace("8,2,mm", "8,2,矩阵").encode("gbk")})
    (message,) = collector.diagnostics
    assert len(collector.names) == 2 and message.startswith("line 4:") and "UTF-8" in message


@pytest.mark.parametrize(("last", "names"), [("Duration(us)", []), ("Wait Time(us)", ["mm"])])
def test_unterminated_row_is_buffered_if_its_last_cell_is_critical(last, names):
    content = f"Name,Start Time(us),Duration(us),{last}\nmm,5,1.5,1"
    (run,) = find_runs({PATH: content.encode()})
    assert BatchCollector(run.iter_outputs(quiet=True)).names == names


@pytest.mark.parametrize("placeholder", ["----", "None", "N/A", ""])
def test_a_placeholder_is_absent(placeholder):
    content = format_export().replace(",MatMul,", f",{placeholder},").replace(",0.25,", f",{placeholder},")
    collector = parse_files({PATH: content})
    assert {kernel.op.op_type for kernel in collector.get_executions()} == {""}
    pipes = {m.name: ratio for m, ratio in collector.counter_values.items() if m.family == "pipe"}
    assert pipes == {"mac": 0.5, "mte2": 0.5} and not collector.diagnostics


@pytest.mark.parametrize("ratio", ["-0.5", "1e-320", "1e308"])
def test_impossible_ratio_drops_only_the_rows_counters(ratio):
    collector = parse_files({PATH: format_export().replace(",0.5,0.25,", f",{ratio},0.25,")})
    assert collector.names == ["mm", "mm"] and collector.dropped == {"impossible_counters": 1}


@pytest.mark.parametrize("filler", ["-", "--", "0", "0.0", "N/A", ""])
@pytest.mark.parametrize("label", ["合计", "Sum", "all"])
def test_row_of_totals_with_filler_cells_is_ignored(label, filler):
    row = ",".join([filler, "2", label, *[filler] * 3, "1631.125", *[filler] * 9])
    collector = parse_files({PATH: f"{format_export()}{row}\n"})
    assert collector.names == ["mm", "mm"] and collector.dropped == {"total_row": 1}


def test_untyped_kernel_with_a_rounded_start_time_is_no_row_of_totals():
    assert parse_files({PATH: "Name,Start Time(us),Duration(us)\nSum,1.78E+15,1.5\n"}).names == ["Sum"]
