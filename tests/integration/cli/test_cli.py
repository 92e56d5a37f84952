"""The command's calls, statuses and shards."""

import venv

import pytest


def test_list_defaults_to_the_smoke_scenario(cli):
    done = cli("list")
    assert done.status == 0
    assert {"sft-fsdp2", "dpo-zero2", "ppo-ddp-nf4"} <= set(done.out.split())
    assert [case["id"] for case in done.report["cases"]] == done.out.split()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bad.yaml"], "bad.yaml:2: parallelism: unknown parallelism 'ddpp'; did you mean 'ddp'?"),
        (["missing.yaml"], "missing.yaml: no such file"),
        (["-k", "nothing"], "selects none"),
        (["--case", "dpo-ddpp"], "did you mean 'dpo-ddp'"),
        (["--with", "trl=1"], "not a requirement"),
        (["--as-of", "yesterday"], "YYYY-MM-DD"),
        (["--python", "/no/such/python"], "neither a Python interpreter"),
        (["--python", "python3", "--with", "trl"], "cannot be combined"),
        (["--junit", "bad.yaml/report.xml"], "cannot write"),
        (["--shard", "3/2"], "expected I/N"),
        (["-j", "0"], "expected a number from 1"),
        (["--launcher", "slurm"], "Invalid value"),
    ],
)
def test_a_wrong_call_gets_status_2_and_its_cause_on_stderr(cli, tmp_path, arguments, words):
    (tmp_path / "bad.yaml").write_text("trainer: sft\nparallelism: ddpp\n")
    done = cli("run", *arguments)
    assert (done.status, done.out) == (2, "")
    assert words in done.err


def test_a_run_that_only_skipped_is_not_green(cli, tmp_path):
    (tmp_path / "s.yaml").write_text("parallelism: fsdp2\ngpus: 1\n")
    done = cli("run", "s.yaml")
    assert done.status == 2
    assert [(case["status"], case["reason"]) for case in done.report["cases"]] == [
        ("skipped", "fsdp2 needs at least 2 GPUs")
    ]


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["--devices", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "this machine offers 0"),
        (["--python", "bare"], {}, "lacks torch, transformers"),
        ([], {"SAMESTEP_CACHE": "/dev/null/cache"}, "Set SAMESTEP_CACHE"),
    ],
)
def test_what_cannot_run_gets_status_3(cli, tmp_path, arguments, env, words):
    venv.create(tmp_path / "bare", symlinks=True)
    done = cli("run", "-k", "dpo-ddp", *arguments, env=env)
    assert done.status == 3
    assert done.report["cases"][0]["status"] == "error"
    assert words in done.out


def test_shards_hold_every_case_once(cli):
    shards = [cli("list", "--shard", f"{index}/3").out.split() for index in (1, 2, 3)]
    assert sorted(name for shard in shards for name in shard) == sorted(cli("list").out.split())
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_an_empty_shard_leaves_a_report_to_merge(cli):
    done = cli("run", "-k", "dpo-ddp", "--shard", "2/2")
    assert (done.status, done.report["shard"], done.report["cases"]) == (0, [2, 2], [])


def test_shards_of_different_selections_do_not_merge(cli, tmp_path):
    (tmp_path / "s.yaml").write_text("gpus: 1\nmatrix: {parallelism: [ddp, fsdp1, fsdp2]}\n")
    for index, expression in ((1, "ddp or fsdp1"), (2, "fsdp")):
        cli("run", "s.yaml", "-k", expression, "--shard", f"{index}/2")
        (tmp_path / "report.json").rename(tmp_path / f"{index}.json")
    done = cli("report", "1.json", "2.json")
    assert (done.status, "different selections" in done.err) == (2, True)
