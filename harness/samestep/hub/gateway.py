"""The gateway decides, for each request of a command, whether the Hub, the cache or a made-up answer serves it."""

from __future__ import annotations

import dataclasses
import json
import socket

from samestep.hub import listings
from samestep.hub.files import Files
from samestep.hub.messages import NEXT_QUERY, UNREACHABLE, Answer, Failure, Request, error, success
from samestep.hub.routes import WHOAMI, File, Question, plain_path, read_of
from samestep.hub.server import Server
from samestep.hub.store import Answers
from samestep.hub.upstream import Upstream
from samestep.hub.writes import Writes

#: The account of a command that has no token, or whose token the Hub cannot be asked about.
_ANYONE = {
    "type": "user",
    "name": "user",
    "orgs": [],
    "auth": {"accessToken": {"displayName": "user", "role": "write"}},
}


class Gateway:
    """Stands in for the Hub at `endpoint` during one run of a command.

    It serves at once on `listener`, which it closes in the end. Unless it passes weights, its listings lack them, and
    clients keep listings in their caches. So what the command writes there must be thrown away.
    """

    def __init__(self, listener: socket.socket, endpoint: str, *, passes_weights: bool) -> None:
        self._address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._passes_weights = passes_weights
        self._upstream = Upstream(endpoint)
        self._answers = Answers(self._upstream)
        self._files = Files(self._upstream, self._answers, passes_weights=passes_weights)
        self._writes = Writes(self._address, self._user_of)
        #: "owner/repo/file" of each weight file that a client asked for by name and did not get.
        self.withheld: list[str] = self._files.withheld
        #: "POST /api/..." of each write that was answered but not sent.
        self.dropped: list[str] = []
        self._server = Server(listener, self._answer)

    def close(self) -> None:
        """Stop serving, and end all transfers."""
        self._server.close()
        self._files.close()
        self._upstream.close()

    def _answer(self, request: Request) -> Answer:
        try:
            request = dataclasses.replace(request, path=plain_path(request.path))
            if request.method == "GET" and (made := self._writes.read_made(request.path)):
                return made
            if read := read_of(request):
                answer = self._files.answer(request, read) if isinstance(read, File) else self._ask(request, read)
                return answer if answer.status < 400 else self._writes.read_written(read) or answer
        except Failure as failure:
            return failure.answer
        if request.method in ("GET", "HEAD"):
            return error(403, "samestep does not pass this request to the Hub")
        if (write := f"{request.method} {request.path}") not in self.dropped:
            self.dropped.append(write)
        return self._writes.answer(request)

    def _ask(self, request: Request, question: Question) -> Answer:
        if request.method != "POST":
            request = dataclasses.replace(request, method="GET", body=b"")
        is_description = question.topic == "revision"
        if is_description and question.repo and question.repo.kind != "datasets" and not request.query:
            request = dataclasses.replace(request, query="blobs=true")  # sizes tell weights in unknown formats
        is_kept = question.repo or request.path == WHOAMI
        answer = self._answers.get(request, question.repo) if is_kept else self._upstream.ask(request)
        if answer.status == UNREACHABLE and request.path == WHOAMI:
            return success(_ANYONE)
        if answer.status == UNREACHABLE and is_description and not question.rest:
            # Before an upload, libraries ask so whether a repository exists, and go on only after a yes or a no.
            return dataclasses.replace(answer, headers=answer.headers | {"x-error-code": "RepoNotFound"})
        if answer.status != 200:
            return answer
        headers = {name: value for name, value in answer.headers.items() if name != NEXT_QUERY}
        if NEXT_QUERY in answer.headers:
            headers["link"] = f'<{self._address}{request.path}?{answer.headers[NEXT_QUERY]}>; rel="next"'
        listed = None if self._passes_weights else question
        return Answer(200, headers, listings.for_client(answer.body, self._upstream.endpoint, self._address, listed))

    def _user_of(self, request: Request) -> str:
        """Return the account under which the Hub would put a repository whose name has no owner."""
        try:
            return str(json.loads(self._ask(Request("GET", WHOAMI, headers=request.headers), Question()).body)["name"])
        except (ValueError, KeyError):
            return str(_ANYONE["name"])
