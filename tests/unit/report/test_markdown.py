"""The Markdown page, read by a parser with GitHub's tables."""

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from samestep.report.markdown import markdown_page
from samestep.scenario.load import load_cases


def rendered(report):
    return BeautifulSoup(MarkdownIt("commonmark").enable("table").render(markdown_page(report)), "html.parser")


def table(page):
    return [[cell.text for cell in row.select("th, td")] for row in page.select("tr")]


def test_the_grid_counts_each_trainer_and_mode(made):
    assert table(rendered(made.mixed_run())) == [
        ["", "sft", "dpo"],
        ["single", "✅ 1 passed", "⏭️ 1 skipped"],
        ["ddp", "✅ 1 passed", "🟡 1 xfailed"],
        ["zero3", "❌ 1 failed", "⚠️ 1 error"],
        ["device_map", "", "❌ 1 failed"],
    ]


def test_a_failure_holds_what_a_bug_report_needs(made):
    page = rendered(made.run(made.case(), made.case("dpo", "single", "failed", cached=True)))
    finding, scenario, rerun, following = (block.text for block in page.select("pre"))
    assert finding.startswith("placement: div got tensors on cuda:1 and cuda:0 (step 1, rank 0)")
    for part in ("loss_utils.py:28   loss = loss /", "transformers 4.46.3", "virtual GPUs, from a stored run"):
        assert part in finding
    assert scenario == "trainer: dpo\nparallelism: single\n"
    assert rerun == "samestep run sharded.yaml -k dpo-single\n"
    assert following == "samestep explain sharded.yaml -k dpo-single\n"


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "nf4", "grad_accum": 2, "checks": [], "tie_embeddings": False},
        {"trainer_args": {"learning_rate": 1e-5, "loss_type": "no"}, "params": {"text": "a: b\n# c"}},
        {"stack": {"packages": ["trl==1.12.0"], "as_of": "2026-09-01"}, "timeout": 20.5, "gpus": 4},
    ],
)
def test_the_scenario_loads_as_the_same_case(made, tmp_path, settings):
    case = made.case("dpo", "fsdp2", "failed", settings=settings)
    file = tmp_path / "again.yaml"
    file.write_text(rendered(made.run(case)).select_one(".language-yaml").text)
    (again,) = load_cases([str(file)])
    assert again.settings.model_dump(mode="json") == case["settings"]


@pytest.mark.parametrize(
    ("keys", "title", "remark"),
    [
        ({}, "transformers 4.46.2 is the first bad release", "4.46.1 is the last good one."),
        (
            {"is_fix": True, "last_good": "4.47.0", "first_bad": "4.46.3"},
            "transformers 4.47.0 is the first good release",
            "4.46.3 is the last bad one.",
        ),
        (
            {"last_good": "4.45.2", "unknown_between": ["4.46.0", "4.46.1"]},
            "The first bad release is one of 3, from transformers 4.46.0 to transformers 4.46.2",
            "All but the last gave no verdict. 4.45.2 is good.",
        ),
        (
            {"package": None, "unit": "day", "last_good": "2024-11-04", "first_bad": "2024-11-05"}
            | {"blamed": ["transformers"]},
            "2024-11-05 is the first bad day",
            "2024-11-04 is the last good one. The change comes from transformers 4.46.1 -> 4.46.2.",
        ),
    ],
)
def test_a_bisect_names_the_culprit(made, keys, title, remark):
    page = rendered(made.bisect(**keys))
    assert (page.h2.text, page.p.text) == (f"samestep bisect: {title}", remark)
    assert "changed: tokenizers 0.20.1 -> 0.20.3" in page.pre.text


def test_a_scan_gives_stretches_and_the_requirement(made):
    page = rendered(made.scan())
    assert page.h2.text == "samestep scan: 2 of 5 releases of transformers are bad"
    assert page.pre.text == "transformers!=4.46.2,!=4.46.3\n"
    assert [row[0] for row in table(page)[1:]] == ["4.46.0", "4.46.1", "4.46.2 to 4.46.3", "4.47.0"]


def test_a_scan_without_verdicts_does_not_read_as_clean(made):
    page = rendered(made.scan({"1.0": "unknown", "1.1": "unknown"}, requirement=None))
    assert page.h2.text == "samestep scan: No verdict on 2 releases of transformers"


@pytest.mark.parametrize(
    "text",
    [
        "@mention #12 <img src=x> </details> [link](x) *bold*",
        "mention | cell \\| more \\",
        "`mention`` ``` ````",
        "a\n```\n\n# mention\r- item\r\n~~~\n<b>\x1b[31m\x00\u2028",
    ],
)
def test_a_users_text_stays_inside_code(made, text):
    for marked, plain in zip(made.reports_saying(text), made.reports_saying("plain"), strict=True):
        page = rendered(marked)
        assert [element.name for element in page.find_all()] == [element.name for element in rendered(plain).find_all()]
        mentions = [string for string in page.strings if "mention" in string]
        assert {string.parent.name for string in mentions} == {"code"}
        assert page.text.replace("\n", "").replace("\ufe0f", "").isprintable()


def test_every_one_of_many_failures_is_named_within_the_size_of_an_issue(made):
    failure = made.case(status="failed")
    text = markdown_page(made.run(*(failure | {"id": f"case-{number}"} for number in range(150))))
    assert len(text) < 65_536
    assert all(f"`case-{number}`" in text for number in range(150))


def test_a_huge_report_fits_a_job_summary_and_says_what_it_left_out(made):
    long = "é" * 2000
    finding = {"check": "crash", "message": long}
    cases = [
        {"id": f"{number}{long}", "status": status, "findings": [finding], "reason": long, "notes": [f"{number}{long}"]}
        | {"versions": {"trl": f"{number}{long}"}, "settings": {"trainer": "sft", "parallelism": f"{number}{long}"}}
        for status in ("failed", "xfailed", "skipped")
        for number in range(200)
    ]
    text = markdown_page({"schema": 1, "cases": cases})
    assert len(text.encode()) < 2**19
    assert text.startswith("## samestep: 200 failed")
    assert "left out" in text
