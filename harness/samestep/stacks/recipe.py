"""What to install in a stack."""

from __future__ import annotations

import datetime
import hashlib
import json
import sys
from dataclasses import dataclass

from packaging.requirements import Requirement

from samestep.errors import CannotRun
from samestep.host.driver import driver_series, torch_backend
from samestep.host.git import remote_object
from samestep.scenario.requirements import (
    BUILD_FILES,
    COMMIT_SHA,
    GIT_URL,
    local_path,
    package_name,
    requirement_url,
)
from samestep.stacks.index import Sources

DEFAULT_TORCH = "2.13.0"
#: The libraries that every stack gets where they fit. Where two exclude each other, the first wins.
CORE = ("transformers", "accelerate", "datasets", "peft", "trl")
#: The other libraries import these whenever they are installed, so a release that cannot be imported breaks them all.
IMPORTED_IF_PRESENT = ("deepspeed", "bitsandbytes")
#: What samestep's own code imports inside a stack, besides torch.
OWN_NEEDS = ("numpy", "safetensors")
#: vLLM would bring these, and trainers that call its stand-in take them for granted.
BROUGHT_BY_VLLM = ("requests",)


@dataclass(frozen=True)
class Recipe:
    """The requirements and the date that a stack is built from."""

    #: A bare name takes the newest release of the stack's date, and that holds for `torch` too.
    packages: tuple[str, ...] = ()
    #: The last day whose releases count. None: the day of the newest release that `packages` pins.
    as_of: datetime.date | None = None
    #: Real GPUs need a CUDA build of torch; virtual ones prefer the much smaller CPU build.
    cuda: bool = False
    #: The limits on other packages, and the further sources, that requirements files give.
    constraints: tuple[str, ...] = ()
    sources: Sources = Sources()  # noqa: RUF009 - frozen
    #: The libraries that nobody asked for, each with its preferred release if it has one. They give way to `packages`.
    wishes: tuple[str, ...] = ()
    #: The bare names among `packages` that come before any wish at their newest release.
    newest: tuple[str, ...] = ()
    #: The pins date the stack no earlier than this.
    not_before: datetime.date | None = None
    #: The folders of a project, which are put on Python's path.
    import_paths: tuple[str, ...] = ()

    @property
    def names(self) -> set[str]:
        return {package_name(requirement) for requirement in self.packages}

    @property
    def pins(self) -> list[Requirement]:
        """The requirements that limit the version. They date the stack, and its date does not bind them."""
        from_index = (Requirement(requirement) for requirement in self.packages if not requirement_url(requirement))
        return [requirement for requirement in from_index if requirement.specifier]

    def describe(self) -> str:
        chosen = [requirement for requirement in self.packages if requirement != package_name(requirement)]
        return " ".join([*chosen, *([f"as of {self.as_of}"] if self.as_of else [])])

    def key(self) -> str:
        """Return the name of the stack's folder, which is equal for recipes that give the same environment."""
        packages = sorted((requirement, _revision(requirement)) for requirement in self.packages)
        # The nodes of a cluster may share a cache, and a driver may be upgraded.
        build = [driver_series(), torch_backend()] if self.cuda else "cpu"
        parts = [packages, str(self.as_of), self.constraints, repr(self.sources), build, DEFAULT_TORCH]
        parts += [
            OWN_NEEDS,
            BROUGHT_BY_VLLM,
            self.wishes,
            self.newest,
            str(self.not_before),
            self.import_paths,
            sys.version,
            sys.base_prefix,
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _pinned(day: str, pins: str) -> Recipe:
    return Recipe(tuple(pins.split()), datetime.date.fromisoformat(day))


DEFAULT = _pinned(
    "2026-12-12",
    "trl==1.20.0 transformers==5.27.1 accelerate==1.16.0 peft==0.22.0 "
    "datasets==5.2.0 deepspeed==0.20.3 bitsandbytes==0.50.2",
)
#: The stack for each trainer that later releases of TRL dropped.
FALLBACKS = {
    "ppo": _pinned(
        "2026-08-27",
        "trl==1.12.0 transformers==5.16.1 accelerate==1.14.0 peft==0.20.0 "
        "datasets==5.0.1 deepspeed==0.19.6 bitsandbytes==0.50.2",
    ),
}


def _revision(requirement: str) -> str:
    """Return the present state of a source that can change, such as a branch.

    A checkout is installed editable, so only its metadata counts.
    """
    if path := local_path(requirement):
        files = [path] if path.is_file() else [path / name for name in BUILD_FILES]
        return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()
    url = requirement_url(requirement) or ""
    parts = GIT_URL.fullmatch(url)
    if not parts or COMMIT_SHA.fullmatch(parts["revision"] or ""):
        return ""
    try:
        return remote_object(parts["address"], parts["revision"] or "HEAD", to_commit=False)
    except CannotRun as error:
        raise CannotRun(f"cannot find {url}: {error}") from None
