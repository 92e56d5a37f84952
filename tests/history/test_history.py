"""Real bugs in real releases."""

import pytest

from samestep.scenario.load import shipped_folder

SPLIT_MODEL = "trainer: causal_lm\nparallelism: device_map\n"
F4_TRAINER = shipped_folder() / "regressions" / "f4_rollout.py"


def statuses(done):
    return {case["id"]: case["status"] for case in done.report["cases"]}


@pytest.fixture
def scenario(tmp_path):
    def write(text):
        (tmp_path / "s.yaml").write_text(text)
        return "s.yaml"

    return write


def test_f1_names_the_reference_model_and_is_fixed_in_the_next_release(cli, scenario):
    case = "trainer: dpo\nparallelism: fsdp1\nsteps: 1\nchecks: [placement, parity]\n"
    stacks = "[{packages: [trl==0.15.2]}, {packages: [trl==0.16.0]}]"
    done = cli("run", "--no-cache", scenario(f"{case}matrix:\n  stack: {stacks}\n"))
    assert (done.status, list(statuses(done).values())) == (1, ["failed", "passed"]), done.out
    (finding,) = done.report["cases"][0]["findings"]
    assert finding["check"] == "placement"
    assert "reference model" in finding["message"]
    assert "rerun   samestep run s.yaml -k dpo-fsdp1-trl0.15.2" in done.out
    assert any("no numbers on the base stack" in note for note in done.report["cases"][1]["notes"])


@pytest.mark.long
def test_f5_comes_and_goes(cli):
    done = cli("run", "--no-cache", "regressions/f5-token-count", "-k", "causal_lm and (4.46 or 4.52)")
    assert (done.status, list(statuses(done).values())) == (0, ["passed", "xfailed", "xfailed"]), done.out


@pytest.mark.long
def test_every_regression(cli):
    done = cli("run", "--no-cache", "regressions")
    assert done.status == 0, done.out
    assert set(statuses(done).values()) == {"passed", "xfailed"}


@pytest.mark.long
def test_bisecting_f5(cli, scenario):
    done = cli("bisect", scenario(SPLIT_MODEL), "--package=transformers", "--good=4.45.2", "--bad=4.46.3")
    assert (done.report["last_good"], done.report["first_bad"]) == ("4.46.1", "4.46.2")


@pytest.mark.long
def test_scanning_f5(cli, scenario):
    done = cli("scan", scenario(SPLIT_MODEL), "--package=transformers", "--from=4.45.2", "--to=4.53.0")
    print(done.out)
    assert "bad     4.46.2 to 4.46.3" in done.out
    assert "bad     4.50.0 to 4.52.4" in done.out
    assert done.report["probes"][-1]["verdict"] == "good"


@pytest.mark.long
def test_a_commit_bisect_finds_f4(cli, scenario, tmp_path, make_repository):
    good = "import torch\ndef mask(rows, ends):\n    return torch.arange(rows.shape[1], device=rows.device) <= ends"
    contents = [good] * 19 + [good.replace(", device=rows.device", "")] * 11
    for broken in (7, 14, 15, 21, 22):
        contents[broken] = "import not_written_yet"
    repository = make_repository(
        {"pyproject.toml": '[project]\nname = "rollout"\nversion = "1"\n'}, "rollout.py", contents
    )
    driver = "\n\ndef from_package(run):\n    import rollout\n\n    train(run, rollout.mask)\n"
    (tmp_path / "driver.py").write_text(F4_TRAINER.read_text() + driver)
    file = scenario("trainer: driver.py:from_package\nparallelism: zero3\nchecks: [placement]\nsteps: 1\n")
    done = cli("bisect", file, "--package=rollout", "--repo", repository.path, "--good=HEAD~29", "--bad=HEAD")
    assert done.status == 0, done.err
    assert done.report["first_bad"] == repository.commits[19]
    assert "unknown" in {probe["verdict"] for probe in done.report["probes"]}


@pytest.mark.long
def test_deepspeed_is_not_to_blame_for_f4(cli):
    range_ = ["--package=deepspeed", "--from=0.19.5", "--to=0.19.7"]
    done = cli("scan", "regressions/f4-mask-on-cpu", "-k", "without_device", *range_)
    assert [probe["verdict"] for probe in done.report["probes"]] == ["bad"] * 3
    assert "makes no difference" in done.out


@pytest.mark.long
def test_dpo_is_the_same_on_an_old_trl_and_the_default_stack(cli, scenario):
    done = cli("compare", scenario("trainer: dpo\nmatrix: {parallelism: [single, ddp]}\n"), "--base=trl==0.16.0")
    print(done.out)
    assert done.status == 0, done.out
    for case in done.report["cases"]:
        assert case["comparison"]["largest_gaps"]["loss"] < 1e-5
        assert case["comparison"]["changed_packages"]["trl"][0] == "0.16.0"


@pytest.mark.long
def test_the_sft_loss_shift_is_found_and_traced_to_its_release(cli, scenario):
    file = scenario("trainer: sft\n")
    done = cli("compare", file, "--base=transformers==4.46.1", "--head=transformers==4.47.1")
    print(done.out)
    assert done.status == 1
    assert done.report["cases"][0]["findings"][0]["signature"] == "parity:changed loss"
    done = cli("bisect", file, "--numbers", "--package=transformers", "--good=4.46.1", "--bad=4.47.1")
    assert done.report["first_bad"] == "4.46.2", done.out
