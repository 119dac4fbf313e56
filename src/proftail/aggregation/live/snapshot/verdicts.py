"""Publishes verdicts as series, so that an alert can include the daemon's diagnosis."""

from collections.abc import Sequence
from operator import itemgetter

from proftail.aggregation.core.metric_family import Labels, MetricFamily
from proftail.aggregation.live.snapshot.metrics import build_family, build_family_with_extra_labels
from proftail.aggregation.live.snapshot.model import Verdict

VERDICT_SERIES = 5


def _get_urgency(verdict: Verdict) -> tuple[float, ...]:
    is_sustained, is_sudden = verdict.windows > 1, verdict.against != "reference"
    return verdict.is_firm, is_sustained, is_sudden, not verdict.kernel, verdict.lost_ratio


def build_verdict_families(verdicts: Sequence[Verdict], capacity: int) -> list[MetricFamily]:
    """Return the families of the most urgent `verdicts`, with at most `capacity` series.

    Verdicts that can trigger a page go first. Of several with the same labels, only the most urgent is published.
    """
    most_urgent: dict[Labels, Verdict] = {}
    for v in sorted(verdicts, key=_get_urgency, reverse=True):
        most_urgent.setdefault((v.workload, v.device, v.kernel, v.op_type, v.task_type, v.against), v)
    published = sorted(list(most_urgent.items())[: capacity // VERDICT_SERIES], key=itemgetter(0))
    windows = [((*labels, v.evidence, v.host), v.owner, v.windows) for labels, v in published]
    info_labels = [(*labels, v.changed, v.compare or "") for labels, v in published]
    families = [
        build_family_with_extra_labels("npu_verdict_windows", windows),
        build_family("npu_verdict_info", info_labels, [1] * len(info_labels)),
    ]
    for name in ("before_seconds", "after_seconds", "lost_ratio"):
        values = {k: value for k, v in published if (value := getattr(v, name)) is not None}
        families.append(build_family(f"npu_verdict_{name}", list(values), list(values.values())))
    return families
