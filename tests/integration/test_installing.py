"""samestep as users install it, away from its checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv

ROOT = Path(__file__).parents[2]
FROM_PYTHON = """
import sys, samestep
result = samestep.run(trainer="sft", parallelism="ddp")
print(result.status, "parity" in result.checked, "torch" in sys.modules, samestep.__file__.startswith(sys.prefix))
"""


def oldest_python():
    """Python 3.10, which is the oldest that the package declares."""
    found = subprocess.run([uv.find_uv_bin(), "python", "find", "--no-project", "3.10"], capture_output=True, text=True)
    return found.stdout.strip() or pytest.skip("uv finds no Python 3.10 on this machine")


def test_the_wheel_has_every_file_of_the_package_and_its_start_up_files(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name: wheel.read(name) for name in wheel.namelist()}
    places = {
        f"{inside}/{file.relative_to(folder)}": file
        for inside, folder in (("samestep", ROOT / "harness/samestep"), ("samestep/scenarios", ROOT / "scenarios"))
        for file in folder.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    places |= {link.stem: link for link in (ROOT / "harness/site").iterdir()}
    assert "samestep.pth" in places
    assert [name for name, file in places.items() if packed.get(name) != file.read_bytes()] == []


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", ["own", "3.10"])
def test_an_installed_copy_runs_from_python_and_from_the_command_and_under_pytest(tmp_path, source, python):
    def call(program, *arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run([program, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    programs = tmp_path / "env/bin"
    call(sys.executable if python == "own" else oldest_python(), "-m", "venv", "env")
    if source == "wheel":
        call(programs / "pip", "wheel", "--no-deps", ROOT)
    call(programs / "pip", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert call(programs / "python", "-c", FROM_PYTHON).split() == ["passed", "True", "False", "True"]
    assert "11 passed" in call(programs / "samestep", "run", "--html", "report.html")
    script = ROOT / "examples/gallery/healthy/ddp_accumulation.py"
    assert "PASSED" in call(programs / "samestep", "check", "--gpus=2", "--", "torchrun", "--nproc-per-node=2", script)
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\ndependencies = ["torch", "art"]\n'
    )
    (tmp_path / "src/mine").mkdir(parents=True)
    (tmp_path / "src/mine/__init__.py").write_text("import art\n")
    (tmp_path / "train.py").write_text(f"import mine\n{script.read_text()}")
    assert "PASSED" in call(
        programs / "samestep", "check", "--gpus=2", "--", "torchrun", "--nproc-per-node=2", "train.py"
    )
    (tmp_path / "mine.yaml").write_text("matrix:\n  trainer: [sft, dpo]\n")
    assert "mine.yaml::dpo-single" in call(programs / "pytest", "--collect-only", "-q")
