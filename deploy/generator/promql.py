"""PromQL expressions for data that arrives in bursts, shared by rules and dashboards."""

from deploy.generator.settings import MonitoringSettings, parse_duration_seconds

# Counting continues across a scrape outage up to this long. Every evaluation reads each counter this far back, so a
# longer duration makes the rules more expensive.
MAX_SCRAPE_OUTAGE = "10m"


def query_counter_growth(
    settings: MonitoringSettings, counter: str, step: str, *, use_previous_step: bool = False
) -> str:
    """Return the expression for the growth of `counter` within one `step`, even if it started above 0 or was reset.

    increase() misses a series' first value, which is the only value of a short profile. Here that value counts if the
    daemon was already being scraped: the totals at a host's first scrape are historical.

    `use_previous_step` selects the step before the newest. A recording rule needs it, or it would permanently miss the
    samples of a scrape in progress.
    """
    offset_clause = f" offset {step}" if use_previous_step else ""
    previous_offset = f"{2 * parse_duration_seconds(step)}s" if use_previous_step else step
    current_value = f"last_over_time({counter}[{step}]{offset_clause})"
    previous_value = f"last_over_time({counter}[{MAX_SCRAPE_OUTAGE}] offset {previous_offset})"
    scraped = f"max_over_time({settings.build_selector('up')}[{MAX_SCRAPE_OUTAGE}] offset {previous_offset}) == 1"
    return (
        f"({current_value} - {previous_value} >= 0)\nor ({current_value} * 1 and on ({settings.host_label}) {scraped})"
    )


def query_last_value(settings: MonitoringSettings, metric: str, *matchers: str) -> str:
    """Return the expression for a gauge's last value, which persists while its daemon restarts."""
    return f"last_over_time({settings.build_selector(metric, *matchers)}[{settings.timing.restart}])"


def divide_growths(numerator: str, denominator: str, time_range: str) -> str:
    """Return the expression for the ratio of two recorded growths over `time_range`, absent if nothing was profiled."""
    return f"sum_over_time({numerator}[{time_range}]) / (sum_over_time({denominator}[{time_range}]) > 0)"


def query_range_growth(counter: str) -> str:
    """Return the expression for the growth of `counter` in a dashboard's time range, or its value if it is newer."""
    current_value = f"last_over_time({counter}[$__range])"
    return (
        f"({current_value} - last_over_time({counter}[{MAX_SCRAPE_OUTAGE}] offset $__range) >= 0) or "
        f"{current_value} * 1"
    )
