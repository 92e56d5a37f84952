"""The real Hub. All that the gateway sends out goes through here."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
import requests.adapters

from samestep.hub.messages import NEXT_QUERY, UNREACHABLE, Answer, Chunks, Failure, Request, error

_CONNECT_SECONDS, _READ_SECONDS = 5, 30
_MOST_REDIRECTS = 10
#: A host that took a while to fail is left alone for this long, so that each request does not wait again.
_PAUSE_SECONDS = 60
_SLOW_SECONDS = 2
#: By host, the end of its pause and the reason. The runs of one check share them.
_paused: dict[str, tuple[float, str]] = {}

_SENT_HEADERS = ("authorization", "user-agent", "content-type")
#: Those of Xet are not among them, nor cookies.
_KEPT_HEADERS = re.compile(
    r"content-type|etag|last-modified|retry-after|ratelimit.*|www-authenticate"
    r"|x-(error-.*|linked-.*|repo-commit|request-id|total-count|hf-warning)"
)
#: What the Hub says of a file as it redirects, and the host that has the file does not know.
_REDIRECT_HEADERS = ("x-repo-commit", "x-linked-etag", "x-linked-size")


class Upstream:
    """Sends reads with the client's credentials and no others, and follows redirects."""

    def __init__(self, endpoint: str) -> None:
        parts = urlsplit(endpoint.rstrip("/"))
        self.endpoint = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        # A session would add the cookies of other clients and the passwords of .netrc.
        self._adapter = requests.adapters.HTTPAdapter(pool_maxsize=32)
        chosen = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "")
        self._timeout = (_CONNECT_SECONDS, int(chosen) if chosen.isdecimal() and int(chosen) else _READ_SECONDS)

    def close(self) -> None:
        self._adapter.close()

    def ask(self, request: Request) -> Answer:
        """Return the whole answer. In that to a HEAD, `content-length` is the size of the file, if it is known."""
        try:
            with self._open(
                request, {"accept-encoding": "identity" if request.method == "HEAD" else "gzip"}
            ) as response:
                answer = _answer(response)
        except Failure as failure:
            return failure.answer
        if request.method != "HEAD" or answer.status >= 400:
            return answer
        size = response.headers.get("x-linked-size") or response.headers.get("content-length", "")
        return Answer(200, answer.headers | ({"content-length": size} if size.isdecimal() else {}))

    def download(self, request: Request, part: range | None) -> Chunks:
        """Yield a file, or that part of it."""
        wanted = {"range": f"bytes={part.start}-{part.stop - 1}"} if part else {}
        with self._open(request, {"accept-encoding": "identity", **wanted}) as response:
            if response.status_code >= 400:
                raise Failure(_answer(response))
            # A server may ignore the range, and send everything.
            position = part.start if part and response.status_code == 206 else 0
            for chunk in response.iter_content(2**16):
                yield chunk[max(part.start - position, 0) : max(part.stop - position, 0)] if part else chunk
                position += len(chunk)

    @contextlib.contextmanager
    def _open(self, request: Request, own_headers: dict[str, str]) -> Iterator[requests.Response]:
        url = f"{self.endpoint}{request.path}?{request.query}".removesuffix("?")
        headers = {name: request.headers[name] for name in _SENT_HEADERS if name in request.headers} | own_headers
        said: dict[str, str] = {}
        try:
            for _ in range(_MOST_REDIRECTS):
                with self._send(
                    requests.Request(request.method, url, headers, data=request.body).prepare()
                ) as response:
                    said = {
                        name: response.headers[name] for name in _REDIRECT_HEADERS if name in response.headers
                    } | said
                    if not response.is_redirect or (request.method == "HEAD" and "x-linked-size" in said):
                        response.headers.update(said)
                        yield response
                        return
                    url = urljoin(url, response.headers["location"])
                    _ = response.content  # only a connection that was read to its end is used again
                if urlsplit(url)[:2] != urlsplit(self.endpoint.lower())[:2]:
                    headers.pop("authorization", None)
            raise requests.TooManyRedirects
        except OSError as problem:  # its text may hold a signed URL
            raise _unreachable(url, type(problem).__name__) from None

    def _send(self, request: requests.PreparedRequest) -> requests.Response:
        url, start = str(request.url), time.monotonic()
        host = urlsplit(url).netloc
        until, reason = _paused.get(host, (start, ""))
        if start < until:
            raise _unreachable(url, reason)
        with requests.Session() as session:  # the user's proxies and certificates
            settings: dict[str, Any] = dict(session.merge_environment_settings(url, {}, True, None, None))
        may_retry = True
        while True:
            try:
                return self._adapter.send(request, timeout=self._timeout, **settings)
            except requests.RequestException as problem:
                if is_slow := time.monotonic() - start > _SLOW_SECONDS:
                    _paused[host] = (time.monotonic() + _PAUSE_SECONDS, type(problem).__name__)
                if is_slow or not may_retry:
                    raise
                may_retry = False  # the server may just have closed a connection that was kept open


def _answer(response: requests.Response) -> Answer:
    headers = {name.lower(): value for name, value in response.headers.items() if _KEPT_HEADERS.fullmatch(name.lower())}
    if following := response.links.get("next"):
        headers[NEXT_QUERY] = urlsplit(following["url"]).query
    return Answer(response.status_code, headers, response.content)


def _unreachable(url: str, reason: str) -> Failure:
    return Failure(error(UNREACHABLE, f"samestep cannot reach {urlsplit(url).hostname} ({reason})"))
