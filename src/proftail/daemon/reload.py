"""Validates a configuration without starting the daemon, and checks that a running daemon can apply it."""

from proftail.common.errors import UserError
from proftail.config.settings import Settings
from proftail.daemon.pipeline import Pipeline
from proftail.exporters.http.web_config import load_web_config


def check_settings(settings: Settings) -> None:
    """Raise the `UserError` that a start would, without binding the port or opening the state."""
    Pipeline(settings, {}, 0.0)
    load_web_config(settings.web_config_file)


def check_reload(running: Settings, new: Settings) -> None:
    """Raise `UserError` unless a daemon with the settings `running` can apply all of `new`."""
    check_settings(new)
    if new.listen != running.listen:
        raise UserError(f"changing listen from {running.listen} to {new.listen} needs a restart")
    if new.state_dir != running.state_dir:
        raise UserError(f"changing state_dir to {new.state_dir or 'the default'} needs a restart")
