"""Installing a recipe: all that it requires, and each of its wishes in the best form that fits.

A wish never blocks a stack, and never makes a required package older.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

import samestep
from samestep.errors import UsageError
from samestep.host.driver import torch_backend
from samestep.progress import Notify, Progress, ignore
from samestep.scenario.requirements import local_path, package_name, url_extras
from samestep.stacks.gpu_packages import BUILT_AGAINST_TORCH, GPU_DEPENDENCIES
from samestep.stacks.index import Sources
from samestep.stacks.installer import BuildFailed, NoBuildHere, Unfit, run_uv
from samestep.stacks.recipe import BROUGHT_BY_VLLM, DEFAULT_TORCH, IMPORTED_IF_PRESENT, OWN_NEEDS, Recipe
from samestep.stacks.releases import newest_release

#: A torch that is newer than the stack's date needs newer releases of these.
_TORCH_NEEDS = ("torch", "typing-extensions", "sympy", "setuptools", "triton", *BUILT_AGAINST_TORCH)
#: The CUDA libraries among the packages that uv would install. They are as new as their torch, and named for its CUDA.
_CUDA_PACKAGE = re.compile(r"^ \+ ((?:nvidia|cuda)-[\w.-]+)==", re.MULTILINE)
_OLDEST_UNPINNED = datetime.timedelta(days=365)
_PKG_RESOURCES_REMOVED = datetime.date(2026, 2, 8)
_IMPORT_TRIAL = """
import sys
sys.path.append(sys.argv[1])
from samestep import virtual
virtual.install(1)
for name in sys.argv[2:]:
    try:
        __import__(name)
    except Exception as error:
        print("cannot import", name, type(error).__name__)
