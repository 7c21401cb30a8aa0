"""Debian's docker-registry on loopback, and small servers to put beside or before it."""

import base64
import copy
import json
import re
import shutil
import ssl
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import parse_qs, urlsplit

import httpx

from tests.support.oci import INDEX_TYPE, Blob, Image

USERNAME = "reader"
PASSWORD = "pass: wörd"
PROXIED_NAME = "registry.test"
REFRESH_TOKEN = "a-refresh-token"
BASIC = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
_START_SECONDS = 60


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    cut_after: int | None = None
    """Closes the connection after this much of the body."""


class Serving:
    """As a context manager, it runs its server in a thread."""

    _server: ThreadingHTTPServer

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class HttpServer(Serving):
    """Answers with a function, which a test may replace, and keeps every request."""

    def __init__(self, answer: Callable[[Request], Reply]) -> None:
        self.answer = answer
        self.requests: list[Request] = []
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(self.command, self.path, self.headers, body)
                owner.requests.append(request)
                reply = owner.answer(request)
                with suppress(ConnectionError):
                    self.send_response(reply.status)
                    for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    if self.command != "HEAD":
                        self.wfile.write(reply.body[: reply.cut_after])

            do_POST = do_PUT = do_HEAD = do_DELETE = do_GET

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.host = f"127.0.0.1:{self.port}"


