"""Writes the manual's tables of commands, flags, settings and metrics from their declarations.

Each table follows a marker line `<!--NAME-->`. NAME is a command, `commands`, `settings`, or a regular expression that
matches the start of metric names.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from deploy.generator.settings import DEPLOY
from proftail.aggregation.core.metric_family import MetricFamily
from proftail.aggregation.live import benchmark_series
from proftail.aggregation.live.snapshot import metrics
from proftail.cli.help import COMMANDS
from proftail.cli.main import build_parser
from proftail.config import loader
from proftail.control.windows import target
from proftail.daemon import self_metrics, window_status
from proftail.parsers.benchmarks.catlass import results as catlass
from proftail.parsers.benchmarks.pypto import results as pypto
from proftail.parsers.benchmarks.ttk import results as ttk

COMMAND_PAGE = DEPLOY.parent / "docs/command-line.md"
METRIC_PAGE = DEPLOY.parent / "docs/metrics.md"


def list_declared_metrics() -> list[MetricFamily]:
    """Return an empty family for every metric that a daemon can publish, except `process_*`."""
    tool_specs = (*ttk.METRICS, *catlass.METRICS, *pypto.METRICS)
    specs = (
        *self_metrics.METRICS,
        *metrics.METRICS.values(),
        *window_status.METRICS,
        *map(benchmark_series.add_workload_label, tool_specs),
    )
    return [MetricFamily.from_mapping(spec, {}) for spec in (*specs, benchmark_series.UNPUBLISHED_RESULTS)]


def regenerate_tables(page: str) -> str:
    """Return the Markdown `page` with the table after each marker regenerated."""
    marker_pattern = r"^<!--(\S+)-->\n(?:\nAll have .*\n)?(?:\n(?:\|.*\n)+)?"
    return re.sub(marker_pattern, lambda m: f"<!--{m[1]}-->\n{_render_table(m[1])}", page, flags=re.MULTILINE)


def _render_table(name: str) -> str:
    if name == "commands":
        rows = ((f"[`{item}`](#{item})", entry.summary) for item, entry in COMMANDS.items())
        return _render_markdown_table(("Command", "What it does"), rows)
    if name == "settings":
        return _render_markdown_table(("Key", "Commands", "Meaning"), _iter_setting_rows())
    if name in COMMANDS:
        return _render_markdown_table(("Flag", "Meaning"), _iter_flag_rows(name))
    return _render_metric_table([item for item in list_declared_metrics() if re.match(name, item.name)])


def _render_metric_table(families: Sequence[MetricFamily]) -> str:
    """Return the table of `families`. Labels that all of them have are listed once, above the table."""
    common_labels = [n for n in families[0].label_names if all(n in f.label_names for f in families)]
    rows = []
    for family in families:
        specific_labels = ",".join(name for name in family.label_names if name not in common_labels)
        rows.append((f"`{family.name}{specific_labels and f'{{{specific_labels}}}'}`", family.kind, family.help))
    preamble = f"\nAll have {', '.join(f'`{name}`' for name in common_labels)}.\n" if common_labels else ""
    return preamble + _render_markdown_table(("Metric", "Type", "Meaning"), rows)


def _iter_setting_rows() -> Iterator[tuple[str, ...]]:
    for key, declaration in loader.SETTING_DECLARATIONS.items():
        yield f"`{key}`", ", ".join(declaration.commands), declaration.format_help()


def _iter_flag_rows(command: str) -> Iterator[tuple[str, ...]]:
    """Yield a row for each flag of `command` that no other table lists."""
    excluded_names = {"help", "config", *loader.SETTING_DECLARATIONS}
    excluded_names |= {*target.TARGET_DECLARATIONS, "schedule"} if command == "doctor" else set()
    for action in build_parser(command)._actions:
        if action.option_strings and action.dest not in excluded_names:
            value = "|".join(map(str, action.choices or ())) or action.metavar or ""
            flag = f"{action.option_strings[-1]} {value}".strip()
            yield f"`{flag}`", (action.help or "") % vars(action)


def _render_markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def escape_cell(text: str) -> str:
        return re.sub(r'(?<!")__\w+__', r"`\g<0>`", text.replace("|", r"\|"))

    lines = [f"| {' | '.join(map(escape_cell, row))} |\n" for row in rows]
    head = f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}\n"
    return head + "".join(lines) if lines else ""


if __name__ == "__main__":
    for path in (COMMAND_PAGE, METRIC_PAGE):
        path.write_text(regenerate_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
