"""Paths as people type them."""

import os.path
from pathlib import Path


def typed_path(text: str) -> Path:
    """Expand `~`. As in a shell, that of an unknown user stays as it is, where pathlib would raise an error."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
