"""A command in a project's folder gets that project's requirements, or is told all that it lacks."""

import subprocess

import pytest

from samestep import Options
from samestep.engine.session import Session
from samestep.errors import CannotRun
from samestep.scenario.load import make_case
from samestep.stacks.recipe import DEFAULT

PYPROJECT = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["transformers>=0.1", "einops<2", "flash-attn"]\n'
POETRY = '[tool.poetry.dependencies]\npython = "^3.10"\ntransformers = "*"\neinops = {version = "^1.0"}\n'


@pytest.fixture
def stack_in(index, tmp_path):
    for pin in DEFAULT.packages:
        index.publish(*pin.split("=="), "2026-12-01")
    for version in ("1.0", "1.5", "2.0"):
        index.publish("einops", version, "2026-03-01")

    def target(files, command="python train.py", packages=(), inside="."):
        for name, text in ({"train.py": "import einops"} | files).items():
            (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "project" / name).write_text(text)
        with Session(Options.parse(packages, devices="virtual")) as session:
            case = make_case({"command": command}, tmp_path / "project" / inside)
            return session.target(case, session.options.stack).stack

    return target


@pytest.mark.parametrize(
    ("files", "einops"),
    [
        ({"pyproject.toml": PYPROJECT}, "1.5"),
        ({"requirements.txt": "einops<2\n"}, "1.5"),
        ({"pyproject.toml": "[tool.ruff]\n", "requirements.txt": "transformers\neinops==1.0\n"}, "1.0"),
        ({"pyproject.toml": POETRY}, "1.5"),
        ({"pyproject.toml": POETRY, "poetry.lock": '[[package]]\nname = "einops"\nversion = "1.0"\n'}, "1.0"),
        ({"pylock.toml": '[[packages]]\nname = "einops"\nversion = "1.0"\n', "pyproject.toml": PYPROJECT}, "1.0"),
    ],
    ids=["pyproject", "requirements", "settings-only", "poetry", "poetry-lock", "pylock"],
)
def test_the_requirements_of_the_folder_are_found(stack_in, files, einops):
    stack = stack_in(files)
    assert (stack.packages["einops"], f"trl=={stack.packages['trl']}" in DEFAULT.packages) == (einops, True)


def test_a_projects_package_is_importable_although_none_of_its_code_has_run(stack_in, tmp_path):
    files = {"pyproject.toml": PYPROJECT, "setup.py": "open('built', 'w')", "src/mine/__init__.py": "", ".git/HEAD": ""}
    stack = stack_in(files | {"scripts/train.py": "import mine"}, inside="scripts")
    subprocess.run([stack.python, "-Bc", "import mine"], check=True, cwd="/")
    assert not (tmp_path / "project/built").exists()


def test_an_option_is_laid_over_the_project(stack_in):
    packages = stack_in({"pyproject.toml": PYPROJECT}, packages=["trl==0.1"]).packages
    assert (packages["trl"], packages["einops"]) == ("0.1", "1.5")


def test_a_project_that_the_command_does_not_need_is_left_alone(stack_in):
    assert (
        stack_in({"requirements.txt": "a-linter\n", "train.py": "import trl"}).description == "the pinned default stack"
    )


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"setup.py": ""}, "python train.py"),
        ({"pyproject.toml": f'{PYPROJECT}[project.scripts]\nfit = "a:b"\n'}, "fit"),
    ],
    ids=["setup.py", "program"],
)
def test_a_project_that_has_to_be_installed_names_the_option(stack_in, tmp_path, monkeypatch, files, command):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    with pytest.raises(CannotRun, match=r"add --with \.(,|$)"):
        stack_in(files, command)


def test_every_missing_import_is_named_at_once_with_its_package(stack_in):
    optional = "try:\n    import apex\nexcept ImportError:\n    pass\n"
    files = {
        "train.py": f"import yaml, flash_attn\nfrom own import data\n{optional}",
        "own/data.py": "from . import more",
    }
    with pytest.raises(CannotRun, match=r"imports yaml, sklearn, which .* add --with pyyaml --with scikit-learn,"):
        stack_in(files | {"own/more.py": "from sklearn.metrics import f1_score"})


def test_a_script_that_extends_its_path_gets_to_run(stack_in):
    assert (
        stack_in({"train.py": "import sys\nsys.path.append('..')\nimport beside"}).description
        == "the pinned default stack"
    )
