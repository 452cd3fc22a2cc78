"""A stand-in for the Hugging Face Hub on loopback, with the routes that `huggingface_hub` calls to push and to pull."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

# Both tokens are USER's, and only the first can write.
TOKEN, READ_TOKEN, USER = "hf_standin", "hf_standin_read", "me"
REPO = r"(?P<kind>datasets/|)(?P<name>[^/]+/[^/]+)"
API = r"/api/(?:models/|(?=datasets/))" + REPO


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=dict)  # the files of each commit
    head: str = ""

    def commit(self, files):
        earlier, self.head = self.files, hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[self.head] = {path: data for path, data in (earlier | files).items() if data is not None}
        return self

    @property
    def files(self):
        return self.commits.get(self.head, {})


class Refusal(Exception):
    """The status, and the Hub's error code."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self):
        url, self.extra = urlsplit(self.path), {}
        self.query, self.body = parse_qs(url.query), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, url.path))
        try:
            for pattern, route in ROUTES.items():
                if match := re.fullmatch(pattern, unquote(url.path)):
                    status, result = route(self, **match.groupdict())
                    break
            else:
                raise Refusal(404, "EntryNotFound")
        except Refusal as refusal:
            status, self.extra["X-Error-Code"] = refusal.args
            result = {"error": refusal.args[1]}
        content = result if isinstance(result, bytes) else json.dumps(result).encode()
        if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            status, content = 206, content[int(span[1]) : int(span[2] or len(content)) + 1]
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **self.extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def authorize(self):
        if self.headers.get("Authorization") not in (f"Bearer {TOKEN}", f"Bearer {READ_TOKEN}"):
            raise Refusal(401, "RepoNotFound")

    def authorize_write(self, name):
        self.authorize()
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or not name.startswith(f"{USER}/"):
            raise Refusal(403, "Forbidden")

    def auth_check(self, kind, name, write):
        self.open(kind, name)
        if write:
            self.authorize_write(name)
        return 200, {}

    def open(self, kind, name, revision="main"):
        repository = self.server.repositories.get(kind + name)
        if repository is None:
            raise Refusal(401, "RepoNotFound")
        if repository.private:
            self.authorize()
        commit = repository.head if revision in ("main", None) else revision
        if commit not in repository.commits:
            raise Refusal(404, "RevisionNotFound")
        self.extra["X-Repo-Commit"] = commit
        return repository, commit, repository.commits[commit]

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        self.authorize_write(name)
        name = "datasets/" * (asked.get("type") == "dataset") + name
        status = 409 if name in self.server.repositories else 200
        private = asked.get("visibility") == "private" or bool(asked.get("private"))
        self.server.repositories.setdefault(name, Repository(private).commit({".gitattributes": b"\n"}))
        return status, {"url": f"{self.server.url}/{name}"}

    def info(self, kind, name, revision):
        repository, commit, files = self.open(kind, name, revision)
        siblings = [{"rfilename": path} for path in files]
        for entry in siblings if self.query.get("blobs") else ():
            if (digest := hashlib.sha256(files[entry["rfilename"]]).hexdigest()) in self.server.blobs:
                entry["lfs"] = {"size": len(files[entry["rfilename"]]), "sha256": digest, "pointerSize": 130}
        return 200, {"id": name, "sha": commit, "private": repository.private, "siblings": siblings}

    def _entries(self, kind, name, revision):
        files = self.open(kind, name, revision)[2]
        folders = {path.rpartition("/")[0] for path in files} - {""}
        listed = [{"type": "directory", "path": path, "oid": "0"} for path in folders]
        return listed + [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    def tree(self, kind, name, revision, folder):
        deep, prefix = self.query.get("recursive", [""])[0].lower() == "true", f"{folder}/" if folder else ""
        below = [entry for entry in self._entries(kind, name, revision) if entry["path"].startswith(prefix)]
        if not below:
            raise Refusal(404, "EntryNotFound")
        return 200, [entry for entry in below if deep or "/" not in entry["path"].removeprefix(prefix)]

    def paths_info(self, kind, name, revision):
        wanted = parse_qs(self.body.decode())["paths"]
        return 200, [entry for entry in self._entries(kind, name, revision) if entry["path"] in wanted]

    def download(self, kind, name, revision, path):
        files = self.open(kind, name, revision)[2]
        if path not in files:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{hashlib.sha1(files[path]).hexdigest()}"'
        return 200, files[path]

    def preupload(self, **_):
        self.authorize()
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".png", ".parquet")) else "regular" for path in paths}
        return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}

    def lfs_batch(self, **_):
        self.authorize()
        objects = json.loads(self.body)["objects"]
        return 200, {
            "objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{o['oid']}"}}} for o in objects]
        }

    def lfs_put(self, oid):
        self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
        return 200, {}

    def commit(self, kind, name):
        self.authorize()
        repository, files = self.open(kind, name)[0], {}
        if json.loads(self.body.splitlines()[0])["value"].get("parentCommit", repository.head) != repository.head:
            raise Refusal(412, "PreconditionFailed")
        for line in map(json.loads, self.body.splitlines()[1:]):
            value = line["value"]
            if line["key"] == "deletedFile":
                files[value["path"]] = None
                continue
            is_large = line["key"] == "lfsFile"
            files[value["path"]] = self.server.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
        if self.query.get("create_pr"):
            self.server.pull_requests.append((name, files))
        else:
            self.authorize_write(name)
            repository.commit(files)
        head = repository.head
        return 200, {"commitUrl": f"{self.server.url}/{kind}{name}/commit/{head}", "commitOid": head} | {
            "pullRequestUrl": f"{self.server.url}/{name}/discussions/1"
        }


ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": lambda handler: (200, {}),
    API + r"(?:/revision/(?P<revision>[^/]+))?": Handler.info,
    API + r"/tree/(?P<revision>[^/]+)/?(?P<folder>.*)": Handler.tree,
    API + r"/paths-info/(?P<revision>[^/]+)": Handler.paths_info,
    API + "/auth-check(?P<write>/write)?": Handler.auth_check,
    API + "/preupload/main": Handler.preupload,
    API + "/commit/main": Handler.commit,
    r"/lfs/(?P<oid>\w+)": Handler.lfs_put,
    "/" + REPO + r"\.git/info/lfs/objects/batch": Handler.lfs_batch,
    "/" + REPO + r"/resolve/(?P<revision>[^/]+)/(?P<path>.+)": Handler.download,
}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repositories, self.blobs, self.requests = f"http://127.0.0.1:{self.server_port}", {}, {}, []
        self.pull_requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def put(self, name, folder):
        """Commit a folder's files as they are."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.repositories.setdefault(name, Repository()).commit(files).head