"""
_TRIAL_SECONDS = 600


def install(
    recipe: Recipe, day: datetime.date | None, folder: Path, sources: Sources, description: str, notify: Notify
) -> list[str]:
    """Fill the environment in `folder`. Returns a sentence for each thing that was left out."""
    *preferred, last = _torch_backends(recipe, sources)
    for backend in preferred:
        try:
            return _Fitting(recipe, day, folder, sources, backend, description).install(notify)
        except BuildFailed:
            notify(Progress("detail", f"no torch was found for the backend {backend}; trying the default build"))
    return _Fitting(recipe, day, folder, sources, last, description).install(notify)


class _Fitting:
    def __init__(
        self,
        recipe: Recipe,
        day: datetime.date | None,
        folder: Path,
        sources: Sources,
        backend: str | None,
        description: str,
    ) -> None:
        self._recipe, self._day, self._folder, self._sources = recipe, day, folder, sources
        self._backend, self._description = backend, description
        # `===` refuses a local build such as +cpu, which `==` would prefer.
        self._default_torch = f"torch{'===' if recipe.cuda and not backend else '=='}{DEFAULT_TORCH}"
        self._required = [*recipe.packages, *(name for name in OWN_NEEDS if name not in recipe.names)]
        #: By package, the requirements that would grant a wish, best first. With none of them, it is not granted.
        self._wishes = {name: [bound] for name in recipe.newest if (bound := self._at_least(name, day))}
        self._wishes |= {} if "torch" in recipe.names else {"torch": [self._default_torch, "torch"]}
        self._wishes |= {package_name(wish): self._forms(wish) for wish in recipe.wishes}
        self._wishes |= {name: [name] for name in BROUGHT_BY_VLLM if name not in recipe.names}
        self._reasons: dict[str, str] = {}
        self._tried: set[str] = set()
        self._cuda_packages: dict[str, list[str]] = {}

    def install(self, notify: Notify) -> list[str]:
        """Some things show only once a package is installed, and then the wishes are fitted again."""
        while True:
            try:
                self._install_best(notify)
            except Unfit as error:
                built = re.match(r"Failed to build `([\w.-]+)", error.explanation)
                if not built or not self._wishes.get(built[1]) or built[1] in self._recipe.names:
                    raise self._worded(error) from None
                self._give_up(built[1], "it cannot be compiled here")
                continue
            installed: dict[str, importlib.metadata.Distribution] = {
                canonicalize_name(each.name): each for each in self._distributions()
            }
            if not (self._match_builds(installed) or self._heed_extras(installed) or self._try_imports(installed)):
                return list(self._omissions(installed))

    def _install_best(self, notify: Notify) -> None:
        try:
            self._uv([forms[0] for forms in self._wishes.values() if forms], ["--exact"], notify)
        except Unfit:
            self._uv([], ["--dry-run"], ignore)  # what is required may not fit even alone
            granted: list[str] = []
            for name, forms in self._wishes.items():
                notify(Progress("detail", f"  looking for a release of {name} that fits"))
                granted += next(([form] for form in forms if self._fits([*granted, form])), [])
                if name == "torch" and not {*forms} & {*granted}:
                    self._uv([*granted, "torch"], ["--dry-run"], ignore)  # it says why
            self._uv(granted, ["--exact"], notify)

    def _fits(self, wished: list[str]) -> bool:
        try:
            self._uv(wished, ["--dry-run"], ignore)
        except Unfit:
            return False
        return True

    def _forms(self, wish: str) -> list[str]:
        """To keep another package at its newest, uv would take an ancient release that has no bounds."""
        name = package_name(wish)
        recent = self._at_least(name, (self._day or datetime.date.today()) - _OLDEST_UNPINNED)
        return list(dict.fromkeys([*([wish] if wish != name else []), recent or name, name]))

    def _at_least(self, name: str, day: datetime.date | None) -> str | None:
        with contextlib.suppress(UsageError):  # it may come from a folder
            if not self._sources.no_index and (release := newest_release(name, self._sources, day)):
                return f"{name}>={release.version}"
        return None

    def _uv(self, wished: list[str], options: list[str], notify: Notify) -> None:
        recipe, day, requirements = self._recipe, self._day, [*self._required, *wished]
        arguments = [*self._command(), *options]
        for requirement in requirements:
            checkout = local_path(requirement)
            is_editable = checkout and checkout.is_dir()
            arguments += ["--editable", f"{checkout}{url_extras(requirement)}"] if is_editable else [requirement]
        if day and day < _PKG_RESOURCES_REMOVED and "setuptools" not in recipe.names:
            arguments.append("setuptools<81")  # libraries of that time take its pkg_resources for granted
        if day:
            undated = {*(pin.name for pin in recipe.pins), *map(package_name, recipe.constraints)}
            torch = [item for item in requirements if package_name(item) == "torch"]
            if "torch" in undated or any(item != "torch" for item in torch):
                undated.update(_TORCH_NEEDS, self._brought_by(torch or ["torch"]))
            arguments.append(f"--exclude-newer={day}T23:59:59Z")
            arguments += [f"--exclude-newer-package={name}=false" for name in sorted(undated)]
        run_uv(arguments, self._sources, self._description, notify)

    def _command(self) -> list[str]:
        command = ["pip", "install", "--python", str(self._folder), "--link-mode=hardlink"]
        lists = {"constraints": self._recipe.constraints, "excludes": () if self._recipe.cuda else GPU_DEPENDENCIES}
        for name, lines in lists.items():
            if lines:
                (self._folder / f"{name}.txt").write_text("\n".join(lines), encoding="utf-8")
                command.append(f"--{name}={self._folder.name}/{name}.txt")  # uv would split a path at its spaces
        return [
            *command,
            *self._sources.uv_arguments(),
            *([f"--torch-backend={self._backend}"] if self._backend else []),
        ]

    def _brought_by(self, torch: list[str]) -> list[str]:
        if self._backend != "cpu" and repr(torch) not in self._cuda_packages:
            listed = run_uv(
                [*self._command(), *torch, "--dry-run", "--reinstall"], self._sources, self._description, ignore
            )
            self._cuda_packages[repr(torch)] = _CUDA_PACKAGE.findall(listed)
        return self._cuda_packages.get(repr(torch), [])

    def _distributions(self) -> Iterable[importlib.metadata.Distribution]:
        return importlib.metadata.distributions(path=list(map(str, self._folder.glob("lib/*/site-packages"))))

    def _match_builds(self, installed: dict[str, importlib.metadata.Distribution]) -> bool:
        """A folder of wheels may offer a build of torch, such as +cpu, without the same build of torchvision."""
        release, _, build = installed["torch"].version.partition("+")
        others = (installed[name].version for name in BUILT_AGAINST_TORCH if name in installed)
        if not build or all("+" in version for version in others) or f"torch==={release}" in self._required:
            return False
        self._required.append(f"torch==={release}")
        return True

    def _heed_extras(self, installed: dict[str, importlib.metadata.Distribution]) -> bool:
        """A package that uses a library only if it is there says in an extra which releases it can use."""
        optional = [each for name in self._recipe.names & installed.keys() for each in _requires(installed[name])]
        needed = {each.name for dist in installed.values() for each in _requires(dist) if _is_unconditional(each)}
        for name in sorted((self._wishes.keys() & installed.keys()) - needed - self._tried - {"torch"}):
            bounds = [each.specifier for each in optional if each.name == name and each.specifier]
            if bounds and not any(bound.contains(installed[name].version, prereleases=True) for bound in bounds):
                self._tried.add(name)
                self._wishes[name] = [f"{self._forms(name)[0]}{',' if '>' in self._forms(name)[0] else ''}{bounds[0]}"]
                return True
        return False

    def _try_imports(self, installed: dict[str, importlib.metadata.Distribution]) -> bool:
        """The pinned releases are known to load, and a package that was asked for stays whatever it does."""
        wished = (name for name in IMPORTED_IF_PRESENT if self._wishes.get(name) and name in installed)
        names = [name for name in wished if f"{name}=={installed[name].version}" not in self._recipe.wishes]
        if not names or f"imports of {names}" in self._tried:
            return False
        self._tried.add(f"imports of {names}")
        trial = [str(self._folder / "bin/python"), "-I", "-c", _IMPORT_TRIAL, str(Path(samestep.__file__).parents[1])]
        said = subprocess.run([*trial, *names], capture_output=True, errors="replace", timeout=_TRIAL_SECONDS).stdout
        broken = re.findall(r"^cannot import (\S+) (\w+)$", said, re.MULTILINE)
        for name, error in broken:
            self._give_up(name, f"importing its release {installed[name].version} ends in {error}")
        return bool(broken)

    def _give_up(self, name: str, reason: str) -> None:
        self._wishes[name], self._reasons[name] = [], reason

    def _omissions(self, installed: dict[str, importlib.metadata.Distribution]) -> Iterator[str]:
        for name in (name for name in self._wishes if name not in installed):
            yield f"{name} was left out, because {self._reasons.get(name, 'no release of it fits the other packages')}"
        for name in (name for name in self._recipe.newest if self._wishes.get(name) and name in installed):
            if not Requirement(self._wishes[name][0]).specifier.contains(installed[name].version, prereleases=True):
                yield f"{name} {installed[name].version} is the newest release that fits the other packages"
        needed = {each.name for dist in installed.values() for each in _requires(dist) if _is_unconditional(each)}
        if absent := sorted(needed & {*GPU_DEPENDENCIES} - installed.keys()):
            yield f"left out, because they need real GPUs: {', '.join(absent)}"

    def _worded(self, error: Unfit) -> Unfit:
        """Say in one sentence what conflicts, and what to pin. uv opens its proof with the first cause."""
        said = error.explanation
        if isinstance(error, NoBuildHere) or not said.startswith("Because"):
            return error
        cause = re.split(r", we can conclude|\. ", said.removeprefix("Because "))[0]
        named = [
            name for name in sorted(self._recipe.names) if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", said)
        ]
        too_new = re.findall(r"hint: `([\w.-]+)` was filtered by `exclude-newer", said)
        advice = f"pin another release of {' or '.join(named[:4]) or 'that package'}"
        advice = f"pin {too_new[0]}, since a pin may be newer than the stack's date," if too_new else advice
        return Unfit(f"cannot build {self._description}, because {cause}; {advice} with --with NAME==VERSION", said)


def _requires(distribution: importlib.metadata.Distribution) -> Iterator[Requirement]:
    for text in distribution.requires or ():
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(text)
            requirement.name = canonicalize_name(requirement.name)
            yield requirement


def _is_unconditional(requirement: Requirement) -> bool:
    return not requirement.marker or requirement.marker.evaluate({"extra": ""})


def _torch_backends(recipe: Recipe, sources: Sources) -> list[str | None]:
    """Return uv's names for the builds of torch to try. None is the build on the package index itself."""
    if recipe.cuda and os.environ.get("UV_TORCH_BACKEND"):
        return [torch_backend()]
    # A backend is served by torch's own index, which a user who has set other sources may not want to be asked.
    if sources != Sources(certificates=sources.certificates) or sys.platform != "linux":
        return [None]
    return [torch_backend() if recipe.cuda else "cpu", None]
