"""Requirements files as parts of a stack. Many were made on a GPU machine, and list what suits only that."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from samestep.errors import UsageError
from samestep.host.paths import typed_path
from samestep.scenario.requirements import local_path
from samestep.stacks.gpu_packages import PARTS_OF_TORCH, needs_gpu
from samestep.stacks.index import Sources
from samestep.stacks.listing import Listing, read_listing
from samestep.stacks.recipe import CORE

_SUFFIXES = (".txt", ".in", ".lock", ".toml")
_ARCHIVES = (".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst")
_BUILD_LABEL = re.compile(r"\+(cu\d+|rocm[\d.]+|cpu|xpu)\b")
_GPU_INDEX = re.compile(r"/whl/(nightly/|test/)?(cu\d+|rocm[\d.]+)/?$")
_PYTHONS = [{"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0"} for minor in range(10, 16)]


@dataclass(frozen=True)
class RequirementsFile:
    """What one file adds to a stack, and what of it is left out."""

    path: Path
    packages: tuple[str, ...]
    #: Limits on packages that the file itself does not ask for.
    constraints: tuple[str, ...]
    sources: Sources
    #: The requirements that only a machine with GPUs gets.
    for_real_gpus: tuple[str, ...]
    #: Each sentence names something that is left out on any machine.
    omissions: tuple[str, ...]

    def notes(self, *, cuda: bool) -> list[str]:
        names = [] if cuda else [Requirement(text).name for text in self.for_real_gpus]
        sentences = [*_naming("left out, because they need real GPUs", names), *self.omissions]
        return [f"{self.path.name}: {sentence}" for sentence in sentences]


def names_a_file(text: str) -> bool:
    """Whether the value of an option such as `--with` is a file of requirements, and not one requirement."""
    if "://" in text or text.lower().endswith(_ARCHIVES):
        return False
    return text.lower().endswith(_SUFFIXES) or ("/" in text and typed_path(text).is_file())


def read_requirements_file(path: Path) -> RequirementsFile:
    return from_listing(path, read_listing(path))


def from_listing(path: Path, listing: Listing) -> RequirementsFile:
    wanted, limits = list(_applicable(listing.requirements)), list(_applicable(listing.constraints))
    named = {*CORE, "torch", *(each.name for each in wanted)}
    wanted = _merged([*wanted, *(each for each in limits if each.name in named)])
    if not wanted:
        raise UsageError(f"{path} lists no package")
    parts = [each for each in wanted if PARTS_OF_TORCH.fullmatch(each.name)]
    gpu_only = [each for each in wanted if needs_gpu(each.name) and each not in parts]
    # conda's packages are frozen with the folder that they were built in.
    gone = [each for each in wanted if (place := local_path(str(each))) and not place.exists()]
    kept = [each for each in wanted if each not in (*parts, *gpu_only, *gone)]
    places = [listing.index or "", *listing.extra_indexes, *listing.find_links]
    builds = [*(str(each) for each in kept if str(each) != _plain(each)), *filter(_GPU_INDEX.search, places)]

    def usable(candidates: Iterable[str | None]) -> tuple[str, ...]:
        return tuple(place for place in candidates if place and place not in builds)

    return RequirementsFile(
        path,
        tuple(map(_plain, kept)),
        tuple(_plain(each) for each in limits if each.name not in named and not PARTS_OF_TORCH.fullmatch(each.name)),
        Sources(next(iter(usable([listing.index])), None), usable(listing.extra_indexes), usable(listing.find_links)),
        tuple(_plain(each) for each in gpu_only if each not in gone),
        (
            *_naming("left out, because torch brings those that its build needs", [each.name for each in parts]),
            *_naming("left out, because their paths are not on this machine", [each.name for each in gone]),
            *_naming("the build is chosen for this machine, and not as in", builds),
        ),
    )


def _naming(what: str, names: list[str]) -> list[str]:
    return [f"{what}: {', '.join(dict.fromkeys(names))}"] if names else []


def _plain(requirement: Requirement) -> str:
    """The requirement without the label of a build, such as +cu121."""
    return str(requirement) if requirement.url else _BUILD_LABEL.sub("", str(requirement))


def _applicable(texts: Iterable[str]) -> Iterator[Requirement]:
    """Those that hold on this machine. A marker stays only if the stack's Python, which is not known yet, decides."""
    for text in texts:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise UsageError(f"{text!r} is not a requirement") from None
        requirement.name, marker = canonicalize_name(requirement.name), requirement.marker
        holds = [not marker or marker.evaluate(python) for python in ([{}] if requirement.url else _PYTHONS)]
        if any(holds):
            requirement.marker = None if all(holds) else marker
            yield requirement


def _merged(requirements: list[Requirement]) -> list[Requirement]:
    """One requirement for each package and marker, which meets all that were given for them."""
    merged: dict[tuple[str, str], Requirement] = {}
    for each in requirements:
        first = merged.setdefault((each.name, str(each.marker)), each)
        first.url, first.extras = first.url or each.url, first.extras | each.extras
        first.specifier = SpecifierSet() if first.url else first.specifier & each.specifier
    return list(merged.values())
