"""The large shipped scenarios: every case passes, or fails as its expectation says."""

import pytest


@pytest.mark.long
@pytest.mark.parametrize("name", ["full", "variants", "trainers", "upstream"])
def test_shipped_scenario(cli, name):
    done = cli("run", name)
    assert done.status == 0, done.out
    assert {case["status"] for case in done.report["cases"]} <= {"passed", "xfailed"}
