"""Small valid inputs of every format, which are the seeds for mutation."""

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.parsers.catlass import sample as catlass
from tests.parsers.exports import sample
from tests.parsers.pypto import sample as pypto
from tests.parsers.ttk import sample as ttk
from tests.support.database_writer import write_database
from tests.support.in_memory import load_files
from tests.support.msmonitor_writer import write_msmonitor
from tests.support.op_summary_writer import write_op_summary

MAX_SEED_BYTES = 900_000
_MAX_RECORD_BYTES = 20_480  # A multiple of every record size.
_MAX_CSV_LINES = 30
_SHARED = ("captures/*/raw", "constructed/*/raw", "exports/*/", "samples/*/*/raw")
_JOBS = {
    "eager": {"devices": 2},
    "graph": {"graph": True},
    "older graph": {"graph": True, "older_graph_layout": True},
    "level 0": {"level": 0, "counters": False, "expanded_ids": False, "first_task_id": 65_520},
}


def build_simulated_seeds(directory):
    """Return simulated and sample inputs by name, using `directory` for temporary files."""
    for name, options in _JOBS.items():
        write_capture(directory / name, Job(kernels=12, **options), kernels=40)
    job = Job(devices=2, kernels=12)
    write_op_summary(directory / "op_summary" / "op_summary_1.csv", job, kernels=40)
    write_database(directory / "database" / "msprof_1.db", job, kernels=40)
    write_msmonitor(directory / "msmonitor", job, kernels=80)
    seeds = {path.name: _load_under_fixed_root(path) for path in sorted(directory.iterdir())}
    seeds["kernel_details"] = {sample.PATH: sample.format_export().encode()}
    seeds["spreadsheet"] = {sample.PATH: sample.rewrite_export(delimiter=";").encode("utf-8-sig")}
    seeds["msprof op"] = _encode_texts(sample.MSPROF_OP)
    seeds["ttk"] = _encode_texts({ttk.PATH: ttk.format_results(), "/t/kernel.csv": ttk.KERNEL_LAYOUT})
    seeds["catlass"] = _encode_texts({catlass.CSV: catlass.format_csv(), catlass.LOG: catlass.format_log()})
    seeds["pypto"] = _encode_texts(pypto.build_files())
    seeds["static pypto"] = _encode_texts(pypto.build_static_files())
    seeds["pypto jit"] = _encode_texts(pypto.build_jit_files())
    return seeds


def load_third_party_seeds(shared):
    """Return the samples under `shared` by name, truncated to keep trials fast."""
    seeds = {}
    for directory in sorted(path for pattern in _SHARED for path in shared.glob(pattern)):
        files = {path: _truncate_file(path, data) for path, data in _load_under_fixed_root(directory).items()}
        if 0 < sum(map(len, files.values())) < MAX_SEED_BYTES:
            seeds[str(directory.relative_to(shared))] = files
    return seeds


def _encode_texts(texts):
    return {path: text.encode() for path, text in texts.items()}


def _load_under_fixed_root(directory):
    """Return the files of `directory` under the fixed root `/fuzz`, so that seeds are reproducible."""
    return {
        "/fuzz" + path.removeprefix(str(directory)): data
        for path, data in load_files(directory).items()
        if not path.endswith((".done", "LICENSE"))
    }


def _truncate_file(path, data):
    if path.endswith(".db"):
        return data
    if path.endswith(".csv"):
        return b"".join(data.splitlines(keepends=True)[:_MAX_CSV_LINES])
    return data[:_MAX_RECORD_BYTES] if b"\0" in data[:256] else data
