"""Building a recipe with uv, once."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import uv
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from samestep.credentials import hide, hide_in_files, reveal
from samestep.errors import CannotRun, NoSuitablePython, UsageError
from samestep.host.cache import cache_folder, cache_root, keep_in_use
from samestep.host.driver import torch_backend
from samestep.host.process import KeptProcess
from samestep.progress import Activity, Notify, Progress, ignore
from samestep.scenario.requirements import local_path, package_name, url_extras
from samestep.stacks.bytecode import share_bytecode
from samestep.stacks.index import Sources, pip_sources
from samestep.stacks.recipe import DEFAULT_TORCH, Recipe
from samestep.stacks.releases import list_releases, newest_match
from samestep.stacks.stack import LIBRARIES, Stack, add_startup_files, survey

#: The file that a build writes last. A folder without it was left by an interrupted build, and is built again.
MANIFEST = "samestep-stack.json"

#: The Pythons on which the pinned stacks install.
_PYTHONS = ">=3.11,<3.15"
#: Any that is installed, or else a download of one for which old releases have wheels too.
_OTHER_PYTHONS = ((f"--python={_PYTHONS}", "--no-python-downloads"), ("--python=3.12",))
#: A torch that is newer than the stack's date needs newer releases of these.
_TORCH_NEEDS = ("torch", "typing-extensions", "sympy", "setuptools", "triton")
#: The CUDA libraries among the packages that uv would install. They are as new as their torch, and named for its CUDA.
_CUDA_PACKAGE = re.compile(r"^ \+ ((?:nvidia|cuda)-[\w.-]+)==", re.MULTILINE)
_NO_WHEEL = re.compile(r"no wheels with a matching platform tag|wheel for the current platform")
_OLDEST_UNPINNED = datetime.timedelta(days=365)
_PKG_RESOURCES_REMOVED = datetime.date(2026, 2, 8)
#: The first words of the lines with which uv reports its progress.
_UV_ACTIVITIES: dict[str, Activity] = {
    "Resolved": "detail",
    "Downloading": "downloading",
    "Building": "detail",
    "Installed": "detail",
}


class BuildFailed(CannotRun):
    """uv could not resolve or install a recipe."""


class NoBuildHere(BuildFailed):
    """A package of the recipe is published for Linux, but not for this system. Cases that need it are skipped."""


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
    return survey(folder / "bin" / "python", description)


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
        _uv(["venv", "--no-project", *python, str(folder)], sources, description, notify)

    try:
        _on_suitable_python(create, lambda: _install(recipe, day, folder, sources, description, notify))
        hide_in_files(folder.glob("lib/*/site-packages/*.dist-info/direct_url.json"))
        share_bytecode(folder)
        manifest = {"schema": 1, "description": description, "packages": recipe.packages, "as_of": day and str(day)}
        (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    notify(Progress("building", f"built {description} in {time.monotonic() - started:.0f} s"))


def _on_suitable_python(create: Callable[..., None], install: Callable[[], None]) -> None:
    """Create an environment and install into it. If samestep's own Python does not suit, uv looks for another."""
    own = platform.python_version()
    suits, failure = SpecifierSet(_PYTHONS).contains(".".join(own.split(".")[:2])), None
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
        install()
    except BuildFailed as error:
        if suits or failure or "Python" not in str(error):
            raise failure or error from None
        raise NoSuitablePython(
            f"{error}\nsamestep runs on Python {own}, and uv could neither find nor download a Python {_PYTHONS}, "
            "which today's libraries need. Put one on PATH, or give an environment with --python"
        ) from None


def _date(recipe: Recipe, sources: Sources) -> datetime.date | None:
    """Return the day to resolve as of, or None if nothing dates the recipe or the index keeps no dates."""
    if sources.no_index:
        return None
    with ThreadPoolExecutor(8) as pool:  # a frozen environment has hundreds of pins
        days = list(pool.map(lambda pin: _day_of(pin, sources), recipe.pins))
    if not recipe.as_of:
        return max(filter(None, days), default=None)
    if any(days) or any(release.day for release in list_releases("transformers", sources)):
        return recipe.as_of
    if recipe.pins:
        return None
    raise CannotRun("the package index records no upload dates, so a stack cannot be resolved by date; pin versions")


def _day_of(pin: Requirement, sources: Sources) -> datetime.date | None:
    try:
        return newest_match(pin, sources).day
    except UsageError:
        if sources.may_hold_undated(pin):
            return None
        raise


