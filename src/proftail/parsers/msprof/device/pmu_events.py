"""Definitions of the metrics that derive from hardware counter events, by chip and event id."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

Weights = Mapping[int, float]  # A weighted sum of events.


class PmuMetric(NamedTuple):
    """One column of the vendor's table, or for a pipe, its time and ratio columns."""

    kind: Literal["pipe", "ratio", "bandwidth", "count", "amount", "hidden"]
    name: str
    events: Weights
    denominator: Weights | None = None  # The denominator of a ratio. The default is the core's cycles.
    core_type: Literal["cube", "vector", None] = None  # The only core type that has this unit.
    excluded_by: int | None = None  # An event of another group that reuses these event ids.


class HitRate(NamedTuple):
    cache: str
    hits: Weights
    requests: Weights


class EventTable(NamedTuple):
    metrics: Sequence[PmuMetric]  # In the vendor's column order.
    hit_rates: Sequence[HitRate]

    def select_metrics(self, events: Sequence[int]) -> list[PmuMetric]:
        """Return the metrics that can be computed from `events`. An unknown event becomes a plain count."""
        selected: dict[str, PmuMetric] = {}
        for metric in self.metrics:
            required_events = {*metric.events, *(metric.denominator or ())}
            if required_events <= set(events) and metric.excluded_by not in events:
                selected.setdefault(metric.name, metric)
        used = {event for metric in selected.values() for event in (*metric.events, *(metric.denominator or ()))}
        unknown = [event for event in dict.fromkeys(events) if event >= 0 and event not in used]
        visible = [metric for metric in selected.values() if metric.kind != "hidden"]
        return visible + [PmuMetric("count", f"r{event:x}", {event: 1}) for event in unknown]


def _weigh_equally(*events: int) -> Weights:
    return dict.fromkeys(events, 1)


def _declare_counts(names: str, events: Iterable[int]) -> list[PmuMetric]:
    return [PmuMetric("count", n, {e: 1}) for n, e in zip(names.split(), events, strict=True)]


