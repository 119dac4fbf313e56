"""The browser and the daemon that the page tests share."""

import pytest

from tests.support.browser import Browser
from tests.support.scenarios import run_slowdown_daemon


@pytest.fixture(scope="package")
def slowdown_daemon(tmp_path_factory):
    yield from run_slowdown_daemon(tmp_path_factory)


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def page(chromium):
    chromium.open_url("about:blank")
    chromium.resize_viewport(1360, 900)
    chromium.errors.clear()
    chromium.requests.clear()
    return chromium
