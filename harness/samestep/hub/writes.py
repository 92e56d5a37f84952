"""Made-up answers to writes, and to the reads of what those would have made. Nothing here can reach the Hub."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from samestep.hub.messages import Answer, Request, error, success
from samestep.hub.routes import KIND, REPO_ID, File, Question, Repo

_COMMIT = "0" * 40
_ID = "0" * 24
_DATE = "2000-01-01T00:00:00.000Z"
_TO_REPO = re.compile(rf"/api/{KIND}/{REPO_ID}/(?P<action>[^/]+)(?:/(?P<rest>.+))?")
_LFS = re.compile(r"/.+\.git/info/lfs/objects/batch")
_JOB = re.compile(r"/api/(?:scheduled-)?jobs/(?P<owner>[^/]+)")
_COLLECTION = re.compile(r"/api/collections(?:/(?P<slug>[^/]+/[^/]+))?")
_RUNTIME = {"stage": "RUNNING", "hardware": {"current": None, "requested": None}}
#: The kinds of event in a discussion, by the key under which a client looks for the one that it caused.
_EVENTS = {"newMessage": "comment", "newStatus": "status-change", "newTitle": "title-change"}


class Writes:
    """Remembers what one run has written, but not the files."""

    def __init__(self, address: str, user_of: Callable[[Request], str]) -> None:
        self._address, self._user_of = address, user_of
        self._repos: set[Repo] = set()
        #: Discussions, jobs and collections, by the path at which they are read.
        self._made: dict[str, object] = {}
        self._numbers = itertools.count(1_000_001)  # no real discussion has such a number

    def answer(self, request: Request) -> Answer:
        try:
            sent = json.loads(request.body)
        except ValueError:
            sent = None
        try:
            content = self._outcome(request, sent if isinstance(sent, dict) else {})
        except (KeyError, TypeError):
            return error(400, "samestep does not understand this request to the Hub")
        return error(403, "samestep does not pass this request to the Hub") if content is None else success(content)

    def read_made(self, path: str) -> Answer | None:
        """Answer a read of something that exists only here."""
        return success(self._made[path]) if path in self._made else None

    def read_written(self, read: File | Question) -> Answer | None:
        """Answer a read that the Hub could not. What was written to, be it a repository or a branch, is empty."""
        if not read.repo or read.repo not in self._repos:
            return None
        if isinstance(read, File) or (read.topic == "tree" and "/" in read.rest):
            return error(404, "Entry not found; samestep does not keep what the command uploads", "EntryNotFound")
        owner = read.repo.id.partition("/")[0]
        main = {"name": "main", "ref": "refs/heads/main", "targetCommit": _COMMIT}
        contents = {
            "revision": {
                "id": read.repo.id,
                "author": owner,
                "sha": _COMMIT,
                "private": True,
                "tags": [],
                "siblings": [],
            },
            "refs": {"branches": [main], "tags": [], "converts": [], "pullRequests": []},
            "commits": [{"id": _COMMIT, "authors": [], "date": _DATE, "title": "initial commit", "message": ""}],
            "discussions": {"discussions": [], "count": 0, "start": 0},
            "runtime": _RUNTIME,
            "variables": {},
        }
        return success(contents.get(read.topic, []))

    def _outcome(self, request: Request, sent: dict[str, Any]) -> object:
        """Return what the Hub would answer, or None where nothing can stand in for that, as with inference."""
        path = request.path
        if _LFS.fullmatch(path) and sent.get("operation") == "upload":
            return {"objects": sent["objects"]}  # without actions, which says that the Hub has them already
        if not path.startswith("/api/"):
            return None
        if path == "/api/repos/create":
            name = f"{sent.get('organization') or self._user_of(request)}/{sent['name']}"
            return self._create(Repo(f"{sent.get('type') or 'model'}s", name))
        if match := _TO_REPO.fullmatch(path):
            return self._change(Repo.of(match), match["action"], match["rest"], request.query, sent)
        if match := _JOB.match(path):
            owner = {"id": _ID, "name": match["owner"], "type": "user"}
            job = {"id": _ID, "createdAt": _DATE, "owner": owner, "status": {"stage": "COMPLETED"}, "jobSpec": {}}
            return self._made.setdefault(f"{match[0]}/{_ID}", job)
        if match := _COLLECTION.match(path):
            return self._collection(match["slug"] or f"{sent['namespace']}/{_ID}", sent.get("title", ""))
        return {}

    def _create(self, repo: Repo) -> dict[str, str]:
        self._repos.add(repo)
        return {"url": self._url(repo), "name": repo.id, "id": _ID}

    def _change(self, repo: Repo, action: str, rest: str | None, query: str, sent: dict[str, Any]) -> object:
        self._repos.add(repo)
        if action == "preupload":  # as large files, whose content the client then need not send
            return {"files": [{"path": f["path"], "uploadMode": "lfs", "shouldIgnore": False} for f in sent["files"]]}
        if action == "commit":
            number = self._discuss(repo, "", is_pull_request=True) if "create_pr=1" in query else None
            return {
                "commitUrl": f"{self._url(repo)}/commit/{_COMMIT}",
                "commitOid": _COMMIT,
                "pullRequestUrl": number and f"{self._url(repo)}/discussions/{number}",
            }
        if action == "discussions" and not rest:
            return {"num": self._discuss(repo, sent["title"], is_pull_request=bool(sent.get("pullRequest")))}
        if action == "discussions":
            data = {"edited": False, "hidden": False, "latest": {"raw": sent.get("comment", "")}}
            data |= {"status": sent.get("status"), "from": "", "to": sent.get("title")}
            return {key: {"id": _ID, "type": kind, "createdAt": _DATE, "data": data} for key, kind in _EVENTS.items()}
        if action == "duplicate":
            return self._create(Repo(repo.kind, sent["repository"]))
        return _RUNTIME if repo.kind == "spaces" else {}

    def _discuss(self, repo: Repo, title: str, *, is_pull_request: bool) -> int:
        number = next(self._numbers)
        self._made[f"/api/{repo.kind}/{repo.id}/discussions/{number}"] = {
            "num": number,
            "title": title,
            "status": "open",
            "createdAt": _DATE,
            "repo": {"name": repo.id, "type": repo.kind.removesuffix("s")},
            "isPullRequest": is_pull_request,
            "changes": {"base": "refs/heads/main"},
            "filesWithConflicts": [],
            "events": [],
        }
        return number

    def _collection(self, slug: str, title: str) -> object:
        collection = {"slug": slug, "title": title, "owner": {"name": slug.partition("/")[0]}, "items": []}
        details = {"lastUpdated": _DATE, "position": 0, "private": True, "theme": "blue", "upvotes": 0}
        return self._made.setdefault(f"/api/collections/{slug}", collection | details)

    def _url(self, repo: Repo) -> str:
        return f"{self._address}/{repo.id}" if repo.kind == "models" else f"{self._address}/{repo.kind}/{repo.id}"
