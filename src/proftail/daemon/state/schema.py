"""The schema of the state directory. Any change to it needs a new `VERSION` and a step in `migrations`.

Parser state is not declared here: it is versioned by `Parser.STATE_VERSION`.
"""

from proftail.daemon.state.schema_types import Compressed, ListOf, MapOf, Nullable, TupleOf

VERSION = 3

STRINGS = ListOf(str)

# Runs and their read positions.

CURSOR = TupleOf(
    offset=int, head=ListOf(int), tail=Nullable(int), changed_ns=int, modified_ns=int, truncated_size=Nullable(int)
)
STREAM = TupleOf(
    cursors=MapOf(int, CURSOR),
    part=int,
    closed=bool,
    pending_break=Nullable(str),
    superseded=bool,
    gaps=ListOf(TupleOf(part=int, offset=int, until=int)),
    told_late=MapOf(int, int),
    expected_sizes=MapOf(int, int),
)
READER = {
    "streams": MapOf(str, STREAM),
    "parser": Nullable({"version": int, "state": dict}),
    "kept_parser": Nullable(Compressed({"version": int, "state": dict})),
    "packed_pending": Nullable(int),
    "was_cut": bool,
}
HOST_CALL_TOTALS = MapOf(TupleOf(level=str, api=str), TupleOf(calls=int, time_ns=int))
RUN = {
    "host_calls": {"counted": Nullable(HOST_CALL_TOTALS), "read": HOST_CALL_TOTALS},
    ...: object,  # The other keys are declared by the Structs in `daemon/tailing/run_state.py`.
    "reader": Nullable(READER),
    "released": Nullable(Compressed(READER)),
}
CATALOG = {"serial": int, "sealed": MapOf(str, MapOf(str, int)), "runs": ListOf(RUN)}
SELECTION = TupleOf(
    include=STRINGS, exclude=STRINGS, include_host=STRINGS, exclude_host=STRINGS, older_than=Nullable(float)
)

# The state files.

CHECKPOINT = {
    "parsers": MapOf(str, int),  # The state version of each source that has runs.
    "selection": SELECTION,
    "catalog": CATALOG,
    "aggregator": dict,  # Declared by `AggregatorState`.
    "meter": {"counts": MapOf(str, MapOf(str, int))},  # By counter and label. Any may be absent.
}
PUBLISHED = ListOf(
    TupleOf(
        name=str,
        kind=str,
        help=str,
        label_names=STRINGS,
        series=ListOf(STRINGS),
        values=ListOf(float),
        buckets=ListOf(float),
    )
)
