"""Reading scenario files: the forms that people write, and the errors that they get."""

import codecs
import textwrap
import time

import pytest

from samestep.errors import UsageError
from samestep.scenario.load import load_cases, load_scenario, shipped_folder
from samestep.scenario.recognize import looks_like_scenario

PLAIN = "name: café\nmatrix:\n  trainer: [sft, dpo]\n  parallelism: [ddp, zero3]\nquantization: nf4\n"


@pytest.fixture
def write(tmp_path):
    def to_file(content, name="scenario.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return to_file


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        PLAIN.encode("utf-16-be"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("zero3", "ZeRO-3").replace("nf4", "4bit").replace("sft", "SFT").replace("matrix", "Matrix"),
        "---\n" + PLAIN.replace("[sft, dpo]", "\n    - sft  # first\n    - 'dpo'"),
    ],
)
def test_ordinary_forms_give_the_same_cases(write, content):
    cases = load_scenario(write(content, "mes scénarios.yaml"))
    assert [case.id for case in cases] == ["sft-ddp-nf4", "sft-zero3-nf4", "dpo-ddp-nf4", "dpo-zero3-nf4"]
    assert cases[0].scenario == "café"


def test_numbers_keep_their_meaning(write):
    (case,) = load_scenario(
        write("""\
        trainer_args: {learning_rate: 1e-4}
        stack: {packages: {transformers: 4.50}, as_of: 2026-09-01}
        """)
    )
    assert case.settings.trainer_args == {"learning_rate": 1e-4}
    assert case.settings.stack.packages == ("transformers==4.50",)
    assert str(case.settings.stack.as_of) == "2026-09-01"


def test_anchors_and_merges(write):
    cases = load_scenario(write("include:\n- &base {trainer: dpo, parallelism: ddp}\n- {<<: *base, gpus: 4}\n"))
    assert [case.id for case in cases] == ["dpo-ddp", "dpo-ddp-gpus4"]


def test_paths_start_beside_the_scenario(write, tmp_path):
    write("", "my trainer.py")
    (case,) = load_scenario(write("trainer: my trainer.py:go\n"))
    assert (case.id, case.settings.trainer) == ("go-single", f"{tmp_path}/my trainer.py:go")


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("name: x\nparalelism: ddp\n", 2, "did you mean 'parallelism'"),
        ("matrix:\n  trainer: [sft]\n  parallelism:\n    - ddp\n    - fsdp3\n", 5, "did you mean 'fsdp2'"),
        ("Matrix:\n  Trainer:\n    - sft\n    - dop\n", 4, "did you mean 'dpo'"),
        ("gpus: 2\ntrainer: [sft, dpo]\n", 2, "belongs under `matrix`"),
        ("gpus: 2\nsteps: 3\ngpus: 4\n", 3, "given twice, first on line 1"),
        ("gpus: 2\nGPUs: 4\n", 2, "given twice"),
        ("matrix:\n  gpus: [2]\ngpus: 4\n", 3, "both here and under `matrix`"),
        ("trainer: sft\ngpus: 0\n", 2, "greater than or equal to 1"),
        ("trainer: sft\ngpus: 500\n", 2, "less than or equal to 16"),
        ("trainer: sft\ngpus: true\n", 2, "must be a number"),
        ("trainer: sft\nsteps: 2.5\n", 2, "valid integer"),
        ("trainer: sft\nparallelism:\n", 2, "has no value"),
        ("matrix:\n  trainer: []\n", 2, "at least one value"),
        ("trainer: sft\nchecks: [parity, placment]\n", 2, "did you mean 'placement'"),
        ("trainer: sft\nmodel: lama\n", 2, "did you mean 'llama'"),
        ("trainer: nowhere.py:train\n", 1, "there is no file"),
        ("trainer: sft\nexclude:\n  - {trainr: dpo}\n", 3, "did you mean 'trainer'"),
        ("trainer: sft\nexclude:\n  - {trainer: sft}\n", 2, "leave no case"),
        ("trainer_args:\n  weight_decay: 0\n  bf16: true\n", 3, "`precision`"),
        ("stack:\n  packages: [trl=1.0]\n", 2, "not a requirement"),
        ("stack:\n  as_of: 01/02/2026\n", 2, "YYYY-MM-DD"),
        ("expect:\n  - check: parity\n", 2, "reason: is required"),
        ("expect:\n  - {check: parity, reason: x, versions: [trl]}\n", 2, "version range"),
        ("trainer: sft\nmatrix: [a, b\n", 3, "not valid YAML"),
        ("trainer: !!python/object:os.system ls\n", 1, "not supported"),
        ("", 1, "expected a scenario"),
        ("- sft\n", 1, "expected a scenario"),
        ("trainer: sft\nname: caf\xe9\n".encode("latin-1"), 2, "save the file as UTF-8"),
    ],
)
def test_errors_give_file_line_and_cause(write, content, line, words):
    path = write(content)
    with pytest.raises(UsageError) as raised:
        load_scenario(path)
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert words in str(raised.value)


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("# " + "x" * 300_000, "larger than the limit"),
        ("trainer_args: " + "[" * 30 + "]" * 30, "levels deep"),
        ("trainer_args: " + "[" * 5000, "levels deep"),
        ("trainer_args: &loop {again: *loop}", "levels deep"),
        (ALIAS_BOMB, "once aliases are expanded"),
        (f"matrix: {{seed: {list(range(1000))}, steps: {list(range(1, 1000))}}}", "the limit is 100,000"),
    ],
    ids=["size", "nesting", "unclosed", "cycle", "aliases", "matrix"],
)
def test_limits_refuse_quickly(write, content, words):
    started = time.process_time()
    with pytest.raises(UsageError, match=words):
        load_scenario(write(content))
    assert time.process_time() - started < 10


def test_shipped_scenarios_load_by_name_and_are_recognized():
    assert len(load_cases(["full"])) >= 3 * 11 * 4
    files = [file for file in shipped_folder().rglob("*.yaml") if file.parent.name != "configs"]
    assert all(looks_like_scenario(file) and load_scenario(file) for file in files)
    with pytest.raises(UsageError, match="did you mean 'smoke'"):
        load_cases(["smoek"])


@pytest.mark.parametrize(
    ("content", "is_scenario"),
    [
        (PLAIN, True),
        ("trainer: dpo\nparallelism: fsdp1\n", True),
        ("matrix:\n  trainer: [sft]\ngrad_acum: 2\n", True),
        ("name: x\nmatrix:\n  trainer: [sft\n", True),
        ("matrix:\n  parallelism: [configs/zero3.json]\n", True),
        ("matrix:\n  quantization: [none, nf4]\n", True),
        ("include:\n  - {trainer: sft\n", True),
        ("trainer: sft\nparallelism: ddp\ntrainer: dpo\n", True),
        ("trainer: sft\nparallelism: ddp\nepochs: 2\n", True),
        ("name: CI\non: push\njobs:\n  test:\n    strategy:\n      matrix:\n        trainer: [sft]\n", False),
        ("trainer:\n  max_epochs: 3\nmodel: gpt2\n", False),
        ("trainer: sft\nmodel: gpt2\nlearning_rate: 1e-4\n", False),
        ("matrix:\n  python: ['3.11']\n", False),
        ("{{ if .trainer }}: [\n", False),
        ("kind: Job\nspec:\n  parallelism: 2\n---\nkind: Pod\n", False),
    ],
)
def test_other_yaml_files_are_told_apart(write, content, is_scenario):
    assert looks_like_scenario(write(content)) is is_scenario
