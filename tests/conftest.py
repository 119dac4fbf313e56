import os
from contextlib import closing

import pytest
import structlog
from hypothesis import HealthCheck, settings

from tests.daemon.daemon_harness import DaemonHarness

# The deadline and `too_slow` measure wall time, which depends on the machine's load.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_logging():
    """Reset logging, which an in-process command leaves bound to a captured stream that is then closed."""
    yield
    structlog.reset_defaults()


@pytest.fixture
def daemon_harness(tmp_path):
    with closing(DaemonHarness(tmp_path)) as harness:
        yield harness


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Fail skipped tests in CI, where all data and programs must be available."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
