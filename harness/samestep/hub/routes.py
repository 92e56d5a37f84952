"""Which requests are reads. Nothing that this module does not recognise is sent to the Hub."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from samestep.hub.messages import Failure, Request, error

#: The oldest repositories can be named without their owner.
REPO_ID = r"(?P<id>[\w.-]+/[\w.-]+|[\w.-]+)"
KIND = r"(?P<kind>models|datasets|spaces|kernels)"
WHOAMI = "/api/whoami-v2"

_FILE_AT_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)/(?P<name>.+)"
_FILES = (
    re.compile(rf"(?!/api/)(?:/{KIND})?/{REPO_ID}/(?:resolve|raw)/{_FILE_AT_REVISION}"),
    re.compile(rf"/api/resolve-cache/{KIND}/{REPO_ID}/{_FILE_AT_REVISION}"),
    re.compile(rf"/api/(?P<kind>datasets)/{REPO_ID}/parquet/(?P<name>.+\.parquet)"),
)
_TOPICS = (
    "revision|tree|treesize|paths-info|refs|commits|auth-check|discussions|likers|lfs-files|safetensors-metadata"
    "|parquet|croissant|runtime|variables"
)
_ABOUT_REPO = re.compile(rf"/api/{KIND}/{REPO_ID}(?:/(?P<topic>{_TOPICS})(?:/(?P<rest>.+))?)?")
_ABOUT_HUB = re.compile(
    rf"{WHOAMI}|/api/(?:{KIND}(?:-tags-by-type)?|tasks|daily_papers)"
    r"|/api/(?:users|organizations|collections|papers|jobs|scheduled-jobs)(?:/[^/]+){0,2}"
)
#: These hand out tokens. They are named here because, without an owner, one could pass for the name of a repository.
_TOKENS = re.compile(r"/api/.*/(?:xet-\w+-token|jwt)(?:/.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Repo:
    kind: str
    id: str

    @classmethod
    def of(cls, match: re.Match[str]) -> Repo:
        return cls(match["kind"] or "models", match["id"])


@dataclass(frozen=True)
class File:
    """A read of a file of a repository."""

    repo: Repo
    name: str
    #: The parts of its path before and after the revision, if the path has one.
    around_revision: tuple[str, str] | None


@dataclass(frozen=True)
class Question:
    """A read that the Hub answers in JSON."""

    repo: Repo | None = None
    #: The word after the repository's name, such as `tree`. The description of a repository has the topic `revision`.
    topic: str = ""
    rest: str = ""


def plain_path(path: str) -> str:
    """Return `path` in one spelling, so that the Hub cannot take it for something else than the gateway does."""
    if not path.startswith("/") or {".", ".."} & set(re.split(r"[/\\]", unquote(path))):
        raise Failure(error(400, "samestep passes only plain paths to the Hub"))
    return "/" + "/".join(quote(unquote(segment), safe="") for segment in path.split("/") if segment)


def read_of(request: Request) -> File | Question | None:
    """Return what a request with a plain path reads, or None if it is not known to be a read."""
    path, is_get = request.path, request.method in ("GET", "HEAD")
    if is_get and (match := next(filter(None, (pattern.fullmatch(path) for pattern in _FILES)), None)):
        has_revision = "revision" in match.groupdict()
        around = (path[: match.start("revision")], path[match.end("revision") :]) if has_revision else None
        return File(Repo.of(match), unquote(match["name"]), around)
    if _TOKENS.fullmatch(path):
        return None
    if (match := _ABOUT_REPO.fullmatch(path)) and (is_get or _asks_for_paths(request, match)):
        return Question(Repo.of(match), match["topic"] or "revision", match["rest"] or "")
    return Question() if is_get and _ABOUT_HUB.fullmatch(path) else None


def _asks_for_paths(request: Request, match: re.Match[str]) -> bool:
    """Recognise the one POST that reads. Its path alone could be a write to a repository that is named `paths-info`."""
    has_revision_alone = match["rest"] and "/" not in match["rest"]
    return bool(
        request.method == "POST" and match["topic"] == "paths-info" and has_revision_alone and b"paths" in request.body
    )
