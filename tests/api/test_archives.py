import gc
import gzip
import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from compression import zstd
from pathlib import Path

import pytest

from proftail.api import archives
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.parsers.exports import sample
from tests.support.database_writer import write_database
from tests.support.one_shot import run_command

EXPORT = sample.format_export().encode()


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    """The temporary directory of the command, which must be empty after each test."""
    directory = tmp_path / "scratch"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield directory
    gc.collect()
    assert not os.listdir(directory)


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    directory = tmp_path_factory.mktemp("profile")
    write_capture(directory / "raw", Job(kernels=20, devices=2, run_per_rank=True), kernels=300)
    write_database(directory / "msprof_1.db", Job(kernels=20, start=1.7e9), kernels=100)
    (directory / "trace_view.json").write_bytes(bytes(100_000))
    return directory


def write_tar(path, *members):
    """Write a gzipped tar to `path`. Each of `members` is a name, content and symbolic link target (or "")."""
    with tarfile.open(path, "w:gz") as archive:
        for name, data, link in members:
            member = tarfile.TarInfo(name)
            member.type = tarfile.SYMTYPE if link else tarfile.REGTYPE
            member.size, member.linkname = len(data), link
            archive.addfile(member, io.BytesIO(data))
    return path


def count_calls(*paths):
    return sum(row["calls"] for row in run_command("report", *paths, "--format", "json").get_json()["kernels"])


@pytest.mark.parametrize("archive_format", ["tar", "zstdtar", "zip"])
def test_archive_output_equals_directory_output(profile, tmp_path, archive_format):
    archive = shutil.make_archive(tmp_path / "profile", archive_format, profile)
    for command_name in ("report", "dump"):
        directory_result, archive_result = run_command(command_name, profile), run_command(command_name, archive)
        assert (archive_result.status, archive_result.out) == (0, directory_result.out)
        assert archive_result.err == directory_result.err.replace(str(profile), archive)
    assert f"{archive}/raw/rank0_" in run_command("doctor", archive).out
    assert run_command("compare", profile, archive).status == 0
    assert count_calls(profile, archive) == 400


def test_a_compressed_csv_keeps_its_directory_and_its_name(tmp_path):
    path = tmp_path / "rank5_ascend_pt" / "kernel_details.csv.gz"
    path.parent.mkdir()
    path.write_bytes(gzip.compress(f"{sample.remove_columns('Device_id')}bad\n".encode()))
    for input_path in (path, path.parent):
        outcome = run_command("dump", input_path)
        assert [row["Device_id"] for row in outcome.get_csv_rows()] == ["5"] * 3
        assert f"proftail: {path}: line 5:" in outcome.err


def test_extraction_stays_inside_the_target_directory(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "op_summary_1.csv").write_text(sample.format_export().replace("178", "179"))
    archive = write_tar(
        tmp_path / "odd.tar.gz",
        ("link", b"", str(outside)),
        ("link/notes.txt", b"x", ""),
        (f"{'../' * 30}{outside}/escaped.txt", b"x", ""),
        (f"{outside}/kernel_details.csv", EXPORT, ""),
    )
    assert count_calls(archive) == 2 and "skipped links" in run_command("report", archive).err
    assert os.listdir(outside) == ["op_summary_1.csv"]


