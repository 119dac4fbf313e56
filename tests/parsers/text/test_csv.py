import pytest

from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.parsers.base import Discontinuity, ParserOutput, ReadStatus
from proftail.parsers.text.csv_reader import CsvReader
from proftail.parsers.text.csv_values import parse_integer, parse_number


def create_reader():
    return CsvReader(40, lambda keys: "b_c" in keys)


def parse_rows(data, chunk_size):
    """Return each row's line number and cells, and the diagnostics, with a checkpoint after every chunk."""
    reader, output, rows = create_reader(), ParserOutput(), []
    for start in range(0, len(data), chunk_size):
        reader.feed_bytes(data[start : start + chunk_size])
        rows += reader.read_rows(output, ReadStatus({}))
        state, reader = unpack_state(pack_state(reader.save_state())), create_reader()
        reader.restore_state(state)
    rows += reader.read_rows(output, ReadStatus({}, quiet=True, complete=True))
    return [(row.line, *row.cells.values()) for row in rows], [p.message for p in output.diagnostics]


@pytest.mark.parametrize("chunk_size", [1, 3, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "rows", "problem"),
    [
        ('title\r\n\r\nA;B c\r\n"é;\r\n""";2\r\n;\r\n3;4', [(4, 'é;\n"', "2"), (7, "3", "4")], ""),
        ('a,b_c\n"1,2\n3,4\n', [(3, "3", "4")], "line 2: broken quotes"),
        ("a,b_c\n1\n2,3,4\n5,6,\n", [(4, "5", "6")], "line 2: 1 cells"),
        ("a,b_c\n" + "x" * 99 + ",1\n2,3\n", [(3, "2", "3")], "line 2: longer than 40"),
        ("x\n" * 20 + "a,b_c\n1,2\n", [], "no header"),
    ],
    ids=["dialect", "stray quote", "width", "long line", "no header"],
)
def test_rows(text, rows, problem, encoding, chunk_size):
    actual_rows, problems = parse_rows(text.encode(encoding), chunk_size)
    assert actual_rows == rows
    assert [problem in message for message in problems] == [True] * bool(problem)


def test_unterminated_long_line_is_not_buffered():
    reader, output = create_reader(), ParserOutput()
    for _ in range(100):
        reader.feed_bytes(b"x" * 30)
        reader.take_lines(output)
        assert len(pack_state(reader.save_state())) < 300
    assert output.dropped_records == {"line_too_long": 1}
    assert output.skipped_bytes.total() == 3000


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_unwritten_blocks_are_not_buffered(filler):
    reader, output = CsvReader(1 << 20, lambda keys: "b_c" in keys), ParserOutput()
    for data in (b"a,b_c\n1,", *[filler * 4096] * 8):
        reader.feed_bytes(data)
        assert not list(reader.read_rows(output, ReadStatus({})))
        assert len(pack_state(reader.save_state())) < 300
    reader.feed_bytes(b"9\n3,4\n")
    assert [row.cells for row in reader.read_rows(output, ReadStatus({}))] == [{"a": "3", "b_c": "4"}]
    assert output.dropped_records == {"bad_row": 1}
    assert output.diagnostics[0].message.startswith("line 2: zeros")


@pytest.mark.parametrize(
    ("text", "remainder", "rows"),
    [
        ("1,2", "", [("1", "2")]),
        ('"x\ny",2', "", [("x\ny", "2")]),
        ('"1,2\n3,4\n', "", [("3", "4")]),
        ('1,"x\ny\n', 'z"\n', [("1", "x\ny\nz")]),
        ("1", ",2\n", [("1", "2")]),
    ],
    ids=["no line end", "of a row of two lines", "stray quote", "slow cell", "slow row"],
)
def test_an_overdue_file_gives_the_rows_of_a_complete_one(text, remainder, rows):
    reader, output, actual_rows = create_reader(), ParserOutput(), []
    reader.feed_bytes(f"a,b_c\n{text}".encode())
    assert not list(reader.read_rows(output, ReadStatus({}, quiet=True))) and reader.is_pending
    for data in (b"", remainder.encode()):
        reader.feed_bytes(data)
        actual_rows += reader.read_rows(output, ReadStatus({}, quiet=True, overdue=True))
    assert [tuple(row.cells.values()) for row in actual_rows] == rows and not reader.is_pending


def test_gap_drops_only_the_interrupted_line():
    reader, output = create_reader(), ParserOutput()
    reader.feed_bytes(b"a,b_c\n1,")
    assert not list(reader.read_rows(output, ReadStatus({})))
    reader.reset_stream(Discontinuity.GAP)
    reader.feed_bytes(b"9,9\n3,4\n")
    assert [row.cells for row in reader.read_rows(output, ReadStatus({}))] == [{"a": "3", "b_c": "4"}]


@pytest.mark.parametrize(
    ("parse", "cell", "delimiter", "value"),
    [
        (parse_number, " 1.5\t", ",", 1.5),
        (parse_number, "1,5", ",", 1.5),
        (parse_number, "1,234", ";", 1.234),
        (parse_number, "0,234", ",", 0.234),
        (parse_number, "1,234.5", ",", 1234.5),
        (parse_number, "1.234,5", ";", 1234.5),
        (parse_number, "1\xa0234,5", ";", 1234.5),
        (parse_number, "1,2E-03", ";", 0.0012),
        (parse_number, "----", ",", None),
        (parse_number, "None", ",", None),
        (parse_integer, "1,234", ",", 1234),
        (parse_integer, "1.234", ";", 1234),
        (parse_integer, "20.000", ",", 20),
    ],
)
def test_numbers(parse, cell, delimiter, value):
    assert parse(cell, delimiter) == value


@pytest.mark.parametrize("cell", ["1,234", "1.234.567", "inf", "1e999", "1_0", "0x10", "1,2,3"])
def test_ambiguous_or_invalid_number_is_rejected(cell):
    with pytest.raises(ValueError, match=cell):
        parse_number(cell)
