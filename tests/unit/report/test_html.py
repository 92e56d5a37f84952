"""The HTML page, read without a browser."""

import re

import pytest
from bs4 import BeautifulSoup

from samestep.report import charts
from samestep.report.html import html_page
from samestep.report.page_devices import device_map

MARKUP = """</title></script></pre><img src=x onerror="alert(1)"> ' " &amp; {{ 7 * 7 }}"""


def parsed(report):
    return BeautifulSoup(html_page(report), "html.parser")


def texts(page, selector):
    return [" ".join(element.get_text().split()) for element in page.select(selector)]


@pytest.fixture(scope="module")
def page(made):
    return parsed(made.mixed_run())


def test_failures_come_first_and_unfolded(page):
    statuses = [(case["data-status"], case.has_attr("open")) for case in page.select(".case")]
    assert statuses[:3] == [("failed", True), ("failed", True), ("error", True)]
    assert statuses[3:] == [("xfailed", False), ("passed", False), ("passed", False), ("skipped", False)]


def test_each_tile_sits_at_its_trainer_and_mode_and_links_to_its_case(page):
    modes = texts(page, "#grid th[scope=col]")
    assert modes == ["single", "ddp", "zero3", "device_map"]
    linked = []
    for row in page.select("#grid tr")[1:]:
        for mode, cell in zip(modes, row.select("td"), strict=True):
            for tile in cell.select("a"):
                case = page.select_one(tile["href"]).parent
                linked.append(case.select_one(".id").text)
                assert linked[-1].startswith(f"{row.th.text}-{mode}")
                assert tile["aria-label"] == f"{linked[-1]}: {case['data-status']}"
    assert len(set(linked)) == 7


def test_no_two_statuses_share_a_mark(made):
    statuses = ("passed", "failed", "xfailed", "xpassed", "skipped", "error")
    assert len(set(texts(parsed(made.run(*(made.case(status=status) for status in statuses))), ".tile"))) == 6


def test_it_says_which_devices_ran_and_what_was_cached(page):
    assert texts(page, "header .quiet") == ["4 cases on virtual GPUs · 1 case on real GPUs · 1 cached"]
    assert texts(page, "[data-status=passed] .facts") == ["virtual GPUs · cached", "real GPUs · 1.4 s"]


def test_a_finding_shows_its_source_line(page):
    (finding,) = texts(page, "#case-2 .finding")
    assert finding.startswith("placement div got tensors on cuda:1 and cuda:0 (step 1, rank 0)")
    assert "loss_utils.py:28 loss = loss / num_items_in_batch" in finding


def test_the_device_map_puts_modules_under_their_device(page):
    assert texts(page, "#case-2 .placement th[scope=col]") == ["cpu", "cuda:0", "cuda:1"]
    policy, reference = (texts(row, "td") for row in page.select("#case-2 .placement tr")[1:])
    assert policy == ["◐ model.norm", "model.embed_tokens model.layers.0", "model.layers.1 ◐ model.norm lm_head"]
    assert [bool(cell) for cell in reference] == [True, False, False]


def test_many_layers_on_one_device_share_a_name():
    layers = {f"h.{index}": "cuda:10" if index == 11 else "cuda:9" for index in range(14)}
    drawn = device_map([{}, {"policy": layers}])
    (row,) = drawn.rows
    assert (drawn.devices, row.rank) == (["cuda:9", "cuda:10"], 1)
    assert [module.name for module in row.modules["cuda:9"]] == ["h.0-10", "h.12", "h.13"]


def test_curves_lie_over_their_reference_and_name_the_gap(page):
    assert [svg["aria-label"] for svg in page.select("#case-1 svg")] == [
        "Loss: not finite at step 3; largest gap to the reference 2.1e-01, at step 2",
        "Gradient norm: largest gap to the reference 1.2e+00, at step 1",
    ]
    reference, run = (
        [float(point["cy"]) for point in line.select("circle")] for line in page.select("#case-1 svg")[1].select("g")
    )
    assert max(run) < min(reference)


