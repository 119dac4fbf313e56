import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proftail.common.escaping import (
    escape_markdown,
    escape_spreadsheet_cell,
    escape_spreadsheet_column,
    escape_unprintable,
)
from proftail.common.table import Table, TableColumn
from proftail.exporters.reports import tables

NAME_COLUMN, CALLS_COLUMN = TableColumn("name", "Name"), TableColumn("calls", "Calls", tables.format_count)


def render_lines(monkeypatch, screen_width, columns, *rows):
    monkeypatch.setenv("COLUMNS", str(screen_width))
    out = io.StringIO()
    tables.write_page([Table("", "t", "Title", columns, rows=rows)], out)
    return out.getvalue().splitlines()[1:]


def test_wide_characters_are_aligned_and_an_empty_column_is_omitted(monkeypatch):
    assert render_lines(
        monkeypatch, 80, [NAME_COLUMN, TableColumn("x", "X"), CALLS_COLUMN], ["矩阵乘", None, 1200], ["Add", None, None]
    ) == [
        "Name    Calls",
        "------  -----",
        "矩阵乘  1,200",
        "Add         -",
    ]


def test_long_name_is_printed_untruncated_above_its_numbers(monkeypatch):
    assert render_lines(monkeypatch, 16, [NAME_COLUMN, CALLS_COLUMN], ["aclnnAdd_AddAiCore", 1], ["Matmul", 2]) == [
        "Name    Calls",
        "------  -----",
        "aclnnAdd_AddAiCore",
        "            1",
        "Matmul      2",
    ]


def test_overflowing_columns_continue_in_another_block(monkeypatch):
    columns = [NAME_COLUMN, CALLS_COLUMN, TableColumn("", "Maximum", tables.format_count), TableColumn("", "Why")]
    assert render_lines(monkeypatch, 18, columns, ["Add", 1, 2, "a rather long remark"]) == [
        "Name  Calls",
        "----  -----",
        "Add       1",
        "",
        "Name  Maximum",
        "----  -------",
        "Add         2",
        "  Why: a rather",
        "    long remark",
    ]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("a;-b", "a;'-b"),
        ("-1.5e-3", "-1.5e-3"),
        ('"4;-1,8"', '"4;-1,8"'),
        ("1780.5\t", "1780.5\t"),
        ("\t=1", "\\t=1"),
    ],
)
def test_formulas_are_escaped_and_numbers_are_not(text, cell):
    assert escape_spreadsheet_cell(text) == cell


@given(st.lists(st.text('a1=-;"\t\n\x1b', max_size=4), max_size=4))
def test_a_column_is_escaped_like_its_cells(cells):
    assert list(escape_spreadsheet_column(cells)) == list(map(escape_spreadsheet_cell, cells))


def test_terminal_and_markdown_escapes():
    assert escape_unprintable("a\x1b[0m\u202e\udcff乘") == "a\\x1b[0m\\u202e\\udcff乘"
    assert escape_markdown("a_b [x](y) <i> _c|") == "a_b \\[x\\](y) \\<i\\> \\_c\\|"
