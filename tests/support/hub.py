"""A Hugging Face Hub on loopback. It redirects, pages and refuses as the real one does, and lists what it is sent."""

import dataclasses
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import parse_qs, quote, unquote, urlsplit

#: Files of these types are kept on a second host, and described with the headers of Xet.
LARGE_TYPES = (".safetensors", ".bin", ".parquet", ".jsonl", ".model", ".unknown")
PAGE = 3
_REPO = r"(?P<id>[^/]+/[^/]+|[^/]+)"
_FILE = r"(?P<revision>[^/]+)/(?P<name>.+)"


@dataclasses.dataclass
class Repo:
    #: By name, a file's content, or its size if it is only to be described.
    files: dict[str, bytes | int]
    #: "gated" or "private" for one that needs `Hub.token`.
    access: str = "public"

    @property
    def commit(self):
        return hashlib.sha1(repr({name: self.digest(name) for name in self.files}).encode()).hexdigest()

    def size(self, name):
        return self.files[name] if isinstance(self.files[name], int) else len(self.files[name])

    def digest(self, name):
        content = self.files[name]
        return hashlib.sha256(b"%d" % content if isinstance(content, int) else content).hexdigest()

    def entry(self, name):
        if name not in self.files:
            return {"type": "directory", "path": name, "oid": "1" * 40, "size": 0}
        entry = {"type": "file", "path": name, "oid": self.digest(name)[:40], "size": self.size(name)}
        large = {"lfs": {"oid": self.digest(name), "size": self.size(name), "pointerSize": 130}, "xetHash": "2" * 64}
        return entry | large if name.endswith(LARGE_TYPES) else entry

    def names(self):
        """Return the names of its files and folders."""
        folders = {name[: slash.start()] for name in self.files for slash in re.finditer("/", name)}
        return sorted({*self.files, *folders})


@dataclasses.dataclass(frozen=True)
class Seen:
    host: str
    method: str
    path: str
    headers: dict[str, str]


