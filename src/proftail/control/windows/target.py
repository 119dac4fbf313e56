"""Declares the options of a job to profile, for both its flags and its table in a schedule file."""

# `declare_field` returns a dataclass field.
# ruff: noqa: RUF009

import dataclasses
import os
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

from proftail.common.errors import UserError
from proftail.config import converters, loader
from proftail.config.fields import FieldConflictError, declare_field, get_declarations, validate_fields

DEFAULT_MAX_STEPS = 10
MAX_SESSION_SECONDS = 300  # The vendor's advice for one collection.
DEFAULT_MIN_FREE_BYTES = 10**9
# By default the kubelet evicts pods below 10% of the node's file system, or 15% of the image file system.
KUBERNETES_MIN_FREE = Fraction(20, 100)
_CONTROL_METHODS = ("control_dir", "dynolog", "vllm")

_trigger_field = partial(declare_field, "the way in")
_window_field = partial(declare_field, "a window")
_schedule_field = partial(declare_field, "repeating")


def _parse_free_space(value: object) -> int | Fraction:
    """Return a size in bytes, or for a percentage the fraction of the file system."""
    if isinstance(value, Fraction) and 0 <= value < 1:
        return value
    if match := re.fullmatch(r"([0-9]{1,2}(?:\.[0-9]{1,6})?) *%", str(value)):
        return Fraction(match[1]) / 100
    try:
        return converters.parse_size(value)
    except ValueError:
        raise ValueError("expected a size such as 10GB, or a percentage below 100 such as 20%") from None


def _parse_endpoint(value: object) -> converters.Address:
    address = converters.parse_address(value)
    if not (address.host and address.port):
        raise ValueError("expected HOST:PORT, such as localhost:1778")
    return address


def _parse_url(value: object) -> str:
    """Return an HTTP or HTTPS URL without its trailing slashes. Raises `ValueError`."""
    host = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])"
    match = re.fullmatch(rf"https?://{host}(?::(\d{{1,5}}))?(?:/[\w./-]*)?", str(value), re.ASCII)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError("expected a URL such as http://localhost:8000")
    return str(value).rstrip("/")


@dataclass(frozen=True)
class Target:
    """A job to profile, and the parameters of its windows. Durations are in seconds, and sizes in bytes."""

    control_dir: Path | None = _trigger_field(converters.parse_path, "DIR", "the job's PROF_CONFIG_PATH")
    dynolog: converters.Address | None = _trigger_field(_parse_endpoint, "HOST:PORT", "the job's own dynolog")
    certs_dir: Path | None = _trigger_field(
        converters.parse_path, "DIR", "ca.crt, client.crt and client.key, for a dynolog with TLS"
    )
    monitor: bool = _trigger_field(converters.parse_boolean, "", "keep dynolog's npu-monitor on instead", default=False)
    vllm: str | None = _trigger_field(_parse_url, "URL", "a vLLM server; its default settings can crash it")
    shm_dir: Path = _trigger_field(converters.parse_path, "DIR", "the job's shared memory", default="/dev/shm")

    output: Path = _window_field(converters.parse_path, "DIR", "where the job is to write")
    job_output: Path | None = _window_field(
        converters.parse_path, "DIR", "the job's path to it, if that differs", is_local_path=False
    )
    steps: int | None = _window_field(
        converters.parse_count, "N", f"its steps, at most (default: {DEFAULT_MAX_STEPS}; a schedule begins with 2)"
    )
    duration: float = _window_field(converters.parse_duration, "DURATION", "its length with vLLM", default="5s")
    max_size: int = _window_field(converters.parse_size, "SIZE", "take fewer steps to fit this", default="1GB")
    min_free: int | Fraction | None = _window_field(
        _parse_free_space, "SIZE", "disk space, or a percentage, to leave free (default: 1GB; a fifth in Kubernetes)"
    )
    timeout: float = _window_field(converters.parse_duration, "DURATION", "how long to wait for its runs", default="5m")

    every: float | None = _schedule_field(
        converters.parse_duration, "DURATION", "repeat, at each multiple of this by the clock"
    )
    spread: bool = _schedule_field(
        converters.parse_boolean, "", "repeat at an instant of its own, for replicas", default=False
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        if sum(getattr(self, name) is not None for name in _CONTROL_METHODS) != 1:
            raise FieldConflictError("exactly one of {}, {}, {} is required", *_CONTROL_METHODS)
        if self.output is None:
            raise FieldConflictError("{} is required, since only a run there confirms a window", "output")
        for name, method in (("certs_dir", "dynolog"), ("monitor", "dynolog"), ("duration", "vllm")):
            if getattr(self, name) != getattr(Target, name) and not getattr(self, method):
                raise FieldConflictError("{} requires {}", name, method)
        if self.vllm and self.job_output:
            raise FieldConflictError("{} cannot be sent to vLLM; its own settings decide", "job_output")
        if self.vllm and self.duration > min(self.timeout, MAX_SESSION_SECONDS):
            raise FieldConflictError("{} must not exceed 5m or {}", "duration", "timeout")
        if self.every and self.every < 1:
            raise FieldConflictError("{} must be at least 1s", "every")

    def resolve_links(self) -> Target:
        """Return a copy with canonical paths, since a window follows no symbolic link. Raises `UserError`."""
        control_dir = self.control_dir and Path(os.path.abspath(self.control_dir))
        target = dataclasses.replace(
            self,
            output=Path(os.path.realpath(self.output)),
            control_dir=control_dir and Path(os.path.realpath(control_dir.parent), control_dir.name),
        )
        if target.dynolog and re.search(r"[=\n]", target.destination):
            raise UserError(f"{target.destination}: dynolog cannot pass on a path with = or a newline")
        return target

    @property
    def destination(self) -> str:
        """The output directory in the job's mount namespace."""
        return str(self.job_output or self.output)

    def get_min_free_bytes(self, total_bytes: int) -> int:
        """Return the bytes that must remain free on a file system of `total_bytes`."""
        minimum = self.min_free
        if minimum is None:
            has_kubelet = "KUBERNETES_SERVICE_HOST" in os.environ or os.path.isdir("/var/lib/kubelet")
            minimum = KUBERNETES_MIN_FREE if has_kubelet else DEFAULT_MIN_FREE_BYTES
        return int(minimum * total_bytes) if isinstance(minimum, Fraction) else minimum


TARGET_DECLARATIONS = get_declarations(Target)


def load_schedule(file: Path) -> list[Target]:
    """Return the `[[targets]]` tables of `file`, each with the keys above them as defaults. Raises `UserError`."""
    shared_values = loader.read_toml(file)
    tables = shared_values.pop("targets", None)
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise UserError(f"{file}: no [[targets]] table")
    targets: list[Target] = []
    for number, table in enumerate(tables, 1):
        try:
            source = loader.ConfigSource(shared_values | table, directory=file.parent)
            target = loader.load_config(Target, source).resolve_links()
            if not target.every:
                raise UserError("every (the time between windows) is required")
            for key in ("output", *_CONTROL_METHODS):
                if (value := getattr(target, key)) and value in (getattr(earlier, key) for earlier in targets):
                    raise UserError(f"an earlier target has the same {key}")
        except UserError as error:
            raise UserError(f"{file}: target {number}: {error}") from None
        targets.append(target)
    return targets