class Registry:
    """With token auth, anyone may pull from public/*, and the rest needs the login."""

    def __init__(
        self,
        auth: Literal["none", "basic", "token"] = "none",
        *,
        tls: bool = False,
        address: str = "127.0.0.1",
        prefix: Sequence[str] = (),
    ) -> None:
        """`prefix` is a command that runs the registry where it can listen on `address`."""
        self._address, self._prefix = address, prefix
        self._auth = auth
        self._tls = tls
        self._stack = ExitStack()
        self._folder = Path(tempfile.mkdtemp(prefix="aenv-registry-"))
        self._stack.callback(shutil.rmtree, self._folder)
        self._key = self._folder / "key.pem"
        self.certificate = self._folder / "certificate.pem"
        """Self-signed, for the names localhost and `PROXIED_NAME` alone."""
        self.tokens = HttpServer(self._grant) if auth == "token" else None

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def plain_http(self) -> list[str]:
        """What the setting of that name must hold."""
        return ([] if self._tls else [self.host]) + ([self.tokens.host] if self.tokens else [])

    def push(self, name: str, image: Image | Blob, mounting_from: str = "") -> str:
        """Gives the full name. `name` is a repository, with a tag or without.

        Blobs that the repository `mounting_from` has are not sent again.
        """
        repository, _, tag = name.partition(":")
        top = image.manifest() if isinstance(image, Image) else image
        headers = {"Authorization": self._authorization(repository)}
        for blob in top.walk():
            if blob.parts:
                version = (tag or "latest") if blob is top else blob.digest
                url = f"/v2/{repository}/manifests/{version}"
            else:
                mount = f"?mount={blob.digest}&from={mounting_from}" if mounting_from else ""
                url = f"/v2/{repository}/blobs/uploads/{mount}"
                if (started := self._client.post(url, headers=headers)).status_code == 201:
                    continue
                url = f"{started.headers['Location']}&digest={blob.digest}"
            typed = headers | {"Content-Type": blob.media_type}
            response = self._client.put(url, content=blob.data, headers=typed)
            assert response.status_code == 201, response.text
        return f"{self.host}/{name}"

    def manifest(self, repository: str, version: str) -> Any:
        accepted = f"{INDEX_TYPE}, application/vnd.oci.image.manifest.v1+json"
        headers = {"Authorization": self._authorization(repository), "Accept": accepted}
        url = f"/v2/{repository}/manifests/{version}"
        return self._client.get(url, headers=headers).raise_for_status().json()

    def stored(self, digest: str) -> Path:
        """The file that holds a blob, for a test to damage."""
        name = digest.removeprefix("sha256:")
        return self._folder / "data/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def forward(self, request: Request) -> Reply:
        """What the registry answers. An `HttpServer` can pass this on, or spoil it."""
        passed = ("accept", "authorization", "content-type", "range")
        headers = {name: text for name, text in request.headers.items() if name.lower() in passed}
        response = self._client.request(
            request.method, request.path, headers=headers, content=request.body
        )
        reply = Reply(response.status_code, response.content, dict(response.headers))
        return replace(
            reply, headers=_without(reply.headers, "content-length", "transfer-encoding")
        )

    def token(self, repository: str, actions: tuple[str, ...] = ("pull", "push")) -> str:
        now = int(time.time())
        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(self.certificate.read_text())).decode()]
        header = {"typ": "JWT", "alg": "RS256", "x5c": chain}
        claims = {"iss": "tests", "aud": "registry", "nbf": now - 60, "exp": now + 600}
        claims["jti"] = uuid.uuid4().hex
        claims["access"] = [{"type": "repository", "name": repository, "actions": actions}]
        signed = b".".join(_base64url(json.dumps(part).encode()) for part in (header, claims))
        signature = _run("openssl", "dgst", "-sha256", "-sign", self._key, stdin=signed)
        return (signed + b"." + _base64url(signature)).decode()

    def _authorization(self, repository: str) -> str:
        return f"Bearer {self.token(repository)}" if self.tokens else BASIC

    def _grant(self, request: Request) -> Reply:
        query = parse_qs(request.body.decode() or urlsplit(request.path).query)
        proof = request.headers.get("Authorization") or query.get("refresh_token", [None])[0]
        if proof not in (None, BASIC, REFRESH_TOKEN) or query["service"] != ["registry"]:
            return Reply(401)
        _, repository, asked = query["scope"][0].split(":")
        public = ("pull",) if repository.startswith("public/") else ()
        token = self.token(repository, tuple(asked.split(",")) if proof else public)
        key = "access_token" if request.method == "POST" else "token"
        return Reply(body=json.dumps({key: token}).encode())

    def _start(self) -> None:
        config, log = self._folder / "config.yml", self._folder / "log"
        config.write_text(json.dumps(self._configure()))
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*self._prefix, "docker-registry", "serve", config],
                stdout=output,
                stderr=output,
                env={"PATH": "/usr/bin", "OTEL_TRACES_EXPORTER": "none"},
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        deadline = time.monotonic() + _START_SECONDS
        while not (match := re.search(r"listening on [\d.]+:(\d+)\D", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)
        self.port = int(match[1])
        self.host = f"{'localhost' if self._tls else self._address}:{self.port}"
        trust = self._tls and ssl.create_default_context(cafile=self.certificate)
        url = f"{'https' if self._tls else 'http'}://{self.host}"
        client = httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60)
        self._client = self._stack.enter_context(client)

    def _configure(self) -> dict[str, object]:
        # Relative, so that an upload stays with a server that stands before the registry.
        http: dict[str, object] = {"addr": f"{self._address}:0", "relativeurls": True}
        storage = {"filesystem": {"rootdirectory": str(self._folder / "data")}}
        config: dict[str, Any] = {"version": "0.1", "http": http, "storage": storage}
        if self._tls or self.tokens:
            _run(
                *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"),
                *("-subj", "/CN=localhost", "-addext"),
                f"subjectAltName=DNS:localhost,DNS:{PROXIED_NAME}",
                *("-keyout", self._key, "-out", self.certificate),
            )
        if self._tls:
            http["tls"] = {"certificate": str(self.certificate), "key": str(self._key)}
        if self.tokens:
            self._stack.enter_context(self.tokens)
            token = {"service": "registry", "issuer": "tests"}
            token["realm"] = f"http://{self.tokens.host}/token"
            config["auth"] = {"token": token | {"rootcertbundle": str(self.certificate)}}
        if self._auth == "basic":
            passwords = self._folder / "htpasswd"
            passwords.write_bytes(_run("htpasswd", "-Bbn", "-C4", USERNAME, PASSWORD))
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(passwords)}}
        return config


def without_header(request: Request, name: str) -> Request:
    headers = copy.deepcopy(request.headers)
    del headers[name]
    return replace(request, headers=headers)


def processes_naming(folder: Path) -> list[str]:
    """The ids of the processes that have the folder in their arguments, as a pull's do."""
    found = subprocess.run(["pgrep", "-f", re.escape(str(folder))], capture_output=True, text=True)
    return found.stdout.split()


def _without(headers: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: text for name, text in headers.items() if name not in names}


def _base64url(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def _run(*command: str | Path, stdin: bytes = b"") -> bytes:
    return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout
