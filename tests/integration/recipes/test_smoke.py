"""The smoke scenario, through both fronts."""

import re
import subprocess
import sys

from samestep.scenario.load import shipped_folder


def test_the_command_and_pytest_agree_that_smoke_passes(cli, tmp_path):
    done = cli("run", "--no-cache", "--junit", "junit.xml")
    assert done.status == 0, done.out
    cases = done.report["cases"]
    assert len(cases) >= 8
    assert {(case["status"], case["devices"]) for case in cases} == {("passed", "virtual")}
    assert not any(case["cached"] for case in cases)
    assert all("has no ppo trainer" in case["notes"][0] for case in cases if case["id"].startswith("ppo"))
    assert (tmp_path / "junit.xml").read_text().count("<testcase ") == len(cases)

    smoke = tmp_path / "smoke.yaml"
    smoke.write_text((shipped_folder() / "smoke.yaml").read_text())
    command = [sys.executable, "-m", "pytest", smoke, "-n", "2", "-rA"]  # it finds the runs that were just stored
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    verdicts = {name: word.lower() for word, name in re.findall(r"^([A-Z]+) smoke.yaml::(\S+)", printed, re.MULTILINE)}
    assert verdicts == {case["id"]: case["status"] for case in cases}, printed
    assert "cases ran on virtual devices" in printed