def _build_classic_table(vector_int32_ops: int, vector_misc_ops: int) -> EventTable:
    """Return the metrics and hit rates of the chips with the classic event ids. The parameters are the operations per
    int32 and per miscellaneous vector event.
    """
    vector_ops = {0x4B: 64, 0x4C: 128, 0x4D: 64, 0x4E: vector_int32_ops, 0x4F: vector_misc_ops}
    metrics = [
        PmuMetric("pipe", "vec", _weigh_equally(0x8), core_type="vector"),
        PmuMetric("pipe", "vec", _weigh_equally(0x12C), core_type="vector"),
        PmuMetric("pipe", "mac", _weigh_equally(0xA), core_type="cube"),
        PmuMetric("pipe", "mac", _weigh_equally(0x416, 0x417), core_type="cube"),
        PmuMetric("pipe", "mac", {0x49: 1, 0x4A: 1, 0x303: 0}, core_type="cube"),
        PmuMetric("pipe", "scalar", _weigh_equally(0x9)),
        PmuMetric("pipe", "mte1", _weigh_equally(0xB), core_type="cube"),
        PmuMetric("pipe", "mte1", _weigh_equally(0x302), core_type="cube"),
        PmuMetric("pipe", "mte2", _weigh_equally(0xC)),
        PmuMetric("pipe", "mte3", _weigh_equally(0xD)),
        PmuMetric("pipe", "fixpipe", _weigh_equally(0x303), core_type="cube"),
        PmuMetric("ratio", "icache_miss_rate", _weigh_equally(0x55), denominator=_weigh_equally(0x54)),
        PmuMetric("ratio", "mac_fp16_ratio", _weigh_equally(0x49), core_type="cube", excluded_by=0x303),
        PmuMetric("ratio", "mac_int8_ratio", _weigh_equally(0x4A), core_type="cube", excluded_by=0x303),
        PmuMetric("ratio", "vec_fp32_ratio", _weigh_equally(0x4B), core_type="vector"),
        PmuMetric("ratio", "vec_fp16_ratio", _weigh_equally(0x4C, 0x4D), core_type="vector"),
        PmuMetric("ratio", "vec_int32_ratio", _weigh_equally(0x4E), core_type="vector"),
        PmuMetric("ratio", "vec_misc_ratio", _weigh_equally(0x4F), core_type="vector"),
        PmuMetric("count", "cube_fops", {0x49: 8192, 0x4A: 16384}, core_type="cube", excluded_by=0x303),
        PmuMetric("count", "vector_fops", vector_ops, core_type="vector"),
        PmuMetric("bandwidth", "ub_read", {0x15: 128}, core_type="vector"),
        PmuMetric("bandwidth", "ub_write", {0x16: 128}, core_type="vector"),
        PmuMetric("bandwidth", "l1_read", {0x31: 512}, core_type="cube"),
        PmuMetric("bandwidth", "l1_write", {0x32: 256}, core_type="cube", excluded_by=0x206),
        PmuMetric("bandwidth", "main_mem_read", {0x12: 8}),
        PmuMetric("bandwidth", "main_mem_write", {0x13: 8}, excluded_by=0x37),
        PmuMetric("bandwidth", "l2_read", {0xF: 256}),
        PmuMetric("bandwidth", "l2_write", {0x10: 256}, excluded_by=0x37),
        PmuMetric("bandwidth", "l0a_read", {0x1B: 512}, core_type="cube"),
        PmuMetric("bandwidth", "l0a_write", {0x1C: 512}, core_type="cube"),
        PmuMetric("bandwidth", "l0b_read", {0x21: 256}, core_type="cube"),
        PmuMetric("bandwidth", "l0b_write", {0x22: 256}, core_type="cube"),
        PmuMetric("bandwidth", "l0c_read", {0x27: 256}, core_type="vector"),
        PmuMetric("bandwidth", "l0c_write", {0x29: 256}, core_type="vector"),
        PmuMetric("bandwidth", "l0c_read/cube", {0x28: 256}, core_type="cube"),
        PmuMetric("bandwidth", "l0c_write/cube", {0x2A: 256}, core_type="cube"),
        PmuMetric("bandwidth", "ub_read/vector", {0x43: 32}, core_type="vector"),
        PmuMetric("bandwidth", "ub_read/vector", {0x17F: 32, 0x180: 32}, core_type="vector"),
        PmuMetric("bandwidth", "ub_write/vector", {0x44: 32}, core_type="vector"),
        PmuMetric("bandwidth", "ub_write/vector", {0x191: 32}, core_type="vector"),
        PmuMetric("bandwidth", "ub_read/scalar", {0x37: 16}),
        PmuMetric("bandwidth", "ub_write/scalar", {0x38: 16}),
        *(PmuMetric("hidden", f"{e:x}", _weigh_equally(e)) for e in (0x10, 0x13, 0x3D, 0x3E, 0x1A5, 0x1A6)),
        PmuMetric("ratio", "vec_bankgroup_cflt_ratio", _weigh_equally(0x64), core_type="vector"),
        PmuMetric("ratio", "vec_bank_cflt_ratio", _weigh_equally(0x65), core_type="vector"),
        PmuMetric("ratio", "vec_resc_cflt_ratio", _weigh_equally(0x66), core_type="vector"),
        *_declare_counts(
            "write_cache_hit write_cache_miss_allocate r0_read_cache_hit "
            "r0_read_cache_miss_allocate r1_read_cache_hit r1_read_cache_miss_allocate",
            range(0x500, 0x50C, 2),
        ),
        PmuMetric("amount", "read_main_memory_datas(KB)", {0x50D: 1 / 8, 0x50E: 1 / 8}),
        PmuMetric("amount", "write_main_memory_datas(KB)", {0x50C: 1 / 8}),
        PmuMetric("amount", "gm_to_l1_datas(KB)", {0x32: 1 / 4, 0x206: -1 / 4}, core_type="cube"),
        PmuMetric("amount", "l0c_to_l1_datas(KB)", {0x206: 1 / 8}, core_type="cube"),
        PmuMetric("amount", "l0c_to_gm_datas(KB)", {0x20C: 1 / 8, 0x206: -1 / 8}, core_type="cube"),
        PmuMetric("amount", "gm_to_ub_datas(KB)", {0x3E: 1 / 8, 0x50C: 0}, core_type="vector"),
        PmuMetric("amount", "ub_to_gm_datas(KB)", {0x3D: 1 / 8, 0x50C: 0}, core_type="vector"),
    ]
    hit_rates = [
        HitRate("icache", {0x54: 1, 0x55: -1}, _weigh_equally(0x54)),
        HitRate("l2_read", _weigh_equally(0x504, 0x508), _weigh_equally(0x504, 0x506, 0x508, 0x50A)),
        HitRate("l2_write", _weigh_equally(0x500), _weigh_equally(0x500, 0x502)),
    ]
    return EventTable(metrics, hit_rates)


