"""`samestep doctor`."""

import venv


def abilities(done):
    return {entry["name"]: entry for entry in done.report["abilities"]}


def test_it_says_where_cases_would_run(default_stack, cli):
    done = cli("doctor", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.status == 0
    assert abilities(done)["zero3"]["detail"] == "on virtual devices, in the pinned default stack"
    assert not abilities(done)["--devices cuda"]["can_run"]
    assert done.report["stacks"]["the pinned default stack"] == default_stack.versions


def test_it_names_what_an_environment_lacks(cli, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    done = cli("doctor", "--python", "bare")
    assert done.status == 3
    assert abilities(done)["nf4"]["detail"].endswith("peft, bitsandbytes")


def test_it_builds_nothing_and_tells_when_nothing_could_be_built(index, cli, tmp_path):
    assert "once the pinned default stack is built" in cli("doctor").out
    assert not list(tmp_path.glob("cache/stacks/*"))
    index.shutdown()
    index.server_close()
    done = cli("doctor")
    assert done.status == 3
    assert "cannot reach the package index" in abilities(done)["sft"]["detail"]
