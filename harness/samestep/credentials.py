"""Keeping the credentials in URLs out of all that samestep shows or stores.

`hide` puts a mask in their place and remembers them in memory. `reveal` puts them back for a program that needs them.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

#: Holds URLs with their credentials, for a samestep that is given the masked ones, as a Slurm job is.
VARIABLE = "SAMESTEP_CREDENTIALS"

_MASK = re.compile(r"\*\*\*\d*")
#: How JSON writes a letter beyond ASCII. Any other backslash ends a URL.
_ESCAPE = r"\\u[0-9a-f]{4}"
_PATTERNS = (
    re.compile(
        rf"""(?P<before>://)(?P<secret>
            # Only in HTTP is a name alone a secret, unlike ssh://git@.
            (?:(?<=http://)|(?<=https://))(?:[^\s/"<>\\]|{_ESCAPE}){{1,4096}}
            |(?:[^\s/"<>\\:@]|{_ESCAPE}){{0,256}}:(?:[^\s/"<>\\]|{_ESCAPE}){{1,4096}}
            # A password may have a slash, but a port and a path are none.
            |(?:[^\s/"<>\\:@\[]|{_ESCAPE}){{1,256}}:(?!\d*/)(?:[^\s"<>\\@]|{_ESCAPE}){{1,4096}}
            |\*\*\*\d*
        )(?P<after>@[\w.-]*)""",
        re.VERBOSE | re.IGNORECASE,
    ),
    # A URL that was taken for a path has lost a slash.
    re.compile(
        rf"""(?P<before>https?:/)(?P<secret>(?:[^\s/"<>\\]|{_ESCAPE}){{1,4096}})(?P<after>@[\w.-]*)""", re.IGNORECASE
    ),
    re.compile(
        r"(?P<before>[?&][\w-]{0,40}(?:token|signature|sig|password|secret|key|credential)=)"
        rf"""(?P<secret>(?:[^\s&#"'<>\\]|{_ESCAPE})+)(?P<after>)""",
        re.IGNORECASE,
    ),
)
#: The original of each masked part of a URL. The part includes the host, so that no other host is sent the secret.
_originals: dict[str, str] = {}


def hide(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(_masked, text)
    return text


def reveal(text: str) -> str:
    """Undo `hide`. A mask from another process, as in a line that reruns a case, is dropped."""
    for pattern in _PATTERNS:
        text = pattern.sub(_unmasked, text)
    return text


def hide_in_files(files: Iterable[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # the folder is being removed, or the disk is full
            text = file.read_bytes().decode(errors="surrogateescape")
            if (hidden := hide(text)) != text:
                file.unlink()  # it may be a hard link into uv's cache
                file.write_bytes(hidden.encode(errors="surrogateescape"))


def remove_if_secret(files: Iterable[Path]) -> None:
    """For binary files, which a mask would corrupt."""
    for file in files:
        with contextlib.suppress(OSError):
            if hide(text := file.read_bytes().decode(errors="surrogateescape")) != text:
                file.unlink()


def for_children() -> dict[str, str]:
    """The environment in which another samestep can reveal what this one hid."""
    return {VARIABLE: " ".join(_originals.values())} if _originals else {}


def _masked(found: re.Match[str]) -> str:
    if _MASK.fullmatch(found["secret"]):
        return found[0]
    masks = (f"{found['before']}***{number or ''}{found['after']}" for number in itertools.count())
    return next(mask for mask in masks if _originals.setdefault(mask, found[0]) == found[0])


def _unmasked(found: re.Match[str]) -> str:
    if not _MASK.fullmatch(found["secret"]):
        return found[0]
    return _originals.get(found[0], found["before"] + found["after"].removeprefix("@"))


hide(os.environ.get(VARIABLE, ""))
