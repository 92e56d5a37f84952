"""`explore` and `nightly` find real bugs of old releases."""

import shlex

import pytest

from samestep.scenario.load import load_scenario

SPLIT = "trainer: causal_lm\nparallelism: device_map\n"


@pytest.mark.long
def test_explore_finds_the_accumulation_bug_and_writes_its_scenario(cli, tmp_path):
    done = cli("explore", "--with=transformers==4.47.0", "--budget=180")
    print(done.out)
    assert done.status == 1
    found = next(f for f in done.report["failures"] if "which is the accumulation" in f["finding"]["message"])
    (case,) = load_scenario(tmp_path / found["file"])
    assert (case.settings.grad_accum, case.settings.parallelism) == (2, "single")
    assert cli("run", found["file"]).status == 1


@pytest.mark.long
def test_the_summary_names_the_release_that_brought_a_real_bug(cli, tmp_path):
    (tmp_path / "split.yaml").write_text(SPLIT)
    stacks = ["--base", "transformers==4.46.1", "--head", "transformers==4.46.3"]
    done = cli("nightly", "split.yaml", *stacks, "--devices", "virtual", "--summary", "summary.md")
    assert done.status == 1
    summary = (tmp_path / "summary.md").read_text()
    assert "### `transformers 4.46.2` is the first bad release" in summary
    [confirmation] = [line for line in summary.splitlines() if line.startswith("samestep bisect")]
    assert cli(*shlex.split(confirmation)[1:]).report["first_bad"] == "4.46.2"
