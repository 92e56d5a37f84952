"""Requests and answers, as the parts of the gateway hand them to each other. Names of headers are in lower case."""

from __future__ import annotations

import json
from collections.abc import Generator
from dataclasses import dataclass, field
from urllib.parse import quote

#: The status for a Hub that cannot be reached. As with any 5xx, clients turn to their own caches, but unlike 500 and
#: 502 to 504 it is not retried.
UNREACHABLE = 523
#: The header that holds the query of the next page, until the gateway makes it a link to its own address.
NEXT_QUERY = "x-next-query"

Chunks = Generator[bytes, None, None]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: str = ""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    body: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Answer:
    status: int
    headers: dict[str, str]
    body: bytes = b""
    #: A file's content, in place of `body`.
    chunks: Chunks | None = None


class Failure(Exception):
    """Ends the work on a request with an error for the client."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer.status)
        self.answer = answer


def success(content: object) -> Answer:
    return Answer(200, {"content-type": "application/json"}, json.dumps(content).encode())


def error(status: int, message: str, code: str | None = None) -> Answer:
    """Return an error in the Hub's form. Clients choose their exception by `code`, and show `message`."""
    headers = {"content-type": "application/json", "x-error-message": quote(message, safe=" /:;,'()[]")}
    return Answer(status, headers | ({"x-error-code": code} if code else {}), json.dumps({"error": message}).encode())
