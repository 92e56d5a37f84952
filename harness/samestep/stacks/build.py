"""Building a recipe with uv, once."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import filelock
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from samestep.credentials import hide_in_files
from samestep.errors import CannotRun, NoSuitablePython, UsageError
from samestep.host.cache import cache_folder, cache_root, keep_in_use
from samestep.progress import Notify, Progress
from samestep.stacks import fitting
from samestep.stacks.bytecode import share_bytecode
from samestep.stacks.index import Sources, pip_sources
from samestep.stacks.installer import BuildFailed, run_uv
from samestep.stacks.recipe import OWN_NEEDS, Recipe
from samestep.stacks.releases import OTHER_PYTHON, PYTHONS, list_releases, newest_match
from samestep.stacks.stack import Stack, add_startup_files, survey

#: The file that a build writes last. A folder without it was left by an interrupted build, and is built again.
MANIFEST = "samestep-stack.json"

#: Any that is installed, or else a download.
_OTHER_PYTHONS = ((f"--python={PYTHONS}", "--no-python-downloads"), (f"--python={OTHER_PYTHON}",))


def ensure_built(recipe: Recipe, description: str, notify: Notify) -> Stack:
    folder = cache_folder("stacks") / recipe.key()
    keep_in_use(folder)
    if not _is_whole(folder):
        lock = filelock.FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0.5)
        except filelock.Timeout:
            notify(Progress("waiting", f"waiting for another process to build {description}"))
            lock.acquire()
        try:
            if not _is_whole(folder):
                _build(recipe, folder, description, notify)
        finally:
            lock.release()
    with contextlib.suppress(OSError):
        os.utime(folder)  # pruning goes by the last use
        for site in folder.glob("lib/*/site-packages"):
            add_startup_files(site)
    notes = json.loads((folder / MANIFEST).read_bytes())["notes"]
    return replace(survey(folder / "bin" / "python", description), notes=tuple(notes))


def with_own_needs(stack: Stack, notify: Notify) -> Stack:
    """Return a user's environment with what samestep's own code imports. The environment itself is not touched."""
    if not (lacking := [name for name in OWN_NEEDS if name not in stack.packages]) or "torch" not in stack.packages:
        return stack
    folder = cache_folder("stacks") / f"{stack.key}-{'-'.join(lacking)}-{stack.packages['python'].replace('.', '')}"
    keep_in_use(folder)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (folder / MANIFEST).is_file():
            description, sources = f"{' and '.join(lacking)} for {stack.description}", pip_sources()
            command = ["pip", "install", f"--python={stack.python}", f"--target={folder}", *sources.uv_arguments()]
            run_uv([*command, *lacking], sources, description, notify)
            (folder / MANIFEST).write_text(json.dumps({"description": description}), encoding="utf-8")
    return replace(stack, additions=(folder,))


def is_built(recipe: Recipe) -> bool:
    return _is_whole(cache_root() / "stacks" / recipe.key())


def _is_whole(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "bin" / "python").exists()


def _build(recipe: Recipe, folder: Path, description: str, notify: Notify) -> None:
    started, sources = time.monotonic(), pip_sources().adding(recipe.sources)
    day = _date(recipe, sources)
    notify(Progress("building", f"building {description}; this happens once"))

    def create(*python: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        run_uv(["venv", "--no-project", *python, str(folder)], sources, description, notify)

    try:
        notes = _on_suitable_python(create, lambda: fitting.install(recipe, day, folder, sources, description, notify))
        for site in folder.glob("lib/*/site-packages") if recipe.import_paths else ():
            (site / "project.pth").write_text("\n".join(recipe.import_paths), encoding="utf-8")
        hide_in_files(folder.glob("lib/*/site-packages/*.dist-info/direct_url.json"))
        share_bytecode(folder)
        manifest = {"schema": 1, "description": description, "packages": recipe.packages, "as_of": day and str(day)}
        (folder / MANIFEST).write_text(json.dumps(manifest | {"notes": notes}), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    notify(Progress("building", f"built {description} in {time.monotonic() - started:.0f} s"))


def _on_suitable_python(create: Callable[..., None], install: Callable[[], list[str]]) -> list[str]:
    """Create an environment and install into it. If samestep's own Python does not suit, uv looks for another."""
    own = platform.python_version()
    suits, failure = SpecifierSet(PYTHONS).contains(".".join(own.split(".")[:2])), None
    for request in () if suits else _OTHER_PYTHONS:
        try:
            create(*request)
        except BuildFailed:
            continue
        try:
            return install()
        except BuildFailed as error:  # a wheel of the user's may be for their own Python alone
            failure = error
            break
    try:
        create(f"--python={sys.executable}")
        return install()
    except BuildFailed as error:
        if suits or failure or "Python" not in str(error):
            raise failure or error from None
        raise NoSuitablePython(
            f"{error}\nsamestep runs on Python {own}, and uv could neither find nor download a Python {PYTHONS}, "
            "which today's libraries need. Put one on PATH, or give an environment with --python"
        ) from None


def _date(recipe: Recipe, sources: Sources) -> datetime.date | None:
    """Return the day to resolve as of, or None if nothing dates the recipe or the index keeps no dates."""
    if sources.no_index:
        return None
    with ThreadPoolExecutor(8) as pool:  # a frozen environment has hundreds of pins
        days = list(pool.map(lambda pin: _day_of(pin, sources), recipe.pins))
    if not recipe.as_of:
        return (
            max(filter(None, [*days, recipe.not_before]), default=None)
            if any(days)
            else _if_dated(recipe.not_before, sources)
        )
    if any(days) or _if_dated(recipe.as_of, sources):
        return recipe.as_of
    if recipe.pins:
        return None
    raise CannotRun("the package index records no upload dates, so a stack cannot be resolved by date; pin versions")


def _if_dated(day: datetime.date | None, sources: Sources) -> datetime.date | None:
    return day if day and any(release.day for release in list_releases("transformers", sources)) else None


def _day_of(pin: Requirement, sources: Sources) -> datetime.date | None:
    try:
        return newest_match(pin, sources).day
    except UsageError:
        if sources.may_hold_undated(pin):
            return None
        raise