def test_a_comparison_draws_the_base(made):
    comparison = {"changed_packages": {"trl": ["1.0", None]}, "largest_gaps": {"loss": None}}
    page = parsed(made.run(made.case(comparison=comparison | {"base_curves": {"loss": [5.0, 5.0, 5.0]}})))
    assert texts(page.select_one(".chart"), ".key") == ["run", "base", "reference"]
    assert {"trl 1.0 -> absent", "loss not finite"} <= set(texts(page, "dd"))


@pytest.mark.parametrize(
    "values",
    [[0.0], [0.0, 0.0], [None, None], [1.0, None, 2.0], [-1.7e308, 1.7e308], [5e-324], [-3.0, -3.0], [1.0, 2.0] * 500],
)
def test_any_numbers_stay_inside_the_chart(values):
    (series,) = charts.line_chart("Loss", {"run": values}).series
    points = [(float(x), float(y)) for x, y in re.findall(r"([^M ]+),([^M ]+)", series.path)]
    assert len(points) + len(series.breaks) == len(values)
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in points)


def test_rounding_noise_is_not_drawn_as_a_divergence():
    chart = charts.line_chart("Loss", {"reference": [0.6931472], "run": [0.6931473]})
    assert abs(chart.series[0].markers[0].y - chart.series[1].markers[0].y) < 0.5
    assert len({tick.label for tick in chart.y_ticks}) == 3


def test_a_bisect_is_drawn_in_release_order(made):
    page = parsed(made.bisect())
    assert page.h1.text == "transformers 4.46.2 is the first bad release"
    assert texts(page, "#timeline b") == ["4.9.2", "4.46.0", "4.46.1", "4.46.2", "4.46.3"]
    assert texts(page, ".suspect") == ["✕ 4.46.2 first bad"]


@pytest.mark.parametrize(("is_fix", "order", "suspects"), [(False, "acdefz", "de"), (True, "zfedca", "dc")])
def test_commits_are_ordered_by_how_the_search_closed_in(made, is_fix, order, suspects):
    verdicts = {"a": "good", "z": "bad", "f": "bad", "b": "unknown", "c": "good", "e": "bad", "d": "unknown"}
    ends = {"last_good": "c", "first_bad": "e", "unknown_between": ["d"]}
    page = parsed(made.bisect(verdicts, unit="commit", is_fix=is_fix, **ends))
    assert "".join(texts(page, "#timeline b")) == order
    assert "".join(texts(page, ".suspect b")) == suspects
    assert len(page.select("#probes tr")) == 1 + len(verdicts)


def test_a_scan_shows_every_release_and_the_requirement(made):
    page = parsed(made.scan())
    assert [item["class"] for item in page.select("#timeline li")] == [["unknown"], ["good"], *[["bad"]] * 2, ["good"]]
    assert texts(page, "#requirement") == ["transformers!=4.46.2,!=4.46.3"]


def test_the_keys_of_the_contract_are_enough():
    finding = {"check": "crash", "message": "boom", "location": None}
    case = {"id": "one", "status": "failed", "devices": None, "versions": {}, "findings": [finding]}
    assert texts(parsed({"schema": 1, "cases": [case]}), ".finding") == ["crash boom"]


def test_a_users_text_adds_no_markup(made):
    def structure(report):
        return [(element.name, sorted(element.attrs)) for element in parsed(report).find_all()]

    for marked, plain in zip(made.reports_saying(MARKUP), made.reports_saying("plain"), strict=True):
        assert structure(marked) == structure(plain)
        assert parsed(marked).select_one(".message").text == MARKUP


def test_control_characters_are_replaced(made):
    for report in made.reports_saying("a\x00\x1b\u202e\udc80b"):
        assert "a\ufffd\ufffd\ufffd\ufffdb".encode() in html_page(report).encode()
