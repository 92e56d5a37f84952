"""Each part of the package imports only the parts below it, and no module imports itself by way of others."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import samestep

PACKAGE = Path(samestep.__file__).parent
#: From the bottom up. `virtual`, `worker` and `recipes` run inside stacks, as test_boundaries.py ensures.
LAYERS = (
    *("credentials", "records", "virtual", "worker", "recipes", "errors", "progress", "host", "hub", "sandbox"),
    *("scenario", "stacks", "launch", "checks", "engine", "search", "report", "cli"),
    *("api", "pytest_suites", "pytest_plugin", "__main__", "__init__"),
)


def import_graph(package):
    """For each module, those of the package that it imports anywhere: in a function and for type checking too."""
    files = {".".join(file.relative_to(package.parent).with_suffix("").parts): file for file in package.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): name for name in files}

    def imported_by(name):
        for node in ast.walk(ast.parse(files[name].read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                yield from (sub if (sub := f"{source}.{alias.name}") in modules else source for alias in node.names)

    # A bare `import samestep` asks where the package lies, and loads none of the lazy API.
    return {
        name: {modules[other] for other in imported_by(name) if other in modules and other != package.name}
        for name in files
    }


@pytest.fixture(scope="module")
def graph():
    return import_graph(PACKAGE)


def layer(module):
    return LAYERS.index(module.split(".")[1])


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_every_part_has_a_layer(graph):
    assert {module.split(".")[1] for module in graph} == set(LAYERS)


def test_no_module_imports_a_higher_layer(graph):
    assert [(module, other) for module in graph for other in graph[module] if layer(other) > layer(module)] == []


def test_there_is_no_import_circle(graph):
    assert circle_in(graph) == []


def test_no_module_reaches_the_api_through_the_top_of_the_package():
    nodes = (node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    used = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "samestep":
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "samestep":
            used.add(node.attr)
    assert not used & set(samestep.__all__)


@pytest.mark.parametrize(
    "way_back",
    ["def late():\n    import toy.a", "if TYPE_CHECKING:\n    from toy.a import Name", "from . import a"],
)
def test_a_hidden_circle_would_be_noticed(tmp_path, way_back):
    (toy := tmp_path / "toy").mkdir()
    (toy / "a.py").write_text("from toy import b")
    (toy / "b.py").write_text(way_back)
    assert set(circle_in(import_graph(toy))) == {"toy.a", "toy.b"}
