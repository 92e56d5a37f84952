"""The paths at which a checked command is expected to write, and what its runs hand on to each other there."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from samestep.records import codec
from samestep.records.events import Outcome
from samestep.sandbox.copies import entries_of, inside, make_folder
from samestep.sandbox.plan import Program

#: The inherited variables that say where to write. Most others that hold a path say where something is installed.
_WRITTEN_VARIABLE = re.compile(
    r"(HF|TORCH|XDG_\w+)_HOME|WANDB_\w*DIR|(\w*_)?(CACHE|OUT|OUTPUT|LOGS?|SAVE|CKPT|CHECKPOINTS?|SCRATCH|WORK)(_\w*)?"
)
#: A word that is an absolute path, or sets an option to one.
_ABSOLUTE = re.compile(r"([\w.+-]+=)?(/[^:\n]*)")
_MOST_LINKS = 200
#: Of a place that is missing, only the parent folders are repeated.
_NO_ENTRY = "samestep"


def named_by(program: Program, own_variables: Collection[str]) -> list[str]:
    """Return the working directory, the paths that the command is given, and the caches of its libraries."""
    paths = [program.folder]

    def note(path: str) -> str:
        paths.extend([path, f"{os.path.dirname(path)}/{_NO_ENTRY}"] if os.path.islink(path) else [path])  # noqa: PTH114, PTH120
        return path

    _with_paths(program, own_variables, note)
    values = (word.rpartition("=")[2] for word in program.words[1:])
    paths += [f"{program.folder}/{value}" for value in values if _leaves_by_a_link_or_upwards(program.folder, value)]
    links = (entry for entry in entries_of(Path(program.folder), _MOST_LINKS) if entry.is_symlink())
    paths += [str(link) for link in links if _leaves_by_a_link_or_upwards(program.folder, link.name)]
    paths += [str(_hub_home(program) / name) for name in ("datasets", "hub", "modules")]
    paths += [f"{program.environment.get('HOME', '')}/{name}/{_NO_ENTRY}" for name in (".cache", ".config")]
    return list(dict.fromkeys(map(os.path.realpath, paths)))


def moved(program: Program, own_variables: Collection[str], tree: Path) -> Program:
    """Return the command as it runs without namespaces, where each of its places is a copy in `tree`."""

    def move(path: str) -> str:
        """A link to a file keeps its name, from which a script may tell its format."""
        real = Path(path).resolve() if Path(path).is_dir() else Path(path).parent.resolve() / Path(path).name
        return str(inside(tree, real)) + ("/" if path.endswith("/") else "")

    program, folder = _with_paths(program, own_variables, move), move(program.folder)
    home = {"HOME": move(home)} if (home := program.environment.get("HOME")) else {}
    return Program(program.words, folder, program.environment | home | {"PWD": folder})


def unmoved(outcome: Outcome, tree: Path) -> Outcome:
    """Name the real files in place of their copies."""
    return codec.loads(Outcome, codec.dumps(outcome).replace(json.dumps(str(tree))[1:-1], ""))


def keep_datasets(tree: Path, program: Program, kept: Path) -> None:
    """Save the replays of a run from preparing its data sets again. They are removed with its recording."""
    cache = program.environment.get("HF_DATASETS_CACHE") or _hub_home(program) / "datasets"
    written = inside(tree, os.path.realpath(Path(program.folder, cache)))
    for parent, _, names in os.walk(written) if written.resolve() == written else ():
        for file in (Path(parent, name) for name in names if name.endswith(".arrow") or name == "dataset_info.json"):
            if file.is_file() and not file.is_symlink():
                (target := kept / file.relative_to(tree)).parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)


def restore_datasets(kept: Path, tree: Path) -> None:
    if kept.is_dir():
        shutil.copytree(kept, tree, copy_function=os.link, dirs_exist_ok=True)


def restore_checkpoint(snapshot: Path, tree: Path, mapped: dict[str, str]) -> None:
    """Put the files that a run had at a checkpoint where a further run finds them among the real ones."""
    for seen, actual in {"/": "/", **mapped}.items():
        if (kept := inside(snapshot, seen)).is_dir():
            for parent, _, _ in os.walk(kept):
                if (real := Path(actual, os.path.relpath(parent, kept))).is_dir():
                    make_folder(tree, real)
            target = inside(tree, actual)
            shutil.copytree(kept, target, symlinks=True, copy_function=shutil.copyfile, dirs_exist_ok=True)


def with_local_paths(program: Program, mapped: dict[str, str]) -> Program:
    """Without mounts, a mapped path can be replaced only where the command's words and variables name it."""
    names = "|".join(map(re.escape, sorted(mapped, key=len, reverse=True)))

    def local(text: str) -> str:
        return re.sub(rf"(?<![\w./-])({names})(?![\w.-])", lambda found: mapped[found[1]], text) if mapped else text

    variables = {name: local(value) for name, value in program.environment.items()}
    return Program([*map(local, program.words)], program.folder, variables)


def _hub_home(program: Program) -> Path:
    variables = program.environment
    cache = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '')}/.cache"
    return Path(program.folder, variables.get("HF_HOME") or f"{cache}/huggingface")


def _with_paths(program: Program, own_variables: Collection[str], change: Callable[[str], str]) -> Program:
    """Apply `change` to each absolute path that the command is given and might write at."""

    def changed(word: str) -> str:
        found = _ABSOLUTE.fullmatch(word)
        return (found[1] or "") + change(found[2]) if found and _may_be_written(found[2]) else word

    variables = {
        name: changed(value)
        for name, value in program.environment.items()
        if (name in own_variables or _WRITTEN_VARIABLE.fullmatch(name)) and not name.startswith("SAMESTEP_")
    }
    return Program([*map(changed, program.words)], program.folder, program.environment | variables)


def _may_be_written(path: str) -> bool:
    """A program is left where it lies, since an interpreter finds its environment by its own path."""
    top = Path(os.path.realpath(path)).parts[1:2]
    if not top or top[0] in ("dev", "proc", "sys") or not os.path.isdir(f"/{top[0]}"):  # noqa: PTH112 - never raises
        return False
    return Path(path).parent.name != "bin"


def _leaves_by_a_link_or_upwards(folder: str, word: str) -> bool:
    path = os.path.realpath(f"{folder}/{word}")
    return not word.startswith("/") and not Path(path).is_relative_to(folder) and _may_be_written(path)
