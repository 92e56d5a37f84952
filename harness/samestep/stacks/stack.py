"""An environment that is ready to run."""

from __future__ import annotations

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from samestep.errors import CannotRun

LIBRARIES = ("torch", "transformers", "trl", "accelerate", "peft", "datasets", "deepspeed", "bitsandbytes")

#: The old and the new version of each package. None: not installed.
PackageChanges = dict[str, tuple[str | None, str | None]]

# Imports none of the libraries, which would take seconds.
_SURVEY = """
import importlib.metadata, importlib.util, json, sys
sys.path[:] = [entry for entry in sys.path if entry]
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
found = [(dist.metadata["Name"], dist.version) for dist in importlib.metadata.distributions()]
print(json.dumps({
    "python": sys.version_info[:3],
    "packages": {name: version for name, version in reversed(found) if name},
    "folders": {name: list(spec.submodule_search_locations)[0] for name, spec in specs.items() if spec},
}))
"""


@dataclass(frozen=True)
class Stack:
    python: Path
    #: Where it came from, in words.
    description: str
    #: Every installed package by canonical name, and `python`.
    packages: dict[str, str]
    #: Where each of the libraries is installed.
    folders: dict[str, Path]

    @property
    def bin(self) -> Path:
        return self.python.parent

    @property
    def versions(self) -> dict[str, str]:
        return {name: self.packages[name] for name in (*LIBRARIES, "python") if name in self.packages}

    @property
    def has_cuda_torch(self) -> bool:
        return "torch" in self.folders and any(self.folders["torch"].glob("lib/libtorch_cuda.*"))

    def has_trl_trainer(self, name: str) -> bool:
        files = (f"trainer/{name}_trainer.py", f"experimental/{name}/{name}_trainer.py")
        return "trl" in self.folders and any((self.folders["trl"] / file).is_file() for file in files)


def package_changes(old: dict[str, str], new: dict[str, str]) -> PackageChanges:
    """The libraries come first."""
    names = dict.fromkeys([*LIBRARIES, *sorted({*old, *new})])
    return {name: (old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)}


def survey(python: Path, description: str) -> Stack:
    try:
        done = subprocess.run(
            [python, "-c", _SURVEY, *LIBRARIES], capture_output=True, text=True, timeout=120, check=True
        )
        found = json.loads(done.stdout.splitlines()[-1])
    except subprocess.CalledProcessError as error:
        raise CannotRun(f"{python} is not a working Python: {error.stderr.strip()[-500:]}") from None
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        raise CannotRun(f"{python} is not a working Python: {error}") from None
    version = ".".join(map(str, found["python"]))
    if found["python"] < [3, 10]:
        raise CannotRun(f"{python} is Python {version}; stacks need 3.10 or later")
    packages: dict[str, str] = {canonicalize_name(name): release for name, release in found["packages"].items()}
    folders = {name: Path(folder) for name, folder in found["folders"].items()}
    return Stack(python, description, {**packages, "python": version}, folders)
