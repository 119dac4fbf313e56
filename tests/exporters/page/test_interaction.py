"""Clicking, searching and sharing, in a real browser on a real daemon."""

import re

import pytest

from tests.support.daemon import wait_until
from tests.support.scenarios import COSTLIEST_KERNEL, SLOW_KERNEL

NAMES = "#kernels td:first-child a"


def test_the_page_names_both_causes_and_loads_no_external_resources(page, slowdown_daemon):
    page.open_url(slowdown_daemon.url)
    assert page.wait_for_texts("#findings strong") == ["Device 2 is straggling", SLOW_KERNEL]
    assert page.get_texts("#advice-section strong")[0] == "Device 2 is slower than its peers"
    assert len(page.get_texts("#devices tbody tr")) == 4
    assert page.get_texts(NAMES)[0] == COSTLIEST_KERNEL
    assert len(page.get_texts("#kernels svg")) == len(page.get_texts(NAMES)) == 15
    assert "PROF_" in page.get_texts("#runs td")[0]
    assert page.errors == []
    assert all(url.startswith((slowdown_daemon.url, "data:")) for url in page.requests)


def test_sorting_searching_and_scope_survive_a_reload(page, slowdown_daemon):
    page.open_url(slowdown_daemon.url)
    page.click_element("#more")
    page.wait_for_texts(NAMES, lambda names: len(names) == 30)
    page.click_element("#sort-slowdown_ratio")
    page.wait_for_texts(NAMES, lambda names: names[0] == SLOW_KERNEL)
    page.click_element("#device-1-default")
    page.type_text("#search", "addaicore")
    page.wait_for_texts(NAMES, lambda names: names == [SLOW_KERNEL])
    page.open_url(page.evaluate_script("location.href"))
    assert page.wait_for_texts(NAMES) == [SLOW_KERNEL]
    calls = slowdown_daemon.scrape_metrics().sum_samples("npu_kernel_calls_total", kernel=SLOW_KERNEL, device=1)
    assert f"{calls:,.0f}" in page.get_texts("#kernels td")


def test_a_finding_opens_its_shapes_and_counters(page, slowdown_daemon):
    page.open_url(slowdown_daemon.url)
    page.click_element(".card.kernel")
    page.wait_for_texts("#detail-title", lambda titles: titles == [SLOW_KERNEL])
    (body,) = page.get_texts("#detail-body")
    assert re.search(r"\w+\[\d+,\d+", body)
    assert "mte2" in body
    page.click_element("#close")
    wait_until(lambda: not page.evaluate_script("location.hash"))
    assert page.errors == []


@pytest.mark.parametrize("width", [380, 800, 1000, 1500])
def test_no_table_needs_scrolling_sideways(page, slowdown_daemon, width):
    page.resize_viewport(width, 900)
    page.open_url(slowdown_daemon.url)
    assert {"Calls", "Total time", "vs baseline"} <= page.wait_for_rows("#kernels")[0].keys()
    page.click_element(".card.kernel")
    assert "Baseline" in page.wait_for_rows("#detail-shapes")[0]
    assert page.find_overflowing_elements() == []


def test_rows_follow_a_filter_change_while_text_is_selected(page, slowdown_daemon):
    page.open_url(slowdown_daemon.url)
    page.wait_for_rows("#kernels")
    page.evaluate_script("getSelection().selectAllChildren(document.querySelector('#kernels td a'))")
    page.click_element("#device-2-default")
    calls = slowdown_daemon.scrape_metrics().sum_samples("npu_kernel_calls_total", kernel=COSTLIEST_KERNEL, device=2)
    page.wait_for_rows("#kernels", lambda rows: rows[0]["Calls"] == f"{calls:,.0f}")
    assert page.evaluate_script("`${getSelection()}`") == COSTLIEST_KERNEL
    page.click_element("#sort-slowdown_ratio")
    page.wait_for_texts(NAMES, lambda names: names[0] == SLOW_KERNEL)


def test_a_mouse_press_and_the_focus_survive_a_refresh(page, slowdown_daemon):
    page.open_url(slowdown_daemon.url)
    page.send_mouse_events(".card.kernel", "mousePressed")
    (clock,) = page.get_texts("#clock")
    page.wait_for_texts("#clock", lambda now: now != [clock])
    page.send_mouse_events(".card.kernel", "mouseReleased")
    page.send_mouse_events("#on-1", "mousePressed", "mouseReleased")
    page.wait_for_texts("#detail-body p", lambda lines: lines[0].startswith("Device 1"))
    assert page.evaluate_script("document.activeElement.id") == "on-1"
    page.press_escape()
    wait_until(lambda: not page.evaluate_script("location.hash"))
    assert page.evaluate_script("document.activeElement.matches('.card.kernel')")


def test_a_link_includes_the_device_and_panels_add_no_history_entries(page, slowdown_daemon):
    page.open_url(slowdown_daemon.url)
    page.wait_for_texts(NAMES)
    slowest = slowdown_daemon.get_json("/api/v1/status")["findings"][1]["device"]
    assert f"on={slowest}" in page.evaluate_script("document.querySelector('.card.kernel').hash")
    first = page.evaluate_script("navigation.currentEntry.key")
    for opener in (".card.kernel", "#kernels td:last-child"):
        page.click_element(opener)
        page.wait_for_texts("#detail-devices")
        assert "on=" in page.evaluate_script("location.hash")
        page.click_element("#on-3")
        page.click_element("#close")
        wait_until(lambda: not page.evaluate_script("location.hash"))
    assert page.evaluate_script("navigation.currentEntry.key") == first
    page.click_element("#more")
    page.wait_for_texts(NAMES, lambda names: len(names) == 30)
    page.open_url(page.evaluate_script("location.href"))
    assert len(page.wait_for_texts(NAMES)) == 30


def test_a_narrow_viewport_shows_all_values_and_scrolls_to_the_selection(page, slowdown_daemon):
    page.resize_viewport(380, 700)
    page.open_url(slowdown_daemon.url)
    assert {"Calls", "Total time", "vs baseline"} <= page.wait_for_rows("#kernels")[0].keys()
    assert not page.is_in_view("#scope")
    page.click_element(".card.straggler")
    wait_until(lambda: page.is_in_view("#scope"))
    assert page.wait_for_texts("#history-section h2")[0].startswith("Device 2")
    page.click_element(NAMES)
    assert {"Calls", "Baseline"} <= page.wait_for_rows("#detail-shapes")[0].keys()
    assert page.evaluate_script("detail.scrollTo(0, 400), detail.scrollTop") == 400
    page.click_element("#close")
    wait_until(lambda: "kernel=" not in page.evaluate_script("location.hash"))
    page.click_element(NAMES)
    page.wait_for_rows("#detail-shapes")
    assert page.evaluate_script("detail.scrollTop") == 0
