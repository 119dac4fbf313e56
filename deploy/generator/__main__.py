"""Writes the Prometheus rules and Grafana dashboards."""

import argparse
from pathlib import Path

from deploy.generator import rules, runbook
from deploy.generator.boards import benchmarks, daemons, fleet, host, kernel
from deploy.generator.settings import DEPLOY, load_monitoring_settings

DASHBOARD_BUILDERS = {
    "fleet": fleet.build_dashboard,
    "host": host.build_dashboard,
    "kernel": kernel.build_dashboard,
    "benchmarks": benchmarks.build_dashboard,
    "daemons": daemons.build_dashboard,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m deploy.generator", description=__doc__)
    parser.add_argument("--config", type=Path, default=DEPLOY / "monitoring.toml", help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=DEPLOY, help="default: %(default)s")
    args = parser.parse_args()
    try:
        settings = load_monitoring_settings(args.config)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{args.config}: {error}\n")
    files = rules.render_rule_files(settings)
    files |= {
        f"grafana/dashboards/{name}.json": build_dashboard(settings)
        for name, build_dashboard in DASHBOARD_BUILDERS.items()
    }
    if args.output == DEPLOY:
        files[runbook.PATH] = runbook.render_page()
    for name, text in files.items():
        path = args.output / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
