"""The Hub's JSON as clients get it: without weights, without Xet, and with links that lead to the gateway."""

from __future__ import annotations

import json
from typing import Any

from samestep.hub.routes import Question, Repo
from samestep.hub.weights import are_weights


def for_client(body: bytes, endpoint: str, address: str, listed: Question | None) -> bytes:
    """Return `body` for a client of the gateway at `address`. Weights are left out of the answer to `listed`."""

    def local(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: local(item) for key, item in value.items() if key not in ("xetHash", "xetEnabled")}
        if isinstance(value, list):
            return [local(item) for item in value]
        is_link = isinstance(value, str) and value.startswith(f"{endpoint}/")
        return address + value.removeprefix(endpoint) if is_link else value

    try:
        content = local(json.loads(body))
    except ValueError:
        return body
    if listed and listed.repo:
        if listed.topic == "tree" and isinstance(content, list):
            content = _without_weights(listed.repo, content, "path")
        elif isinstance(content, dict) and content.get("siblings"):
            content["siblings"] = _without_weights(listed.repo, content["siblings"], "rfilename")
    return json.dumps(content).encode()


def _without_weights(repo: Repo, entries: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [
        entry
        for entry in entries
        if entry.get("type") == "directory" or not are_weights(repo, entry[name], entry.get("size"))
    ]
