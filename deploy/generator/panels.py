"""Builders for the dashboards' panels, variables and links, based on Grafana's Foundation SDK."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = Builder[model.Panel]
Variable = Builder[model.VariableModel]

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
TAG = "proftail"


class PanelColumn(NamedTuple):
    """One value column of a table panel."""

    heading: str
    unit: str
    expr: str


def _build_query(index: int, expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(chr(ord("A") + index)).expr(expr)


def build_link(title: str, dashboard_name: str, **variables: str) -> dashboard.DashboardLink:
    """Return a link to the dashboard `dashboard_name` that keeps the time range and sets `variables`."""
    url = f"/d/proftail-{dashboard_name}?${{__url_time_range}}&${{datasource:queryparam}}"
    url += "".join(f"&var-{name}=${{{value}:percentencode}}" for name, value in variables.items())
    return dashboard.DashboardLink(title).url(url)


def build_stat_panel(title: str, description: str, unit: str, expr: str) -> Panel:
    """Return a panel that shows the current value of `expr`."""
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .datasource(DATASOURCE)
        .color_mode(options.BigValueColorMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(_build_query(0, expr).instant())
        .span(6)
        .height(4)
    )


def build_graph(title: str, description: str, unit: str, lines: Mapping[str, str]) -> Panel:
    """Return a time series panel. `lines` maps legends to queries. Points are drawn, as a burst may have only one."""
    legend = common.VizLegendOptions().show_legend(True)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .datasource(DATASOURCE)
        .interval("1m")
        .show_points(options.VisibilityMode.ALWAYS)
        .point_size(3)
        .legend(legend.display_mode(options.LegendDisplayMode.LIST))
        .span(12)
        .height(8)
    )
    for index, (name, expr) in enumerate(lines.items()):
        panel.with_target(_build_query(index, expr).legend_format(name).range())
    return panel


def build_heat_map(title: str, description: str, expr: str) -> Panel:
    """Return a heat map of `expr`, which must give cumulative buckets of seconds by `le`."""
    query = _build_query(0, expr).format(PromQueryFormat.HEATMAP).legend_format("{{le}}").range()
    return (
        heatmap.Panel()
        .title(title)
        .description(description)
        .unit("short")
        .datasource(DATASOURCE)
        .interval("1m")
        .calculate(False)
        .y_axis(heatmap.YAxisConfig().unit("s"))
        .with_target(query)
        .span(12)
        .height(8)
    )


def build_table(
    title: str,
    description: str,
    columns: Sequence[PanelColumn],
    links: Mapping[str, dashboard.DashboardLink] | None = None,
    span: int = 24,
) -> Panel:
    """Return a table with a row per label set, sorted by the first column. `links` is keyed by label name."""
    panel = (
        tables.Panel()
        .title(title)
        .description(description)
        .unit(columns[0].unit)
        .datasource(DATASOURCE)
        .filterable(True)
        .sort_by([common.TableSortByFieldState().display_name(columns[0].heading).desc(True)])
        .span(span)
        .height(9)
    )
    headings = {}
    for index, column in enumerate(columns):
        query = _build_query(index, column.expr).format(PromQueryFormat.TABLE).instant()
        panel.with_target(query)
        # Grafana names value fields after their query only when there are several queries.
        headings[f"Value #{query.build().ref_id}" if len(columns) > 1 else "Value"] = column.heading
        panel.override_by_name(column.heading, [model.DynamicConfigValue("unit", column.unit)])
    for label, target in (links or {}).items():
        panel.override_by_name(label, [model.DynamicConfigValue("links", [target.build()])])
    organize_options = {"excludeByName": {"Time": True}, "renameByName": headings}
    return panel.transformations(
        [
            model.DataTransformerConfig(id_val="merge", options={}),
            model.DataTransformerConfig(id_val="organize", options=organize_options),
        ]
    )


def build_variable(name: str, series: str, label: str, *, is_multi_value: bool = False) -> Variable:
    """Return a variable that offers the values of `label`. Match it with =~ if `is_multi_value`, otherwise with =."""
    builder = (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATASOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )
    if is_multi_value:
        all_option = model.VariableOption(text="All", value="$__all")
        builder.multi(True).include_all(True).all_value(".*").current(all_option)
    return builder


def render_dashboard(
    name: str, title: str, description: str, variables: Sequence[Variable], panels: Sequence[Panel]
) -> str:
    """Return a dashboard's JSON. `panels` fill the rows from left to right."""
    dashboard_links = dashboard.DashboardLink("proftail").type(model.DashboardLinkType.DASHBOARDS)
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    builder = (
        dashboard.Dashboard(f"proftail / {title}")
        .uid(f"proftail-{name}")
        .description(description)
        .tags([TAG])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(dashboard_links.tags([TAG]).keep_time(True))
        .variables([source, *variables])
    )
    for index, panel in enumerate(panels, start=1):
        panel.build().id_val = index
        builder.with_panel(panel)
    return json.dumps(builder.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
