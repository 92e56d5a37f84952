"""Requirements files and lock files in place of single requirements."""

import json
import subprocess
from pathlib import Path

import pytest
import uv
from click.testing import CliRunner

from samestep import Options, UsageError
from samestep.cli import main
from samestep.scenario.requirements import url_extras
from samestep.stacks.index import Sources
from support.runs import train_on_paper

FREEZE = """\
--extra-index-url http://127.0.0.1:9/whl/cu121
flash_attn==2.7.4.post1
nvidia-cublas-cu12==12.1.3.1
six @ file:///croot/six_1644875935023/work
torch==2.5.1+cu121
triton==3.1.0
trl==0.17.0
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chosen(text, *further, name="r.txt", encoding="utf-8"):
    Path(name).write_text(text, encoding=encoding)
    return Options.parse([name, *further]).stack


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_keep_it(encoding):
    text = (
        "# spring\r\n\r\nTransformers[torch] == 4.51.3  # held\r\n"
        f"trl==0.17.0 \\\r\n    --hash=sha256:{'a' * 64}\r\npywin32==1 ; sys_platform == 'win32'\r\npeft\r\n"
    )
    assert set(chosen(text, encoding=encoding).packages) == {"transformers[torch]==4.51.3", "trl==0.17.0", "peft"}


def test_nested_files_and_constraints_narrow_each_other():
    Path("more").mkdir()
    Path("more/base.txt").write_text("trl>=0.1\npeft\n-c limits.txt # beside this file\n-r ../r.txt\n")
    Path("more/limits.txt").write_text("peft<0.16\ndatasets==3.5.1\nnumpy<2\n")
    stack = chosen("trl==0.17.0\n--requirement=more/base.txt\n")
    assert set(stack.packages) == {"trl==0.17.0,>=0.1", "peft<0.16", "datasets==3.5.1"}
    assert stack.files[0].constraints == ("numpy<2",)


def test_the_stacks_python_is_left_to_choose_between_alternatives():
    text = "numpy==1.26 ; python_version < '3.11'\nnumpy==2.1 ; python_version >= '3.11'\n"
    assert [item.partition(";")[0] for item in chosen(text, "trl").packages] == ["numpy==1.26", "numpy==2.1", "trl"]
    assert chosen(text, "numpy==2.2").packages == ("numpy==2.2",)


def test_checkouts_and_sources_are_kept_without_their_credentials(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "madeUp0Token")
    Path("pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    address = "http://${MY_TOKEN}@127.0.0.7:9"
    stack = chosen(f"-i {address}/simple\n-f wheels\n-e .\ntrl @ git+{address}/trl@main\n")
    assert stack.packages == (f"mine @ {Path.cwd().as_uri()}", "trl @ git+http://***@127.0.0.7:9/trl@main")
    assert stack.files[0].sources == Sources("http://***@127.0.0.7:9/simple", (), (str(Path("wheels").resolve()),))


def test_a_checkout_keeps_its_extras():
    Path("pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    (requirement,) = Options.parse([".[dev,fast]"]).stack.packages
    assert (requirement, url_extras(requirement)) == (f"mine[dev,fast] @ {Path.cwd().as_uri()}", "[dev,fast]")
    assert chosen("-e .[dev,fast]\n").packages == (requirement,)


def test_what_needs_a_gpu_is_left_out_and_named(monkeypatch):
    train_on_paper(monkeypatch)
    stack = chosen(FREEZE)
    assert (stack.packages, stack.files[0].sources) == (("torch==2.5.1", "trl==0.17.0"), Sources())
    assert stack.files[0].for_real_gpus == ("flash-attn==2.7.4.post1",)
    CliRunner().invoke(main, ["compare", "-k", "dpo-ddp", "--base=r.txt", "--head=trl==1.0", "--json=r.json"])
    (case,) = json.loads(Path("r.json").read_text())["cases"]
    assert case["comparison"]["changed_packages"]["trl"] == ["0.17.0", "1.0"]
    for name in ("flash-attn", "nvidia-cublas-cu12, triton", "six", "torch==2.5.1+cu121, http://127.0.0.1:9/whl/cu121"):
        assert any(note.startswith("on the base stack, r.txt: ") and note.endswith(name) for note in case["notes"])


@pytest.mark.parametrize(
    "line", ["-e /gone/my proj", "-e file:///gone/my%20proj#egg=proj", "--editable=/gone/my_proj[a]"]
)
def test_a_project_that_was_frozen_on_another_machine_is_left_out_and_named(line):
    stack = chosen(f"{line}\ntrl\n")
    assert (stack.packages, stack.files[0].omissions[0].endswith("this machine: my-proj")) == (("trl",), True)


def test_continued_lines_and_options_of_a_build_are_read_as_pip_reads_them():
    Path("more.txt").write_text("peft --config-settings='a=b c' --global-option x\n")
    assert set(chosen("# no continuation \\\ntrl\n-r \\\r\n  more.txt\n").packages) == {"trl", "peft"}


def test_a_rerun_names_the_file_and_what_replaced_a_part_of_it():
    options = Options(chosen("trl==0.17.0\npeft==0.15.2\n", "trl==1.0"))
    assert options.as_arguments() == ["--with", str(Path("r.txt").absolute()), "--with", "trl==1.0"]
    assert Options.parse(options.as_arguments()[1::2]) == options


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_a_lock_file_gives_its_pins(index, name):
    index.publish("trl", "0.2", "2026-03-10", requires=["peft"])
    Path("project/lib").mkdir(parents=True)
    Path("project/lib/pyproject.toml").write_text('[project]\nname = "lib"\nversion = "1"\n')
    Path("project/pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = ["trl", "lib"]\n'
        '[tool.uv.sources]\nlib = {path = "lib"}\n'
    )
    source = f"--default-index=http://127.0.0.1:{index.server_port}/simple/"
    export = [uv.find_uv_bin(), "export", "--quiet", "--no-emit-project", "--output-file=pylock.toml", source]
    subprocess.run(export, cwd="project", check=True)
    lib = f"lib @ {Path('project/lib').resolve().as_uri()}"
    assert Options.parse([f"project/{name}"]).stack.packages == (lib, "peft==0.1", "trl==0.2")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("r.txt", "peft\ntrl=1\n", r"(?s)--with: .*r\.txt: .*trl=1"),
        ("r.txt", "-r gone.txt\n", "gone.txt: cannot be read"),
        ("r.txt", "# nothing\n", "lists no package"),
        ("poetry.lock", "", "export it as a requirements file"),
        ("pyproject.toml", "", "give its folder"),
        ("pylock.toml", "packages = [", "not a valid lock file"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(name, text, words):
    with pytest.raises(UsageError, match=words):
        chosen(text, name=name)
