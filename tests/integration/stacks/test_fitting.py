"""What a stack gets besides the packages that were asked for, and what gives way to them."""

import datetime
import os

import pytest

from samestep import Options
from samestep.errors import CannotRun
from samestep.stacks import fitting
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.recipe import DEFAULT, DEFAULT_TORCH
from samestep.stacks.releases import list_releases

PINNED = dict(pin.split("==") for pin in DEFAULT.packages)


def build(*packages, as_of=None):
    day = as_of and datetime.date.fromisoformat(as_of)
    list_releases.cache_clear()
    return StackProvider().get(StackChoice(packages, day, is_for_command=True))


@pytest.fixture(autouse=True)
def pinned(index, monkeypatch):
    for name, version in PINNED.items():
        index.publish(name, version, "2026-12-01")
    # The toy torch can have no virtual devices.
    monkeypatch.setattr(fitting, "_IMPORT_TRIAL", fitting._IMPORT_TRIAL.replace("virtual.install(1)", ""))


def test_a_name_gives_the_newest_release_and_the_default_libraries_give_way(index):
    index.publish("verl", "0.4", "2026-02-01")
    index.publish("verl", "0.9", "2026-12-20", requires=["transformers<5"])
    stack = build("verl")
    assert stack.versions.items() >= (PINNED | {"transformers": "0.1", "verl": "0.9"}).items()
    index.publish("verl", "1.0", "2026-12-21")
    assert build("verl").versions.items() >= (PINNED | {"verl": "1.0"}).items()


def test_without_a_network_a_name_gives_the_stack_that_it_gave_last(index):
    index.publish("verl", "0.9", "2026-12-20")
    first = build("verl")
    index.shutdown()
    index.server_close()
    assert build("verl").python == first.python


def test_a_date_removes_no_library_that_existed_and_demands_none_that_did_not(index):
    index.publish("bitsandbytes", "0.1", "2026-03-01")
    index.publish("liger-kernel", "0.1", "2026-03-01")
    del index.pages["peft"][0]
    stack = build("liger-kernel", as_of="2026-04-01")
    assert [stack.packages.get(name) for name in ("bitsandbytes", "peft", "safetensors")] == ["0.1", None, "0.1"]
    assert any(note.startswith("peft was left out") for note in stack.notes)


def test_a_library_that_a_package_can_use_keeps_to_the_releases_that_it_can(index):
    index.publish("verl", "0.9", "2026-12-20", requires=['trl<1; extra == "trl"'])
    assert build("verl").versions["trl"] == "0.1"


def test_a_library_that_nobody_asked_for_and_that_cannot_be_imported_is_left_out(index):
    index.publish("deepspeed", "0.1", "2026-03-01", code="import a_module_that_is_gone")
    stack = build("trl==0.1")
    assert "deepspeed" not in stack.packages
    assert any("importing its release 0.1 ends in ModuleNotFoundError" in note for note in stack.notes)
    assert "deepspeed" in build("trl==0.1", "deepspeed").packages


def test_packages_for_gpus_are_left_out_also_as_dependencies(index):
    index.publish("openrlhf", "0.1", "2026-03-01", requires=["flash-attn==2.8.3"])
    stack = build("openrlhf", "xformers==1")
    assert [note.rpartition(": ")[2] for note in stack.notes] == ["flash-attn", "xformers"]


def test_torchvision_is_that_of_the_stacks_torch(index):
    for torch, vision, day in (
        ("2.5.0", "0.20", "2026-01-01"),
        (DEFAULT_TORCH, "0.28", "2026-07-08"),
        ("2.14", "0.29", "2026-10-01"),
    ):
        index.publish("torchvision", vision, day, requires=[f"torch=={torch}"])
        index.publish("torch", torch, day)
    assert (
        build("torchvision").versions["torchvision"]
        == build("trl==0.1", "torchvision").versions["torchvision"]
        == "0.28"
    )


def test_a_build_of_torch_that_torchvision_lacks_is_not_taken(index):
    index.publish("torch", f"{DEFAULT_TORCH}+cpu", "2026-07-08")
    index.publish("torchvision", "0.28", "2026-07-08", requires=[f"torch=={DEFAULT_TORCH}"])
    assert [build(name).versions["torch"] for name in ("trl", "torchvision")] == [f"{DEFAULT_TORCH}+cpu", DEFAULT_TORCH]


def test_the_default_torch_gives_way_to_a_package_that_needs_another(index):
    index.publish("torch", "2.6.0", "2026-01-01")
    index.publish("swift", "3.1", "2026-03-01", requires=["torch<2.7"])
    assert build("swift==3.1").versions["torch"] == "2.6.0"


def test_a_conflict_gets_one_sentence_that_says_what_to_pin(index):
    index.publish("verl", "0.9", "2026-12-20", requires=["transformers<5"])
    with pytest.raises(
        CannotRun, match=r"because .*transformers<5.*; pin another release of transformers or verl"
    ) as caught:
        build("verl==0.9", f"transformers=={PINNED['transformers']}")
    assert "\n" not in str(caught.value)


def test_an_index_that_forbids_what_it_lacks_or_fails_once_is_survived(index, tmp_path):
    extra = os.environ["PIP_INDEX_URL"].replace("simple", "forbidden")
    (tmp_path / "requirements.txt").write_text(f"--extra-index-url {extra}\ntrl==0.1\n")
    index.faults.append(503)
    assert StackProvider().get(Options.parse([str(tmp_path / "requirements.txt")]).stack).versions["trl"] == "0.1"


def test_an_environment_of_the_users_is_brought_what_samestep_needs(index, tmp_path):
    own = build("trl==0.1")
    for path in own.sites[0].glob("safetensors*"):
        path.rename(tmp_path / path.name)
    (addition,) = StackProvider().get(StackChoice(python=own.python)).additions
    assert (addition / "safetensors").is_dir()
    assert not list(own.sites[0].glob("safetensors*"))
