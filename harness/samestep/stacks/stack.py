"""An environment that is ready to run."""

from __future__ import annotations

import json
import os
import subprocess
import zlib
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

import samestep
from samestep.errors import CannotRun

LIBRARIES = ("torch", "transformers", "trl", "accelerate", "peft", "datasets", "deepspeed", "bitsandbytes")

#: The files with which Python attaches samestep to the processes of a command as they start.
STARTUP = Path(samestep.__file__).parent / "worker/startup"

#: The old and the new version of each package, with None for one that is not installed.
PackageChanges = dict[str, tuple[str | None, str | None]]

# Imports none of the libraries, which would take seconds.
_SURVEY = """
import importlib.metadata, importlib.util, json, os, site, sys, sysconfig
sys.path[:] = [entry for entry in sys.path if entry]
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
installed = [(dist.metadata["Name"], dist) for dist in importlib.metadata.distributions()]
found = [(name, dist.version) for name, dist in installed]
origins = [(name, json.loads(dist.read_text("direct_url.json") or "{}")) for name, dist in installed]
sites = [entry for entry in sys.path if entry in (*site.getsitepackages(), site.getusersitepackages())]
standard = (sysconfig.get_path("stdlib"), *sites)
print(json.dumps({
    "python": sys.version_info[:3],
    "packages": {name: version for name, version in reversed(found) if name},
    "sites": sites,
    "elsewhere": [entry for entry in sys.path if os.path.exists(entry) and not entry.startswith(standard)],
    "editable": [name for name, origin in origins if origin.get("dir_info", {}).get("editable")],
    "folders": {name: list(spec.submodule_search_locations)[0] for name, spec in specs.items() if spec},
}))
"""


@dataclass(frozen=True)
class Stack:
    """A Python environment under test, and what is installed in it."""

    python: Path
    #: Where the stack came from, in words.
    description: str
    #: Every installed package by canonical name, and `python`.
    packages: dict[str, str]
    #: Where each of the libraries is installed.
    folders: dict[str, Path]
    #: The `site-packages` folders.
    sites: tuple[Path, ...] = ()
    #: Whether code can be imported from elsewhere too, as from a checkout or through PYTHONPATH.
    has_own_code: bool = False
    #: The packages that the user named, besides the libraries.
    named: tuple[str, ...] = ()
    #: Each sentence names something that was left out.
    notes: tuple[str, ...] = ()
    #: The folders of the project whose requirements it has, and those with packages that samestep has brought.
    import_paths: tuple[Path, ...] = ()
    additions: tuple[Path, ...] = ()

    @property
    def bin(self) -> Path:
        return self.python.parent

    @property
    def key(self) -> str:
        """Tells this stack from others in the name of a file."""
        return f"{zlib.crc32(bytes(self.python)):08x}"

    @property
    def versions(self) -> dict[str, str]:
        return {name: self.packages[name] for name in (*LIBRARIES, *self.named, "python") if name in self.packages}

    @property
    def has_cuda_torch(self) -> bool:
        return "torch" in self.folders and any(self.folders["torch"].glob("lib/libtorch_cuda.*"))

    def has_trl_trainer(self, name: str) -> bool:
        files = (f"trainer/{name}_trainer.py", f"experimental/{name}/{name}_trainer.py")
        return "trl" in self.folders and any((self.folders["trl"] / file).is_file() for file in files)


def add_startup_files(site: Path) -> None:
    """Have every Python process that uses this `site-packages` folder look whether it belongs to a command."""
    for name in ("_samestep_startup.py", "samestep.pth"):
        text = (STARTUP / name).read_bytes()
        if not (site / name).is_file() or (site / name).read_bytes() != text:
            (draft := site / f"{name}.{os.getpid()}").write_bytes(text)
            draft.replace(site / name)


def package_changes(old: dict[str, str], new: dict[str, str]) -> PackageChanges:
    """Return the packages whose versions differ, the main libraries first."""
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
    own_paths = {Path(entry).resolve() for entry in found["elsewhere"]} - {Path(samestep.__file__).resolve().parents[1]}
    has_own_code = bool(own_paths or set(found["editable"]) - {"samestep"})
    sites = tuple(map(Path, found["sites"]))
    return Stack(python, description, {**packages, "python": version}, folders, sites, has_own_code)
