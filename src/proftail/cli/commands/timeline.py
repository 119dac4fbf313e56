"""Write a trace that Perfetto (ui.perfetto.dev) opens: kernels by stream, collectives, steps, host
calls, arrows from launch to kernel and idle gaps by cause, with all ranks on one clock."""

import argparse

from proftail.api.input import ProfileInput
from proftail.api.timeline_builder import timeline
from proftail.cli import arguments, output
from proftail.cli.progress import print_warnings, show_progress
from proftail.config import converters, loader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_paths_argument(parser)
    output.add_output_argument(parser)
    arguments.add_step_argument(parser)
    duration_type = converters.create_argument_type(converters.parse_duration_or_zero)
    for flag, preposition in (("--since", "from"), ("--until", "up to")):
        help_text = f"only {preposition} this time on the trace's axis, such as 1.5s"
        parser.add_argument(flag, metavar="DURATION", type=duration_type, help=help_text)
    loader.add_settings(parser, "timeline")


def run(args: argparse.Namespace) -> int:
    """Write the trace of `args.paths` to `args.output` or standard output. Return 0."""
    settings = loader.load_settings(args)
    output.reject_terminal_output(args.output)
    profile = ProfileInput(args.paths, settings)
    with output.open_output(args.output) as out, show_progress(profile):
        time_filter = {"step": args.step, "since": args.since, "until": args.until}
        warnings = timeline(profile, out, settings=settings, **time_filter)
    print_warnings(warnings)
    return 0