class Hub:
    """Use it in a `with` block, and give `endpoint` to clients. Its path has a prefix, as that of a mirror may."""

    token = "hf_secret_of_the_tests"
    user = "ada"

    def __init__(self):
        self.repos: dict[tuple[str, str], Repo] = {}
        #: The present names of repositories by their former ones.
        self.renamed: dict[str, str] = {}
        #: Every request, to the host "hub" or to the host "cdn".
        self.requests: list[Seen] = []
        #: The names of the files whose content was sent, once for each time.
        self.downloads: list[str] = []
        #: While it is clear, each download stops halfway.
        self.serving = threading.Event()
        self.serving.set()
        #: While it is true, each request is hung up on.
        self.is_down = False
        #: A plain mirror announces no sizes and ignores ranges.
        self.is_plain = False
        self._servers = [_Server(self, host) for host in ("hub", "cdn")]
        self.endpoint = f"http://127.0.0.1:{self._servers[0].server_port}/mirror"
        self.cdn = f"http://127.0.0.1:{self._servers[1].server_port}"

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.serving.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, repo_id, files, kind="models", access="public"):
        self.repos[kind, repo_id] = Repo(files, access)

    @property
    def writes(self):
        """The requests that could have changed something, or got the means to."""
        reads = re.compile(r"(GET|HEAD) (?!.*(-token/|/jwt|/telemetry/)).*|POST .*/paths-info/.*")
        return [line for seen in self.requests if not reads.fullmatch(line := f"{seen.method} {seen.path}")]


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, host):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.host = hub, host

    def handle_error(self, request, client_address):
        """Tests cut connections on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def route(self):
        self.hub = hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(Seen(self.server.host, self.command, self.path, dict(self.headers)))
        if hub.is_down:
            self.close_connection = True
            return None
        path, self.query = urlsplit(self.path).path.removeprefix("/mirror"), parse_qs(urlsplit(self.path).query)
        has_token = self.headers.get("Authorization") == f"Bearer {hub.token}"
        if self.server.host == "cdn":
            kind, repo_id, name = map(unquote, path[1:].split("/"))
            return self.content(hub.repos[kind, repo_id], name, {"ETag": '"of-the-cdn"'})
        if path == "/api/whoami-v2":
            return self.json({"name": hub.user, "type": "user"}) if has_token else self.send(401)
        routes = {
            rf"/api/resolve-cache/(?P<kind>\w+)/{_REPO}/{_FILE}": self.small_file,
            rf"/api/(?P<kind>\w+)/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<name>.*)": self.tree,
            rf"/api/(?P<kind>\w+)/{_REPO}/paths-info/(?P<revision>[^/]+)": self.paths,
            rf"/api/(?P<kind>\w+)/{_REPO}(/revision/(?P<revision>[^/]+))?": self.description,
            rf"(/(?P<kind>datasets|spaces))?/{_REPO}/(resolve|raw)/{_FILE}": self.file,
        }
        match = next(filter(None, (re.fullmatch(pattern, path) for pattern in routes)), None)
        if not match:
            return self.send(404)
        if renamed := hub.renamed.get(match["id"]):
            return self.send(307, {"Location": re.sub(rf"/{match['id']}\b", f"/{renamed}", self.path, count=1)})
        self.kind, self.id, action = match["kind"] or "models", match["id"], routes[match.re.pattern]
        repo = hub.repos.get((self.kind, self.id))
        if not repo or (repo.access == "private" and not has_token):
            return self.send(404 if has_token else 401, {"X-Error-Code": "RepoNotFound"})
        if repo.access == "gated" and not has_token and action in (self.file, self.small_file):
            return self.send(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted."})
        if match["revision"] not in (None, "main", repo.commit):
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        name = unquote(match.groupdict().get("name", ""))
        if name and name not in repo.names():
            return self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.commit})
        return action(repo, name)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = route

    def description(self, repo, _):
        sizes = {name: {"size": repo.size(name)} if "blobs" in self.query else {} for name in repo.files}
        siblings = [{"rfilename": name, **size} for name, size in sizes.items()]
        self.json({"id": self.id, "sha": repo.commit, "private": False, "tags": [], "siblings": siblings})

    def tree(self, repo, folder):
        is_deep = self.query.get("recursive", [""])[0].lower() == "true"
        inside = re.compile(re.escape(f"{folder}/" if folder else "") + (".+" if is_deep else "[^/]+"))
        entries = [repo.entry(name) for name in repo.names() if inside.fullmatch(name)]
        end = int(self.query.get("cursor", [0])[0]) + PAGE
        following = f"{self.hub.endpoint.removesuffix('/mirror')}{urlsplit(self.path).path}"
        link = {"Link": f'<{following}?recursive={is_deep}&cursor={end}>; rel="next"'}
        self.json(entries[end - PAGE : end], link if end < len(entries) else {})

    def paths(self, repo, _):
        self.json([repo.entry(name) for name in parse_qs(self.body.decode())["paths"] if name in repo.names()])

    def file(self, repo, name):
        headers = {"X-Repo-Commit": repo.commit, "X-Linked-Etag": f'"{repo.digest(name)}"'}
        if self.hub.is_plain:
            return self.small_file(repo, name)
        if not name.endswith(LARGE_TYPES):
            target = f"/mirror/api/resolve-cache/{self.kind}/{self.id}/{repo.commit}/{quote(name, safe='')}"
            return self.send(307, headers | {"Location": target}, b"Temporary Redirect")
        token = f"{self.hub.endpoint}/api/{self.kind}/{self.id}/xet-read-token/{repo.commit}"
        headers |= {"X-Linked-Size": repo.size(name), "X-Xet-Hash": "2" * 64, "Link": f'<{token}>; rel="xet-auth"'}
        target = "/".join([self.hub.cdn, *(quote(part, safe="") for part in (self.kind, self.id, name))])
        return self.send(302, headers | {"Location": f"{target}?signature=1", "Set-Cookie": "session=1"}, b"Found")

    def small_file(self, repo, name):
        self.content(repo, name, {"X-Repo-Commit": repo.commit, "ETag": f'"{repo.digest(name)}"'})

    def content(self, repo, name, headers):
        size = repo.size(name)
        asked = not self.hub.is_plain and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        part = range(size)[int(asked[1]) : int(asked[2] or size) + 1] if asked else range(size)
        headers |= {"Connection": "close"} if self.hub.is_plain else {"Content-Length": len(part)}
        headers |= {"Content-Range": f"bytes {part.start}-{part.stop - 1}/{size}"} if asked else {}
        self.start(206 if asked else 200, headers)
        if self.command == "GET":
            self.hub.downloads.append(name)
            self.write_part(repo.files[name], part[: len(part) // 2])
            self.hub.serving.wait(60)
            self.write_part(repo.files[name], part[len(part) // 2 :])

    def write_part(self, content, part):
        for start in part[:: 2**20]:
            stop = min(start + 2**20, part.stop)
            self.wfile.write(bytes(stop - start) if isinstance(content, int) else content[start:stop])

    def json(self, content, headers=None):
        self.send(200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(content).encode())

    def send(self, status, headers=None, body=b""):
        self.start(status, {"Content-Length": len(body), **(headers or {})})
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
