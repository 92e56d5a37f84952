"""A trainer, check, mode or setting that lacks its implementation is an error, never a pass."""

import ast
import re
from pathlib import Path

import pytest

import samestep
from samestep.scenario.settings import ABOUT
from samestep.scenario.vocabulary import TRAINERS
from support.package_copy import PackageCopy

PACKAGE = Path(samestep.__file__).parent


@pytest.mark.parametrize(
    ("file", "anchor", "addition", "raised_in"),
    [
        ("scenario/vocabulary.py", '"oracle", ', '"unwritten", ', "checks/registry.py"),
        ("scenario/vocabulary.py", '"oracle", ', '"gaps", ', "checks/registry.py"),
        ("records/layout.py", "MODES = {\n", '    "unwritten": Mode("unwritten"),\n', "launch/configs.py"),
        ("scenario/settings.py", "class Settings(Section):\n", "    unwritten: int = 1\n", "scenario/settings.py"),
    ],
    ids=["a check without a module", "a check without a function", "a mode without a config", "a bare setting"],
)
def test_a_name_alone_stops_the_import(tmp_path, file, anchor, addition, raised_in):
    copy = PackageCopy(tmp_path)
    copy.replace(file, anchor, anchor + addition)
    done = copy.run("import samestep.engine.session")
    assert done.returncode == 1
    assert re.findall(rf'File "{re.escape(str(copy.path))}/(.+?)"', done.stderr)[-1] == raised_in


def test_a_trainers_name_exists_only_with_its_module(tmp_path):
    copy = PackageCopy(tmp_path)
    (copy.path / "recipes/kto.py").rename(copy.path / "recipes/renamed.py")
    names = copy.run("from samestep.scenario.vocabulary import TRAINERS; print(*TRAINERS)").stdout.split()
    assert set(names) == set(TRAINERS) - {"kto"} | {"renamed"}


def test_every_setting_is_read_somewhere():
    files = (file for file in PACKAGE.rglob("*.py") if file != PACKAGE / "scenario/settings.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    assert set(ABOUT) - {node.attr for node in nodes if isinstance(node, ast.Attribute)} == set()