def test_a_zip_from_windows_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "P.ZIP", "w") as archive:
        archive.writestr("rank5_ascend_pt\\kernel_details.csv", EXPORT)
    assert count_calls(tmp_path / "P.ZIP") == 2


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "zip"])
def test_truncated_archive_is_reported_and_other_paths_are_read(profile, tmp_path, archive_format):
    archive = shutil.make_archive(tmp_path / "cut", archive_format, profile)
    os.truncate(archive, os.path.getsize(archive) // 1024 * 512)
    outcome = run_command("report", archive)
    assert outcome.status == 2 and f"{archive}: it is truncated" in outcome.err
    assert count_calls(archive, profile / "msprof_1.db") == 100


@pytest.mark.parametrize("archive_format", ["gztar", "zip", "gz"])
@pytest.mark.parametrize(("limit", "cause"), [("MAX_BYTES", "GiB"), ("RATIO_EXEMPT_BYTES", "250 times")])
def test_archive_over_a_limit_is_rejected(tmp_path, monkeypatch, archive_format, limit, cause):
    monkeypatch.setattr(archives, limit, 1 << 20)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/kernel_details.csv").write_bytes(data := EXPORT + b"\n" * (16 << 20))
    if archive_format == "gz":
        (archive := tmp_path / "kernel_details.csv.gz").write_bytes(gzip.compress(data))
    else:
        archive = shutil.make_archive(tmp_path / "large", archive_format, tmp_path / "in")
    outcome = run_command("report", archive)
    assert outcome.status == 2 and f"{archive}: it contains more than" in outcome.err
    assert cause in outcome.err


def test_oversized_tar_header_is_rejected(tmp_path):
    outcome = run_command("report", write_tar(tmp_path / "a.tgz", ("x" * (2 << 20), b"", "")))
    assert outcome.status == 2 and "tar header of more than" in outcome.err


def build_rank_export(rank):
    """Return an export without a device column, whose start times are specific to `rank`."""
    return sample.remove_columns("Device_id").replace("1780000", f"178000{rank}").encode()


def get_device_ids(*paths):
    outcome = run_command("dump", *paths)
    assert not outcome.err
    return sorted({row["Device_id"] for row in outcome.get_csv_rows()})


@pytest.mark.parametrize("directory_name", ["host_{}_ascend_pt", "worker-{}"])
@pytest.mark.parametrize(("suffix", "compress"), [("", bytes), (".gz", gzip.compress), (".zst", zstd.compress)])
def test_export_keeps_the_rank_of_its_metadata_file(tmp_path, directory_name, suffix, compress):
    exports = []
    for rank, letter in enumerate("abcd"):
        directory = tmp_path / directory_name.format(letter)
        exports.append(directory / "ASCEND_PROFILER_OUTPUT" / f"kernel_details.csv{suffix}")
        exports[-1].parent.mkdir(parents=True)
        exports[-1].write_bytes(compress(build_rank_export(rank)))
        (directory / f"profiler_info_{rank}.json").write_text("{}")
    assert get_device_ids(tmp_path) == get_device_ids(*exports) == ["0", "1", "2", "3"]


def test_raw_run_with_compressed_slices_is_one_run(profile, tmp_path):
    copy = shutil.copytree(profile / "raw", tmp_path / "raw")
    for path in list(copy.rglob("*.slice_*")):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert run_command("dump", copy) == run_command("dump", profile / "raw")


@pytest.mark.parametrize("name", ["rank1.tgz", "p.tar (1).gz", "p.tar.gz.1", "P.TAR"])
def test_archive_beside_a_directory_is_read(tmp_path, name):
    (tmp_path / "rank0").mkdir()
    (tmp_path / "rank0/kernel_details.csv").write_bytes(build_rank_export(0))
    archive = write_tar(tmp_path / name, ("rank1/kernel_details.csv", build_rank_export(1), ""))
    assert get_device_ids(tmp_path) == get_device_ids(tmp_path, archive) == ["0", "1"]


def test_overlong_member_name_is_reported_only_for_profiler_output(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "p.zip", "w") as archive:
        archive.writestr("x" * 300 + ".txt", "notes")
        archive.writestr("y" * 300 + ".csv", build_rank_export(1))
        archive.writestr("kernel_details.csv", EXPORT)
    (message,) = run_command("report", path).err.splitlines()
    assert count_calls(path) == 2 and message.endswith("y.csv: skipped: file name too long")


def test_nested_archives_are_read_up_to_the_depth_limit(tmp_path):
    archive = write_tar(tmp_path / "1.tgz", ("kernel_details.csv", EXPORT, ""))
    for depth in (2, 3, 4):
        archive = write_tar(tmp_path / f"{depth}.tgz", (archive.name, archive.read_bytes(), ""), ("bad.zip", b"x", ""))
    assert count_calls(tmp_path / "3.tgz") == 2
    assert "3.tgz/bad.zip: it is not a zip or tar archive" in run_command("report", tmp_path / "3.tgz").err
    assert "2.tgz/1.tgz: skipped: archives are nested more than 3" in run_command("doctor", archive).out


def test_path_without_profiler_output_is_reported_among_others(profile, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("notes")
    assert f"{notes}: no profiler output found" in run_command("report", profile / "msprof_1.db", notes).err


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGTERM])
def test_signal_removes_extracted_files(profile, tmp_path, temporary_directory, signal_number):
    archive = shutil.make_archive(tmp_path / "profile", "tar", profile)
    with subprocess.Popen(
        [Path(sys.executable).with_name("proftail"), "timeline", archive, "-o", "/dev/stdout"],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        pipesize=4096,  # The command blocks on its output until the signal arrives.
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(1) and os.listdir(temporary_directory)
        process.send_signal(signal_number)
        process.communicate()
    assert process.returncode == 128 + signal_number and not os.listdir(temporary_directory)