# Where groups share event ids, a weight of 0 makes a metric require an event of its own group.
CLASSIC_EVENTS = _build_classic_table(64, 32)
EVENTS_310P = _build_classic_table(16, 16)

V6_EVENTS = EventTable(
    [
        PmuMetric("pipe", "vec", _weigh_equally(0x501), core_type="vector"),
        PmuMetric("pipe", "mac", _weigh_equally(0x301), core_type="cube"),
        PmuMetric("pipe", "scalar", _weigh_equally(0x1)),
        PmuMetric("pipe", "mte1", _weigh_equally(0x701), core_type="cube"),
        PmuMetric("pipe", "mte2", _weigh_equally(0x202)),
        PmuMetric("pipe", "mte3", _weigh_equally(0x203)),
        PmuMetric("pipe", "fixpipe", _weigh_equally(0x714), core_type="cube"),
        PmuMetric("ratio", "icache_miss_rate", _weigh_equally(0x35), denominator=_weigh_equally(0x34)),
        PmuMetric("ratio", "mac_fp16_ratio", _weigh_equally(0x323), core_type="cube"),
        PmuMetric("ratio", "mac_int8_ratio", _weigh_equally(0x324), core_type="cube"),
        PmuMetric("count", "cube_fops", {0x323: 8192, 0x324: 16384}, core_type="cube"),
        PmuMetric("bandwidth", "ub_read", {0x56F: 128, 0x571: 32}, core_type="vector"),
        PmuMetric("bandwidth", "ub_write", {0x570: 128}, core_type="vector"),
        PmuMetric("bandwidth", "l1_read", {0x707: 512}, core_type="cube"),
        PmuMetric("bandwidth", "l1_write", {0x709: 256}, core_type="cube"),
        PmuMetric("bandwidth", "main_mem_read", {0x400: 128}),
        PmuMetric("bandwidth", "main_mem_read", {0x422: 128}),
        PmuMetric("bandwidth", "main_mem_write", {0x401: 128}),
        PmuMetric("bandwidth", "main_mem_write", {0x423: 128}),
        PmuMetric("bandwidth", "l0a_read", {0x304: 512}, core_type="cube"),
        PmuMetric("bandwidth", "l0a_write", {0x703: 512}, core_type="cube"),
        PmuMetric("bandwidth", "l0b_read", {0x306: 256}, core_type="cube"),
        PmuMetric("bandwidth", "l0b_write", {0x705: 256}, core_type="cube"),
        PmuMetric("bandwidth", "l0c_read", {0x712: 256}, core_type="vector"),
        PmuMetric("bandwidth", "l0c_read/cube", {0x30A: 256}, core_type="cube"),
        PmuMetric("bandwidth", "l0c_write/cube", {0x308: 256}, core_type="cube"),
        PmuMetric("bandwidth", "ub_read/mte", {0x204: 16}, core_type="vector"),
        PmuMetric("bandwidth", "ub_write/mte", {0x206: 16}, core_type="vector"),
        PmuMetric("bandwidth", "ub_read/vector", {0x571: 32, 0x572: 0}, core_type="vector"),
        PmuMetric("bandwidth", "ub_write/vector", {0x572: 32}, core_type="vector"),
        PmuMetric("bandwidth", "ub_read/scalar", {0x3: 16}),
        PmuMetric("bandwidth", "ub_write/scalar", {0x5: 16}),
        PmuMetric("bandwidth", "fixp2ub_write", {0x70C: 256}),
        PmuMetric("ratio", "vec_bank_cflt_ratio", _weigh_equally(0x540, 0x556), core_type="vector"),
        PmuMetric("ratio", "vec_resc_cflt_ratio", _weigh_equally(0x528), _weigh_equally(0x502), core_type="vector"),
        *_declare_counts(
            "read_local_l2_hit read_local_l2_miss read_local_l2_victim "
            "write_local_l2_hit write_local_l2_miss write_local_l2_victim",
            (0x424, 0x425, 0x426, 0x42A, 0x42B, 0x42C),
        ),
    ],
    [
        HitRate("icache", {0x34: 1, 0x35: -1}, _weigh_equally(0x34)),
        HitRate("l2_read", _weigh_equally(0x424), _weigh_equally(0x424, 0x425, 0x426)),
        HitRate("l2_write", _weigh_equally(0x42A), _weigh_equally(0x42A, 0x42B, 0x42C)),
    ],
)
