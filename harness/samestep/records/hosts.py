"""Hosts as `--allow-host` takes them."""

from __future__ import annotations

import ipaddress
import re
from urllib.parse import urlsplit


def split_port(host: str) -> tuple[str, int | None]:
    """Return the name or address in `HOST`, `HOST:PORT` or a URL, and its port. Raises ValueError for anything else."""
    try:
        return str(ipaddress.ip_address(host)), None
    except ValueError:
        parts = urlsplit(host if "://" in host else f"//{host}")
    if not parts.hostname or not re.fullmatch(r"[\w.:-]+", parts.hostname):
        raise ValueError(f"expected a host such as api.example.org or localhost:5000, not {host!r}")
    return parts.hostname, parts.port
