"""Unit tests need no stack. One that builds or uses a stack fails, in this process or in a command that it starts."""

import pytest

from samestep.stacks.provider import StackProvider


def refuse(*arguments, **keywords):
    pytest.fail("a unit test may not build or use a stack; move it to tests/integration")


@pytest.fixture
def default_stack():
    refuse()


@pytest.fixture(autouse=True)
def no_stack(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(StackProvider, "get", refuse)
    monkeypatch.setenv("SAMESTEP_CACHE", str(cache))
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # a command that tries to build a stack fails at once
    yield
    if (cache / "stacks").exists():
        refuse()
