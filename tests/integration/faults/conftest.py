"""Of the planted faults, the quick tests take one for each check. The rest are long."""

from pathlib import Path

import pytest

QUICK = (
    "unsynchronised",
    "cpu_buffer",
    "fsdp_falls_back",
    "resume_forgets",
    "saves_untrained",
    "metric_of",
    "last_batch",
)


def pytest_itemcollected(item):
    if item.path.parent == Path(__file__).parent and not item.name.startswith(QUICK):
        item.add_marker(pytest.mark.long)
