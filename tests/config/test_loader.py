import argparse
from pathlib import Path

import pytest

from proftail.common.errors import UserError
from proftail.config import loader
from proftail.config.settings import Settings

NUMERIC = ("N", "DURATION", "SIZE", "RATE", "RATIO")
# Options that are no settings. Only tests lower them.
INTERNAL_LIMITS = {"tasks_per_read", "max_step_bytes", "max_live_backlog_bytes", "max_open_bytes", "max_packed_bytes"}
CONSUMER_OPTIONS = {"reads_transfers"}  # The consumers of a one-shot read determine these.


@pytest.fixture
def load(tmp_path):
    def load_arguments(*flags, command="serve", toml=None, **variables):
        if toml is not None:
            (tmp_path / "p.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
            flags += ("--config", str(tmp_path / "p.toml"))
        parser = argparse.ArgumentParser()
        loader.add_settings(parser, command)
        return loader.load_settings(parser.parse_args(flags), variables)

    return load_arguments


def test_flags_override_variables_which_override_the_file(load):
    settings = load(
        "/data",
        "--window=1s",
        toml='window = "3s"\nmax_series = 3000\nworkload = "file"',
        PROFTAIL_WINDOW="2s",
        PROFTAIL_MAX_SERIES="2000",
        PROFTAIL_WORKLOAD="",
    )
    assert (settings.window, settings.max_series, settings.workload) == (1, 2000, "file")
    assert str(settings.listen) == "127.0.0.1:10910"


def test_lists_mean_the_same_in_every_source(load):
    flags = load("/a", "/b", "--exclude=x,y", "--exclude=z", "--rewrite=a{1,2}=b", "--rewrite=c=")
    variables = load(PROFTAIL_DIRS="/a:/b", PROFTAIL_EXCLUDE="x, y,z", PROFTAIL_REWRITE="a{1,2}=b\nc=")
    file = load(toml='dirs = ["/a", "/b"]\nexclude = ["x", "y", "z"]\nrewrite = ["a{1,2}=b", "c="]')
    assert flags == variables == file
    assert flags.exclude == ("x", "y", "z")
    assert flags.rewrite == (("a{1,2}", "b"), ("c", ""))


def test_a_directory_inherits_what_it_does_not_set(load, tmp_path):
    toml = """
        device_map = "0=4"
        state_dir = "state"
        [[dirs]]
        path = "/train"
        workload = "llama"
        [[dirs]]
        path = "near"
        device_map = ["0=6", "1=7"]
    """
    settings = load("--workload=other", toml=toml)
    assert [(root.path, root.workload, root.device_map) for root in settings.dirs] == [
        (Path("/train"), "llama", ((0, 4),)),
        (tmp_path / "near", "other", ((0, 6), (1, 7))),
    ]
    assert settings.state_dir == tmp_path / "state"


def test_report_ignores_the_daemons_filters(load):
    settings = load(command="report", toml='ignore_older_than = "1h"\nrewrite = "a=b"')
    assert settings.ignore_older_than is None
    assert settings.rewrite == (("a", "b"),)


def test_every_option_of_the_stages_is_a_setting_with_the_same_default(load):
    numbers = [name for name, d in loader.SETTING_DECLARATIONS.items() if d.metavar in NUMERIC]
    flags = [f"{loader.format_flag(name)}=777" for name in numbers]
    default_settings, changed_settings = (
        load("/d"),
        load("/d", *flags, "--pin-kernel=a", "--rewrite=a=b", "--step-kernel=a", "--kernel-role=waiting=a"),
    )
    for options in (Settings.create_tailing_options, Settings.create_aggregator_options):
        defaults = options(default_settings)
        assert defaults == type(defaults)()
        unchanged = {name for name, value in vars(options(changed_settings)).items() if value == vars(defaults)[name]}
        assert unchanged <= INTERNAL_LIMITS | CONSUMER_OPTIONS


def test_a_file_saved_on_windows_is_read(load):
    assert load("/d", toml=b"\xef\xbb\xbfmax_series = 700\r\n").max_series == 700


def test_variables_that_kubernetes_injects_are_ignored(load):
    injected = {"PROFTAIL_PORT": "tcp://10.0.0.1:10910", "PROFTAIL_SERVICE_HOST": "10.0.0.1"}
    assert load("/d", **injected) == load("/d")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"toml": "max_seris = 1"}, "p.toml: unknown key max_seris; did you mean max_series?"),
        ({"toml": "max-series = 1"}, "unknown key max-series; did you mean max_series?"),
        ({"toml": "[web]\nlisten = ':1'"}, "unknown key web"),
        ({"toml": "[[dirs]]\npath = '/a'\nwindow = 1"}, "unknown key window; move it above"),
        ({"toml": "[[dirs]]\nworkload = 'a'"}, "every directory needs a path"),
        ({"toml": "listen = 10910"}, "p.toml: listen: expected HOST:PORT"),
        ({"toml": "window = 5m"}, "p.toml: not valid TOML"),
        ({"toml": "window = 1".encode("utf-16")}, "p.toml: not UTF-8"),
        ({"PROFTAIL_DRIFT_RATIO": "1"}, "PROFTAIL_DRIFT_RATIO: expected a value between 1.01 and 1e9, not '1'"),
        ({"PROFTAIL_WINDOW": "soon"}, "PROFTAIL_WINDOW: expected a duration"),
        ({"PROFTAIL_PATH_PATTERN": "(?P<device>.)"}, "no group named device"),
        ({"PROFTAIL_PATH_PATTERN": "(?P<作业>.)"}, "group names that are ASCII"),
        ({"PROFTAIL_PATH_PATTERN": "(?P<__name__>.)"}, "do not start with __"),
        ({"PROFTAIL_LISTN": ":1"}, "did you mean PROFTAIL_LISTEN?"),
        ({"PROFTAIL_CONFIG": "/missing.toml"}, "/missing.toml: No such file"),
        ({}, "no directory given"),
    ],
)
def test_invalid_configuration_error_names_the_source(load, inputs, message):
    with pytest.raises(UserError) as error_info:
        load(**inputs)
    assert message in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("window", "5m", "expected a parsed value such as 300.0, not '5m'"),
        ("window", None, "expected a duration"),
        ("window", float("nan"), "expected a duration"),
        ("drift_ratio", 1, "expected a value between 1.01 and 1e9, not 1"),
        ("max_series", 2000.5, "expected a whole number"),
        ("pin_kernel", "Add*", "expected a tuple"),
        ("path_pattern", "(?P<workload>.+)", "expected a parsed value such as re.compile"),
        ("rewrite", (("(", "x"),), "expected a regular expression"),
        ("rewrite", (("a", r"\2"),), "expected a replacement"),
        ("kernel_role", (("waiting", "x"),), "expected"),
        ("device_map", ((0, -1),), "expected RECORDED=ACTUAL"),
    ],
)
def test_invalid_argument_of_settings_is_named(name, value, message):
    with pytest.raises(UserError, match=f"^{name}: {message}"):
        Settings(**{name: value})
