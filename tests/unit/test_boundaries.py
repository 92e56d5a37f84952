"""The controller and the code that runs inside stacks stay apart."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import samestep
from samestep.stacks.stack import LIBRARIES

PACKAGE = Path(samestep.__file__).parent
STACK = {*LIBRARIES, "torchgen", "tokenizers", "safetensors", "numpy"}
ALLOWED = {
    "records": {"samestep.credentials", "samestep.records"},
    "virtual": {"samestep.records", "samestep.virtual", "torch", "torchgen", "numpy"},
    "worker": {"samestep.credentials", "samestep.records", "samestep.virtual", "samestep.worker", "pytest", *STACK},
}
ALLOWED["recipes"] = {*ALLOWED["worker"], "samestep.recipes"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [f"{node.module}.{alias.name}" for alias in node.names] if isinstance(node, ast.ImportFrom) else []
        for parts in (name.split(".") for name in names):
            if parts[0] not in sys.stdlib_module_names and parts != ["samestep"]:
                yield ".".join(parts[:2]) if parts[0] == "samestep" else parts[0]


@pytest.mark.parametrize("part", ALLOWED)
def test_stack_code_imports_only_what_a_stack_has(part):
    files = list((PACKAGE / part).rglob("*.py"))
    assert files
    assert {name for file in files for name in imports_of(file)} <= ALLOWED[part]


def test_the_controller_imports_no_library_under_test():
    files = [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in ALLOWED]
    assert not {name for file in files for name in imports_of(file)} & {
        *LIBRARIES,
        "samestep.worker",
        "samestep.virtual",
        "samestep.recipes",
    }


def test_the_plugin_loads_without_the_session():
    probe = "import sys, samestep.pytest_plugin; print({'pydantic', 'numpy', 'ruamel'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"


def test_a_command_is_recorded_without_importing_any_library_but_torch():
    """The observer is imported with torch: in a script that has no transformers, or while that is half imported."""
    modules, libraries = ["samestep.worker.observer"], set()
    for module in modules:
        for node in ast.parse(PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py").read_text()).body:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            if isinstance(node, ast.ImportFrom):
                names = [node.module, *(f"{node.module}.{name}" for name in names)]
            libraries.update(name.partition(".")[0] for name in names)
            own = (name for name in names if PACKAGE.parent.joinpath(*name.split(".")).with_suffix(".py").exists())
            modules += [name for name in own if name not in modules]
    assert libraries & set(LIBRARIES) == {"torch"}
