"""Read the profiler output under each DIR, follow it as it grows, and serve metrics over HTTP."""

import argparse
import asyncio
import os
import sys

from proftail.common.escaping import escape_unprintable
from proftail.config import loader
from proftail.daemon import logs, reload
from proftail.daemon.service import run_daemon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loader.add_settings(parser, "serve")
    parser.add_argument("--check", action="store_true", help="only check the configuration; SIGHUP reloads it")
    parser.add_argument(
        "--reset-baselines",
        metavar="WORKLOAD",
        action="append",
        default=[],
        help="learn this workload's baselines afresh (repeatable); SIGUSR1 resets them all",
    )


def run(args: argparse.Namespace) -> int:
    """Run the daemon until it is stopped, or with `--check` only validate the configuration. Return 0."""
    settings = loader.load_settings(args)
    if args.check:
        reload.check_settings(settings)
        for root in settings.dirs:
            if not os.path.exists(root.path):
                note = f"{escape_unprintable(str(root.path))} does not exist; the daemon would wait for it"
                print(f"proftail: {note}", file=sys.stderr)
        print("The configuration is valid.")
        return 0
    logs.configure_logging(settings.log_level, settings.log_format)
    asyncio.run(
        run_daemon(settings, reset_baselines=args.reset_baselines, reload_settings=lambda: loader.load_settings(args))
    )
    return 0
