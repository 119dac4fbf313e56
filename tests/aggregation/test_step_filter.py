from dataclasses import replace

import pytest

from proftail.aggregation.core.execution_table import KernelTrait, compute_tokens
from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.core.run_analyzer import StepRow
from proftail.aggregation.offline.step_filter import filter_batch_by_steps
from tests.aggregation.harness import build_batch


def test_filtering_a_batch_by_step_also_filters_its_cells():
    names = ["aclnnA", "aclnnB", "aclnnC"]
    batch = replace(build_batch(names, 10), cells=lambda: {"Op Name": names})
    step = StepRow(1, True, int(batch.start_ns[1]), int(batch.start_ns[2]), 1, None)
    filtered = filter_batch_by_steps(batch, {batch.device.id: [step]})
    assert filtered.start_ns.tolist() == [step.start_ns]
    assert filtered.cells() == {"Op Name": ["aclnnB"]}


@pytest.mark.parametrize(("name", "expected"), [("aclnnHadamardTransform", False), ("aclnnApplyAdamWV2", True)])
def test_optimizer_kernels_are_recognised_by_name(name, expected):
    (token,) = compute_tokens(KernelNameNormalizer().normalize_batch(build_batch(name, 10)))
    assert bool(token & int(KernelTrait.OPTIMIZER)) is expected
