"""The arguments that define profiling targets, shared by `window` and `doctor`."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from proftail.common.errors import UserError
from proftail.config import loader
from proftail.control.windows.target import TARGET_DECLARATIONS, Target, load_schedule


def add_target_arguments(parser: argparse.ArgumentParser, title: str = "") -> None:
    """Add the flags of `Target` to `parser`, grouped by topic, or all in the group `title`."""
    topics = dict.fromkeys(title or declaration.topic for declaration in TARGET_DECLARATIONS.values())
    groups = {topic: parser.add_argument_group(topic) for topic in topics}
    for name, declaration in TARGET_DECLARATIONS.items():
        group = groups[title or declaration.topic]
        loader.add_flag(group.add_argument, name, declaration)
    group.add_argument("--schedule", metavar="FILE", type=Path, help="a TOML file of targets, in place of flags")


def get_target_flags(args: argparse.Namespace) -> Mapping[str, object]:
    """Return the values of the `Target` flags that are set in `args`."""
    return loader.read_flags(args, TARGET_DECLARATIONS).values


def load_targets(args: argparse.Namespace) -> list[Target]:
    """Return the targets in the `--schedule` file, or else the one that the flags define."""
    flags = loader.read_flags(args, TARGET_DECLARATIONS)
    if not args.schedule:
        return [loader.load_config(Target, flags).resolve_links()]
    if flags.values:
        raise UserError(f"{loader.format_flag(next(iter(flags.values)))} belongs in the --schedule file")
    return load_schedule(args.schedule)
