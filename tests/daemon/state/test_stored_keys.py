"""The stored keys and types of the aggregator. A change to them needs a migration, and then a new golden file."""

from pathlib import Path

from msgspec import inspect

from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.live.aggregator import Aggregator, AggregatorState
from proftail.daemon.state.codec import pack_state, unpack_state
from tests.daemon.state.sample import SAMPLES
from tests.daemon.state.test_upgrades import find_changed_keys, load_migrated_checkpoint

GOLDEN_PATH = Path(__file__).with_name("aggregator_keys.txt")


def list_stored_keys(info, path=""):
    """Yield `path: type` for each stored value. Names of classes and attributes do not appear."""
    match info:
        case inspect.StructType(array_like=False):
            children = {field.encode_name: field.type for field in info.fields}
        case inspect.StructType() | inspect.NamedTupleType():
            children = dict(enumerate(field.type for field in info.fields))
        case inspect.TupleType():
            children = dict(enumerate(info.item_types))
        case inspect.DictType():
            children = {"(key)": info.key_type, "*": info.value_type}
        case inspect.CollectionType():
            children = {"*": info.item_type}
        case inspect.UnionType():
            children = {f"(case {index})": member for index, member in enumerate(info.types)}
        case _:
            yield f"{path}: {type(info).__name__.removesuffix('Type').lower()}"
            return
    for key, child in children.items():
        yield from list_stored_keys(child, f"{path}/{key}")


def test_declared_keys_match_golden_file():
    assert list(list_stored_keys(inspect.type_info(AggregatorState))) == GOLDEN_PATH.read_text().splitlines()


def test_saved_keys_match_migrated_sample():
    """This also covers the table columns and the timelines, which have no declared keys."""
    stored = pack_state(load_migrated_checkpoint(SAMPLES[-1])["aggregator"])
    aggregator = Aggregator(AggregatorOptions())
    aggregator.restore_state(unpack_state(stored))
    assert not set(find_changed_keys(unpack_state(stored), unpack_state(pack_state(aggregator.save_state()))))
