"""Renaming an attribute must not change the keys of the raw parser's stored state."""

from pathlib import Path

from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof.parser import RawParser
from proftail.parsers.state import Stateful

GOLDEN_PATH = Path(__file__).with_name("stored_keys.txt")


def find_subclasses(base):
    return {descendant for child in base.__subclasses__() for descendant in (child, *find_subclasses(child))}


def format_stored_keys():
    """Return one line of keys for each class. Class names are left out, since they are not stored."""
    package = RawParser.__module__.rpartition(".")[0]
    classes = [cls for cls in find_subclasses(Stateful) if cls.__module__.startswith(package)]
    key_lists = [cls.STORED_KEYS.values() if issubclass(cls, ColumnTable) else cls.SAVED for cls in classes]
    return [f"version {RawParser.STATE_VERSION}", *sorted(" ".join(sorted(keys)) for keys in key_lists if keys)]


def test_stored_keys_match_the_golden_file():
    """After a rename, keep the key with `IntColumn(stored_key=...)` or `SAVED`. A new key needs an upgrade."""
    assert format_stored_keys() == GOLDEN_PATH.read_text().splitlines()


def test_renamed_column_keeps_its_stored_key():
    class OldTable(ColumnTable):
        offset = IntColumn()

    class NewTable(ColumnTable):
        index = IntColumn(stored_key="offset")

    table = NewTable()
    table.restore_state(OldTable.from_columns(2, offset=[3, 4]).save_state())
    assert table.index.tolist() == [3, 4]
    assert list(table.save_state()) == ["offset"]
