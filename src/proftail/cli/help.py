"""The `--help` summary, operands and examples of each command. Its module provides the description and flags."""

from typing import NamedTuple


class CommandHelp(NamedTuple):
    """The help text of a command that is available without importing its module."""

    summary: str
    operands: str
    examples: tuple[str, ...]


COMMANDS = {
    "demo": CommandHelp(
        "run the daemon on a simulated job; needs no NPU",
        "",
        ("proftail demo", "proftail demo --listen 127.0.0.1:8080"),
    ),
    "serve": CommandHelp(
        "follow profiler directories and serve their metrics",
        "DIR...",
        (
            "proftail serve /var/lib/npu-prof",
            "proftail serve /var/lib/npu-prof --listen :10910 --web-config-file web.yml",
            "proftail serve --config /etc/proftail/proftail.toml",
        ),
    ),
    "window": CommandHelp(
        "open profiling windows in a job, with no change to its code",
        "[-- COMMAND...]",
        (
            "proftail window --every 10m --output /var/lib/npu-prof/llama -- torchrun train.py",
            "proftail window --control-dir /run/llama --output /var/lib/npu-prof/llama --steps 10",
            "proftail window --schedule /etc/proftail/windows.toml --check",
        ),
    ),
    "top": CommandHelp(
        "watch a running daemon in the terminal",
        "[URL]",
        (
            "proftail top",
            "proftail top npu-017:10910 --sort slowdown --once",
            "proftail top https://npu-017:10910 --ca-file ca.crt --user prometheus",
        ),
    ),
    "report": CommandHelp(
        "summarise profiler output, kernel by kernel",
        "PATH...",
        (
            "proftail report ./prof",
            "proftail report ./prof --by shape --filter matmul --top 10",
            "proftail report ./prof --format csv > kernels.csv",
        ),
    ),
    "compare": CommandHelp(
        "show what got slower or faster between two profiles",
        "BEFORE AFTER",
        (
            "proftail compare ./before ./after",
            "proftail compare ./before ./after --map MatMulV2=MyMatMul --skip-warmup 5",
            "proftail compare ./main ./branch --step-threshold 5 --format markdown",
        ),
    ),
    "dump": CommandHelp(
        "print every kernel execution as CSV or Parquet",
        "PATH...",
        ("proftail dump ./prof > op_summary.csv", "proftail dump ./prof --format parquet -o prof.parquet"),
    ),
    "timeline": CommandHelp(
        "write a trace for Perfetto",
        "PATH...",
        ("proftail timeline ./prof -o trace.json", "proftail timeline ./prof --step 2-3 > two-steps.json"),
    ),
    "doctor": CommandHelp(
        "say what a profile holds, what it lacks and what to switch on",
        "PATH...",
        (
            "proftail doctor /var/lib/npu-prof",
            "proftail doctor --control-dir /run/llama --output /var/lib/npu-prof/llama",
        ),
    ),
    "baseline": CommandHelp(
        "show, accept, save or load a running daemon's references",
        "list|accept|export|import [FILE]",
        (
            "proftail baseline list --state-dir /var/lib/proftail",
            "proftail baseline accept --workload llama --kernel Add --state-dir /var/lib/proftail",
            "proftail baseline export good.json --workload llama --state-dir /var/lib/proftail",
        ),
    ),
    "prune": CommandHelp(
        "delete runs that the daemon has counted in full",
        "DIR...",
        ("proftail prune --config /etc/proftail/proftail.toml --older-than 7d --dry-run",),
    ),
}
