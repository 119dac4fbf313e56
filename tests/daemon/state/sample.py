"""Copies a released version's state sample, with the input files that it was reading, to a new directory."""

import json
import os
import re
import struct
import tarfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from proftail.daemon.state.codec import compress_state, decompress_state, pack_state, unpack_state
from proftail.daemon.state.pages import join_pages
from tests.daemon.pipeline_harness import PipelineHarness

SAMPLES = sorted(Path(__file__).parent.glob("version-*"))


def read_state_file(path):
    """Return a state file's version and content, with its pages joined but without any migration."""
    data = path.read_bytes()
    content = join_pages(unpack_state(data[12:-4]), lambda name: (path.parent / f"pages/{name}.a").read_bytes())
    return struct.unpack_from("<I", data, 8)[0], content


def encode_state_file(version, content):
    body = b"proftail" + struct.pack("<I", version) + pack_state(content)
    return body + struct.pack("<I", zlib.crc32(body))


def _replace_path(value, old, new):
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, dict):
        return {_replace_path(key, old, new): _replace_path(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_replace_path(item, old, new) for item in value)
    if isinstance(value, bytes):
        with suppress(zlib.error, ValueError):  # Not every compressed value is packed state.
            return compress_state(_replace_path(decompress_state(value), old, new))
    return value


class StateSample:
    """A state sample with its inputs and clock as they were when it was saved. Only the root path and inodes differ."""

    def __init__(self, directory, daemon_harness, monkeypatch):
        self.metadata = json.loads((directory / "sample.json").read_text())
        self.root, self.state = daemon_harness.root / "runs", daemon_harness.state
        with tarfile.open(directory / "inputs.tar.xz") as archive:
            self._final_contents = {member.name: archive.extractfile(member).read() for member in archive}
        for name, (size, modified_ns) in self.metadata["shown"].items():
            self._extend_file(name, size)
            os.utime(self.root / name, ns=(modified_ns, modified_ns))
        self.state.mkdir()
        for name in ("checkpoint", "published"):
            version, content = read_state_file(directory / name)
            content = _replace_path(content, self.metadata["root"], str(self.root))
            (self.state / name).write_bytes(encode_state_file(version, content))
        offset, clock = self.metadata["saved_at"] - time.time(), time.time
        monkeypatch.setattr(time, "time", lambda: clock() + offset)

    def start_pipeline(self):
        pattern = self.metadata.get("path_pattern")
        return PipelineHarness(self.root, self.state, path_pattern=pattern and re.compile(pattern))

    def write_remaining_input(self):
        for name, content in self._final_contents.items():
            self._extend_file(name, len(content))

    def assert_expected_totals(self, metrics):
        expected = self.metadata["truth"]
        mismatches = [
            (name, labels, value, actual)
            for name, labels, value in expected
            if (actual := metrics.sum_samples(name, **labels)) != pytest.approx(value, rel=1e-9)
        ]
        assert not mismatches, mismatches[:10]
        calls = sum(value for name, _, value in expected if name == "npu_kernel_calls_total")
        assert metrics.sum_samples("npu_kernel_calls_total") == calls
        assert not (errors := metrics.get_samples("proftail_errors_total")), errors

    def _extend_file(self, name, size):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(self._final_contents[name][file.tell() : size])