def _install(
    recipe: Recipe, day: datetime.date | None, folder: Path, sources: Sources, description: str, notify: Notify
) -> None:
    install = ["pip", "install", "--python", str(folder), "--link-mode=hardlink", *sources.uv_arguments()]
    arguments = []
    for requirement in recipe.packages:
        checkout = local_path(requirement)
        is_editable = checkout and checkout.is_dir()
        arguments += ["--editable", f"{checkout}{url_extras(requirement)}"] if is_editable else [requirement]
    if recipe.constraints:
        (folder / "constraints.txt").write_text("\n".join(recipe.constraints), encoding="utf-8")
        install.append(f"--constraints={folder.name}/constraints.txt")  # uv would split a path at its spaces
    undated = {*(pin.name for pin in recipe.pins), *map(package_name, recipe.constraints)}
    if "torch" not in recipe.names or "torch" in undated:
        undated.update(_TORCH_NEEDS)
    if day and day < _PKG_RESOURCES_REMOVED and "setuptools" not in recipe.names:
        arguments.append("setuptools<81")  # libraries of that time take its pkg_resources for granted
    if day:
        arguments.append(f"--exclude-newer={day}T23:59:59Z")
        arguments += [f"--exclude-newer-package={name}=false" for name in sorted(undated)]
    bounds = _lower_bounds(recipe, day, sources)

    def with_best_torch(limits: list[str]) -> None:
        *preferred, last = _torch_backends(recipe, sources)
        for backend in preferred:
            try:
                return with_torch_for(backend, limits)
            except BuildFailed:
                notify(Progress("detail", f"no torch was found for the backend {backend}; trying the default build"))
        return with_torch_for(last, limits)

    def with_torch_for(backend: str | None, limits: list[str]) -> None:
        # `===` refuses a local build such as +cpu, which `==` would prefer.
        default = f"torch{'===' if recipe.cuda and not backend else '=='}{DEFAULT_TORCH}"
        torch = next((item for item in recipe.packages if package_name(item) == "torch"), default)
        command = [*install, *([f"--torch-backend={backend}"] if backend else [])]
        if day and "torch" in undated and backend != "cpu":
            needed = _uv([*command, torch, "--dry-run"], sources, description, ignore)
            command += [f"--exclude-newer-package={name}=false" for name in _CUDA_PACKAGE.findall(needed)]
        _uv(
            [*command, *arguments, *limits, *([] if "torch" in recipe.names else [default])],
            sources,
            description,
            notify,
        )

    try:
        with_best_torch(bounds)
    except BuildFailed:
        if not bounds:
            raise
        with_best_torch([])  # a pin may need older ones


def _lower_bounds(recipe: Recipe, day: datetime.date | None, sources: Sources) -> list[str]:
    """Return lower bounds that keep unpinned libraries at most a year old.

    To keep some other package at its newest, the resolver would otherwise take an ancient release that has no bounds.
    """
    bounds = []
    for name in (name for name in recipe.packages if name in LIBRARIES and name != "torch" and not sources.no_index):
        with contextlib.suppress(UsageError):  # it may come from a folder
            limit = (day or datetime.date.today()) - _OLDEST_UNPINNED
            old = [
                r.version
                for r in list_releases(name, sources)
                if r.day and r.day <= limit and not r.version.is_prerelease
            ]
            bounds += [f"{name}>={max(old)}"] if old else []
    return bounds


def _torch_backends(recipe: Recipe, sources: Sources) -> list[str | None]:
    """Return uv's names for the builds of torch to try. None is the build on the package index itself."""
    if recipe.cuda and os.environ.get("UV_TORCH_BACKEND"):
        return [torch_backend()]
    # A backend is served by torch's own index, which a user who has set other sources may not want to be asked.
    if sources != Sources(certificates=sources.certificates) or sys.platform != "linux":
        return [None]
    return [torch_backend() if recipe.cuda else "cpu", None]


def _uv(arguments: list[str], sources: Sources, description: str, notify: Notify) -> str:
    # DeepSpeed would otherwise compile its kernels at installation wherever it finds a compiler setting.
    environment = {**os.environ, **sources.uv_environment(), "DS_BUILD_OPS": "0", "NO_COLOR": "1"}
    output: list[str] = []
    process = KeptProcess(
        [uv.find_uv_bin(), *map(reveal, arguments)],
        environment,
        cwd=cache_folder("stacks"),  # away from the settings of whatever project the user is in
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        for line in (hide(raw.decode(errors="replace")) for raw in process.popen.stdout or ()):
            if activity := _UV_ACTIVITIES.get(line.strip().partition(" ")[0]):
                notify(Progress(activity, f"  {line.strip()}"))
            elif not line.startswith("warning:"):
                output.append(line)
    finally:
        process.stop()
    if process.status():
        is_unavailable = sys.platform != "linux" and _NO_WHEEL.search(" ".join("".join(output).split()))
        failure = NoBuildHere if is_unavailable else BuildFailed
        raise failure(f"cannot build {description}:\n{''.join(output[-25:]).rstrip()}")
    return "".join(output)
