"""A loopback server that answers the Hub client's requests to create, upload to and download repositories."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_writer"
LIMITED_TOKEN = "hf_limited"  # May write to existing repositories, but not create any.


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def send_reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def create_repository(self, request):
        hub = self.server
        repo_id = f"{request['organization']}/{request['name']}"
        prefix = "spaces/" if request.get("type") == "space" else ""
        if self.token != TOKEN:
            return self.send_reply(403, {"error": "This token may not create repositories"})
        if prefix and not hub.has_paid_plan:
            return self.send_reply(402, {"error": "Payment required"})
        status = 409 if repo_id in hub.files else 200
        hub.files.setdefault(repo_id, {})
        hub.private.setdefault(repo_id, request.get("visibility") == "private" or bool(request.get("private")))
        self.send_reply(status, {"url": f"{hub.address}/{prefix}{repo_id}"})

    def create_commit(self, repo_id, body):
        hub = self.server
        if hub.pending_failure_count:
            hub.pending_failure_count -= 1
            return self.send_reply(400, {"error": "The upload failed"})
        for operation in map(json.loads, body.splitlines()):
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del hub.files[repo_id][value["path"]]
            elif operation["key"] == "file":
                hub.files[repo_id][value["path"]] = base64.b64decode(value["content"])
        hub.commits.append(repo_id)
        url = f"{hub.address}/{repo_id}/commit/{hub.revision}"
        self.send_reply(200, {"commitUrl": url, "commitOid": hub.revision})

    def do_POST(self):
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.send_reply(200, {})
        if self.token not in (TOKEN, LIMITED_TOKEN):
            return self.send_reply(403, {"error": "This token may not write"})
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        repo_id, action = re.fullmatch(r"/api/\w+/(.+)/(preupload|commit)/main", path).groups()
        if action == "commit":
            return self.create_commit(repo_id, body)
        names = [file["path"] for file in json.loads(body)["files"]]
        entries = [{"path": name, "uploadMode": "regular", "shouldIgnore": False} for name in names]
        self.send_reply(200, {"files": entries})

    def do_GET(self):
        hub = self.server
        url = urlsplit(self.path)
        path = unquote(url.path)
        if path.endswith("/auth-check/write"):
            return self.send_reply(200 if self.token in (TOKEN, LIMITED_TOKEN) else 403, {})
        match = re.fullmatch(r"(?:/api/\w+)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/[^/]+/?(.*))?", path)
        if not match or match[1] not in hub.files:
            return self.send_reply(404, {}, X_Error_Code="RepoNotFound")
        repo_id, action, file_name = match.groups()
        files = hub.files[repo_id]
        if action == "resolve" and file_name in files:
            etag = f'"{hashlib.sha1(files[file_name]).hexdigest()}"'
            self.send_reply(200, files[file_name], ETag=etag, X_Repo_Commit=hub.revision)
        elif file_name:
            self.send_reply(404, {}, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.revision)
        elif action == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            self.send_reply(200, entries)
        elif "visibility" in parse_qs(url.query).get("expand", []):
            default_visibility = "private" if hub.private[repo_id] else "public"
            self.send_reply(200, {"id": repo_id, "visibility": hub.visibility.get(repo_id, default_visibility)})
        else:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": repo_id, "sha": hub.revision, "private": hub.private[repo_id], "siblings": siblings}
            self.send_reply(200, info)

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    """It serves from its creation. Pass `environment` to a process that should use it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.files = {}  # By repository id, then by file name.
        self.private = {}
        self.visibility = {}  # By Space id, where `private` does not determine it.
        self.commits = []  # The repository id of each commit.
        self.pending_failure_count = 0  # This many of the next commits fail.
        self.has_paid_plan = True
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.address, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0"}
        # The client's defaults. An inherited value of over 24 days overflows its connection timeout.
        self.environment |= {"HF_HUB_ETAG_TIMEOUT": "10", "HF_HUB_DOWNLOAD_TIMEOUT": "10"}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def revision(self):
        return f"{len(self.commits) + 1:040x}"
