"""The HTML page in Chromium."""

import json
import os
import shutil

import pytest

from samestep.report.html import html_page

pytestmark = pytest.mark.long


@pytest.fixture(scope="session")
def browser():
    from selenium import webdriver

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    offline = ("disable-quic", "disable-background-networking", "disable-component-update", "disable-sync")
    for flag in ("headless", "disable-gpu", "no-first-run", "disable-dev-shm-usage", *offline):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


CSS = "css selector"
#: The least contrast between any visible text and what is behind it, as WCAG defines it.
LEAST_CONTRAST = """
const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
const luminance = (colour) => [0.2126, 0.7152, 0.0722].reduce((sum, weight, index) => {
  const value = channels(colour)[index] / 255;
  return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
}, 0.05);
const behind = (element) => {
  const colour = getComputedStyle(element).backgroundColor;
  return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
};
return Math.min(...[...document.querySelectorAll("body *")].filter((element) => element.innerText).map((element) => {
  const ratio = luminance(getComputedStyle(element).color) / luminance(behind(element));
  return Math.max(ratio, 1 / ratio);
}));
"""


@pytest.fixture
def show(browser, tmp_path):
    def open_page(report, *, width=1200, scheme="light", scripts=True, fragment=""):
        file = tmp_path / "report.html"
        file.write_text(html_page(report), encoding="utf-8")
        browser.get("about:blank")
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [preference]})
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        browser.get_log("performance")  # reading a log empties it
        browser.get(file.as_uri() + fragment)
        return file

    yield open_page
    assert browser.get_log("browser") == []


def shown_ids(browser):
    script = (
        "return [...document.querySelectorAll('.id')].filter((id) => id.checkVisibility()).map((id) => id.innerText)"
    )
    return browser.execute_script(script)


def case_on_screen(browser, tile):
    """The id of the case that a tile links to, provided that it is unfolded and in the window."""
    body = browser.find_element(CSS, tile.get_dom_attribute("href"))
    assert body.is_displayed()
    assert 0 < browser.execute_script("return arguments[0].getBoundingClientRect().top", body) < 800
    return body.find_element("xpath", "..").find_element(CSS, ".id").text


def test_a_failure_is_readable_without_a_click_or_a_request(browser, show, made):
    file = show(made.mixed_run())
    text = browser.find_element(CSS, "main").text
    assert "loss = loss / num_items_in_batch" in text
    assert "model.embed_tokens" in text
    assert browser.find_element(CSS, "#case-1 g.run path").size["width"] > 50
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == {file.as_uri()}


@pytest.mark.parametrize("scripts", [True, False])
def test_a_tile_unfolds_its_case(browser, show, made, scripts):
    show(made.mixed_run(), scripts=scripts)
    assert browser.find_element(CSS, "[type=search]").is_displayed() == scripts
    tile = browser.find_element(CSS, ".tile.passed")
    tile.click()
    assert case_on_screen(browser, tile) == "sft-single"


def test_a_link_from_outside_unfolds_its_case(browser, show, made):
    show(made.mixed_run(), fragment="#case-6")
    assert case_on_screen(browser, browser.find_element(CSS, "[href='#case-6']")) == "sft-ddp"


def test_filters_narrow_the_list_and_a_tile_lifts_them(browser, show, made):
    show(made.mixed_run())
    browser.find_element(CSS, "[type=search]").send_keys("DPO loss_utils\n")
    assert shown_ids(browser) == ["dpo-device_map-accum2-beta_0.2", "dpo-ddp"]
    browser.find_element(CSS, "[value=failed]").click()
    assert shown_ids(browser) == ["dpo-ddp"]
    assert browser.find_element(CSS, "output").text == "1 of 7 shown"
    tile = browser.find_element(CSS, ".tile.failed.faded")
    tile.click()
    assert case_on_screen(browser, tile) == "sft-zero3"
    assert len(shown_ids(browser)) == 7


def test_500_cases_load_quickly_and_stay_usable(browser, show, made):
    def busy_seconds():
        metrics = browser.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    # The thread's own time, which a busy machine does not stretch.
    browser.execute_cdp_cmd("Performance.enable", {"timeDomain": "threadTicks"})
    file = show(made.large_run(500))
    assert 0 < busy_seconds() < 3
    assert file.stat().st_size < 3_000_000
    assert len(shown_ids(browser)) == 500
    tile = browser.find_elements(CSS, ".tile.passed")[-1]
    tile.click()
    assert f"{case_on_screen(browser, tile)}: passed" == tile.get_dom_attribute("title")
    browser.find_element(CSS, "[value=passed]").click()
    assert len(shown_ids(browser)) == 65


def test_a_narrow_window_does_not_scroll_sideways(browser, show, made):
    for report in (made.mixed_run(), made.large_run(99), made.scan(), *made.reports_saying("long" * 100)):
        show(report, width=360)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(("scheme", "background"), [("light", "255, 255, 255"), ("dark", "18, 21, 26")])
def test_text_has_contrast_in_both_schemes(browser, show, made, scheme, background):
    for report in (made.mixed_run() | {"selected": 9}, made.bisect()):
        show(report, scheme=scheme)
        assert background in browser.find_element(CSS, "body").value_of_css_property("background-color")
        assert browser.execute_script(LEAST_CONTRAST) >= 4.5


def test_a_timeline_runs_from_left_to_right(browser, show, made):
    show(made.bisect())
    stops = sorted(browser.find_elements(CSS, "#timeline b"), key=lambda stop: stop.location["x"])
    assert [stop.text for stop in stops] == ["4.9.2", "4.46.0", "4.46.1", "4.46.2", "4.46.3"]


def test_a_users_markup_is_shown_and_not_run(browser, show, made):
    markup = "</script><script>window.ran = true</script><img src=x onerror='window.ran = true'>"
    for report in made.reports_saying(markup):
        show(report)
        assert browser.find_element(CSS, ".message").text == markup
        assert browser.execute_script("return window.ran") is None
