"""Finding all the modules that a command imports and its stack lacks, by reading its code."""

from __future__ import annotations

import ast
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from samestep.stacks.stack import Stack

#: samestep makes these up where they are not installed.
_STAND_INS = ("flash_attn", "liger_kernel", "triton", "vllm", "samestep")
#: The packages whose names are not those of their modules.
_PROVIDERS = dict(
    pair.split(":")
    for pair in """yaml:pyyaml PIL:pillow cv2:opencv-python-headless sklearn:scikit-learn skimage:scikit-image
    bs4:beautifulsoup4 dotenv:python-dotenv hydra:hydra-core dateutil:python-dateutil attr:attrs git:gitpython
    google:protobuf faiss:faiss-cpu open_clip:open-clip-torch swift:ms-swift pkg_resources:setuptools zmq:pyzmq
    pynvml:nvidia-ml-py whisper:openai-whisper fla:flash-linear-attention megatron:megatron-core jwt:pyjwt
    Levenshtein:levenshtein composer:mosaicml streaming:mosaicml-streaming tensorboardX:tensorboardx
    simple_parsing:simple-parsing absl:absl-py ruamel:ruamel.yaml fitz:pymupdf Bio:biopython""".split()  # noqa: SIM905
)
#: The options after which a launcher's words name a module.
_MODULE_OPTIONS = ("-m", "--module")
_MOST_FILES = 2000
_LOOK_UP = "import importlib.util as u, json, sys; print(json.dumps([n for n in sys.argv[1:] if not u.find_spec(n)]))"


class Imports:
    """The modules that some code is sure to import as it loads, with those of the files that it imports in turn."""

    def __init__(self, roots: Sequence[Path], only: str | None = None) -> None:
        """Imports are followed into the packages below `roots`, or into `only` one of them."""
        self._roots, self._only = list(roots), only
        self._read: set[Path] = set()
        self.outside: dict[str, None] = {}
        #: False once the code has touched `sys.path` or installed something, after which any import may work.
        self.is_certain = True

    def read_file(self, file: Path) -> None:
        if file not in self._read and len(self._read) < _MOST_FILES:
            self._read.add(file)
            self.read_code(file.read_bytes(), file.parent)

    def read_code(self, code: bytes, folder: Path) -> None:
        self.is_certain &= not re.search(
            rb"sys\.(path|modules|meta_path)\b|addsitedir|setup_root|\bpip\b.*install", code
        )
        try:
            body = ast.parse(code).body
        except (SyntaxError, ValueError):  # the stack's Python may be newer than this one
            return
        for node in body:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self.read_module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                roots = [[folder, *folder.parents][min(node.level - 1, len(folder.parents))]] if node.level else None
                for alias in node.names:
                    self.read_module(".".join(filter(None, [node.module, alias.name])), roots)

    def read_module(self, name: str, roots: Sequence[Path] | None = None) -> None:
        parts = name.split(".")
        searched = roots or (self._roots if self._only in (None, parts[0]) else [])
        root = next((each for each in searched if _module_at(each / parts[0])), None)
        if root is None and not roots:
            self.outside[parts[0]] = None
        for length in range(1, len(parts) + 1) if root else ():
            assert root
            if (found := _module_at(root.joinpath(*parts[:length]))) and found.is_file():
                self.read_file(found)

    def missing(self, stack: Stack, environment: dict[str, str]) -> list[str]:
        names = [name for name in self.outside if name not in (*sys.stdlib_module_names, *_STAND_INS)]
        if not names:
            return []
        done = subprocess.run([stack.python, "-c", _LOOK_UP, *names], env=environment, capture_output=True, cwd="/")
        return [] if done.returncode else list(json.loads(done.stdout.splitlines()[-1]))


def of_command(words: Sequence[str], folder: Path, stack: Stack) -> Imports:
    """The imports of the script, the module or the code that a command names first."""
    for option, word in zip(["", *words], words, strict=False):
        script = folder / word
        is_script = word.endswith(".py") and not word.startswith("-") and len(word) < 256 and script.is_file()
        imports = Imports([*([script.resolve().parent] if is_script else []), folder, *stack.import_paths])
        # Only the stack's own launchers are known to leave Python and its path as they are.
        imports.is_certain = "/" not in words[0] and (stack.bin / words[0]).exists()
        if is_script:
            imports.read_file(script)
        elif option == "-c" and words[0].startswith("python"):
            imports.read_code(word.encode(errors="replace"), folder)
        elif option in _MODULE_OPTIONS and re.fullmatch(r"[\w.]+", word):
            if word.startswith(("torch.", "accelerate.", "deepspeed.")):
                continue
            imports.read_module(f"{word}.__main__")
        else:
            continue
        return imports
    return Imports([])


def beside(location: str, stack: Stack) -> Imports:
    """The imports of the installed file at which an import failed, followed through its own package."""
    file = location.rpartition(":")[0]
    for site in (site for site in stack.sites if not Path(file).is_absolute() and (site / file).is_file()):
        imports = Imports([site], Path(file).parts[0])
        imports.read_file(site / file)
        return imports
    return Imports([])


def advice(missing: Sequence[str]) -> str:
    """Say which packages to add. A package's name is a guess from its module's, so nothing is installed by it."""
    options = " ".join(f"--with {_PROVIDERS.get(name, name.replace('_', '-').lower())}" for name in missing)
    return f"add {options}"


def _module_at(path: Path) -> Path | None:
    candidates = (path / "__init__.py", path.with_name(f"{path.name}.py"), path)
    return next((each for each in candidates if (each.is_dir() if each == path else each.is_file())), None)
