"""The settings, rank layout and faults of a simulated multi-host job."""

from dataclasses import dataclass
from typing import Literal

from proftail.simulator.job import Fault

MAX_DEVICES_PER_HOST = 16


@dataclass(frozen=True)
class SlowRankDevice(Fault):
    """Every kernel of `rank` takes `factor` times as long on the same shapes."""

    rank: int
    factor: float


@dataclass(frozen=True)
class SlowHostDevices(Fault):
    """Every kernel on every device of `host` takes `factor` times as long on the same shapes."""

    host: int
    factor: float


@dataclass(frozen=True)
class HostBoundRank(Fault):
    """Each launch of `rank` takes `factor` times as long. From a factor of about 5, the device waits for launches."""

    rank: int
    factor: float


@dataclass(frozen=True)
class SlowHostCpu(Fault):
    """Each launch of every rank on `host` takes `factor` times as long."""

    host: int
    factor: float


@dataclass(frozen=True)
class LateDataLoader(Fault):
    """`rank` copies its input to the device `seconds` late in every step."""

    rank: int
    seconds: float


@dataclass(frozen=True)
class HotExpert(Fault):
    """The experts of `rank` receive `factor` times as many tokens as those of each other rank in its expert group."""

    rank: int
    factor: float


@dataclass(frozen=True)
class UnequalTokens(Fault):
    """The microbatches of data-parallel replica `replica` have `factor` times as many tokens."""

    replica: int
    factor: float


@dataclass(frozen=True)
class UnbalancedStages(Fault):
    """Pipeline stage `stage` has `extra_layers` more layers than the others."""

    stage: int
    extra_layers: int


@dataclass(frozen=True)
class SlowLink(Fault):
    """The link tasks that rank `source` runs with rank `destination` take `factor` times as long."""

    source: int
    destination: int
    factor: float


@dataclass(frozen=True)
class SlowFabric(Fault):
    """Every transfer between hosts takes `factor` times as long."""

    factor: float


type ClusterFault = (
    SlowRankDevice
    | SlowHostDevices
    | HostBoundRank
    | SlowHostCpu
    | LateDataLoader
    | HotExpert
    | UnequalTokens
    | UnbalancedStages
    | SlowLink
    | SlowFabric
)


@dataclass(frozen=True, kw_only=True)
class ClusterJob:
    """A transformer training job with one process per 910B device. By default it has 32 ranks on 4 hosts.

    Ranks are numbered as in Megatron: `(stage * data_parallel + replica) * tensor_parallel + tensor_index`.
    Consecutive ranks fill each host. `seed` changes only the random values.
    """

    seed: int = 0
    tensor_parallel: int = 4
    data_parallel: int = 4
    pipeline_parallel: int = 2
    expert_parallel: int = 1  # A divisor of `data_parallel`. Above 1, every layer is a mixture of experts.
    devices_per_host: int = 8
    layers_per_stage: int = 4
    microbatch_count: int = 4  # Per step.
    token_count: int = 4096  # Per microbatch.
    # Between stages: `hcom_batchSendRecv_`, or `hcom_send_` and `hcom_receive_`.
    point_to_point: Literal["batched", "separate"] = "batched"
    faults: tuple[ClusterFault, ...] = ()

    start: float = 1_780_000_000.0  # Unix time. Each host's clock has an offset from it.
    level: Literal[0, 1] = 1  # Level 0 has no shapes and no link records.
    counters: bool = False
    step_marks: Literal["", "framework", "mstx"] = "framework"

    def __post_init__(self) -> None:
        degrees = ("tensor_parallel", "data_parallel", "pipeline_parallel", "expert_parallel")
        for name in (*degrees, "devices_per_host", "layers_per_stage", "microbatch_count", "token_count"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)}")
        if self.devices_per_host > MAX_DEVICES_PER_HOST:
            raise ValueError(f"devices_per_host must be at most {MAX_DEVICES_PER_HOST}, got {self.devices_per_host}")
        if self.data_parallel % self.expert_parallel:
            raise ValueError(f"expert_parallel={self.expert_parallel} must divide data_parallel={self.data_parallel}")
        for fault in self.faults:
            self._validate_fault(fault)

    def _validate_fault(self, fault: ClusterFault) -> None:
        """Raise `TypeError` if `fault` is not a cluster fault, or `ValueError` if its values do not fit the job."""
        if not isinstance(fault, ClusterFault.__value__):
            raise TypeError(f"{fault} is not a fault of {__name__}")
        index_limits = dict.fromkeys(("rank", "source", "destination"), self.rank_count)
        index_limits |= {"host": self.host_count, "replica": self.data_parallel, "stage": self.pipeline_parallel}
        for name, value in vars(fault).items():
            if name in index_limits and value not in range(index_limits[name]):
                raise ValueError(f"{name} must be from 0 to {index_limits[name] - 1} in {fault}")
            if name in ("factor", "seconds", "extra_layers") and not value > 0:
                raise ValueError(f"{name} must be positive in {fault}")
        if isinstance(fault, HotExpert) and self.expert_parallel == 1:
            raise ValueError(f"{fault} requires expert_parallel above 1")
        if isinstance(fault, SlowFabric) and self.host_count == 1:
            raise ValueError(f"{fault} requires more than one host")

    @property
    def ranks_per_stage(self) -> int:
        return self.tensor_parallel * self.data_parallel

    @property
    def rank_count(self) -> int:
        return self.ranks_per_stage * self.pipeline_parallel

    @property
    def host_count(self) -> int:
        return self.get_host(self.rank_count - 1) + 1

    def get_host(self, rank: int) -> int:
        return rank // self.devices_per_host

    def get_stage(self, rank: int) -> int:
        return rank // self.ranks_per_stage

    def get_replica(self, rank: int) -> int:
        return rank // self.tensor_parallel % self.data_parallel

    def get_hostname(self, host: int) -> str:
        return f"host-{host:03}"

    def get_host_ranks(self, host: int) -> range:
        return range(self.rank_count)[host * self.devices_per_host :][: self.devices_per_host]

    def get_fault_ranks(self, fault: ClusterFault) -> list[int]:
        """Return the ranks at which `fault` originates. For a link, that is its source."""
        all_ranks = range(self.rank_count)
        match fault:
            case SlowHostDevices() | SlowHostCpu():
                return list(self.get_host_ranks(fault.host))
            case UnequalTokens():
                return [rank for rank in all_ranks if self.get_replica(rank) == fault.replica]
            case UnbalancedStages():
                return [rank for rank in all_ranks if self.get_stage(rank) == fault.stage]
            case SlowLink():
                return [fault.source]
            case SlowFabric():
                return list(all_ranks)
            case _:
                return [fault.rank]
