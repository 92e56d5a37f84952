"""A pytest plugin that lists the tests which a suite skips, or runs a fixed sample of those that need GPUs."""

import gc
import json
import multiprocessing
import zlib
from pathlib import Path

import pytest
from _pytest.skipping import evaluate_skip_marks


def pytest_addoption(parser):
    parser.addoption("--list-skipped", type=Path, help="write the ids of the skipped tests to this file")
    parser.addoption("--only", type=Path, help="run only the tests in this file")
    parser.addoption("--sample", type=int, help="run only this many tests, chosen by a hash of their ids")
    parser.addoption("--preload", help="import this module once in multiprocessing's fork server, to save time")


def pytest_configure(config):
    if config.option.preload:
        multiprocessing.set_forkserver_preload([config.option.preload])


def pytest_runtest_setup():
    """Tests that count a GPU's memory rely on the skipped ones before them to set off the garbage collector."""
    gc.collect()


def is_skipped(item):
    owners = (getattr(item, "cls", None), getattr(item, "function", None))
    return any(getattr(owner, "__unittest_skip__", False) for owner in owners) or bool(evaluate_skip_marks(item))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.list_skipped:
        config.option.list_skipped.write_text(json.dumps([item.nodeid for item in items if is_skipped(item)]))
    wanted = set(json.loads(config.option.only.read_text())) if config.option.only else None
    runnable = [item for item in items if (wanted is None or item.nodeid in wanted) and not is_skipped(item)]
    chosen = set(sorted(runnable, key=lambda item: zlib.crc32(item.nodeid.encode()))[: config.option.sample])
    print(f"\n{len(chosen)} of {len(runnable)} tests were chosen")
    items[:] = [item for item in runnable if item in chosen]
