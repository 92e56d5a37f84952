import pytest

from support.machines import Machine


@pytest.fixture
def machine(request, tmp_path, default_stack):
    return Machine(getattr(request, "param", "root"), tmp_path, default_stack)
