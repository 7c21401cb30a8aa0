"""A real S3 server, MinIO or SeaweedFS, and a relay that puts faults before it."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.registry import Reply, Request, Serving

ACCESS_KEY, SECRET_KEY = "tests-access-key", "tests-secret-key"
DOMAIN = "s3.test"
"""Under which the server knows buckets by their host names. No resolver does."""
AWS_ENV = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}

_INSTALLED = Path(__file__).parents[2] / ".venv-s3/bin"
_START_SECONDS = 120


def isolate_from_aws(patch: Any) -> None:
    """Given a MonkeyPatch, leaves this process and its children only the tests' credentials."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    for name, value in AWS_ENV.items():
        patch.setenv(name, value)
    direct = f"127.0.0.1,{DOMAIN},{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
    patch.setenv("no_proxy", direct.rstrip(","))


def _find_program() -> str:
    for folders in (os.environ["PATH"], _INSTALLED):
        for name in ("minio", "weed"):
            if program := shutil.which(name, path=folders):
                return program
    raise RuntimeError(
        "these tests need an S3 server: put `minio` or SeaweedFS's `weed` on PATH, "
        "or run scripts/test"
    )


def _reserve_port() -> socket.socket:
    """Bound but not listening, so that nobody else is given it between two starts."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class S3Server:
    """As a context manager it starts, and at the end leaves nothing behind."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._host = host
        self._program = _find_program()
        self._folder = Path(tempfile.mkdtemp(prefix="aenv-s3-", dir="/var/tmp"))
        self._reservations = [_reserve_port() for _ in range(8)]
        self.port, *self._other_ports = (each.getsockname()[1] for each in self._reservations)
        self.url = f"http://{host}:{self.port}"
        self._process: subprocess.Popen[bytes] | None = None
        self.client = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3",
            endpoint_url=self.url,
            config=Config(
                proxies={},
                retries={"total_max_attempts": 1},
                request_checksum_calculation="when_required",
            ),
        )

    def make_bucket(self) -> str:
        self.client.create_bucket(Bucket=(name := f"bucket-{secrets.token_hex(4)}"))
        return name

    def keys(self, bucket: str, prefix: str = "") -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def settings(self, bucket: str, url: str | None = None) -> dict[str, str]:
        """The variables that make `aenv` keep its snapshots in that bucket."""
        return AWS_ENV | {
            "AENV_BACKENDS__SNAPSHOT_STORE": "s3",
            "AENV_PLUGINS__S3__ENDPOINT_URL": url or self.url,
            "AENV_PLUGINS__S3__BUCKET": bucket,
        }

    def start(self) -> None:
        """With the data and the port that it had."""
        is_minio = Path(self._program).name == "minio"
        arguments, env = self._minio() if is_minio else self._seaweedfs()
        with (log_path := self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [self._program, *arguments],
                env={"HOME": str(self._folder), "PATH": os.defpath, **env},
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not self._takes_writes():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self._program} did not start:\n{log_path.read_text()}")
            time.sleep(0.1)

    def kill(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.client.close()
        for reservation in self._reservations:
            reservation.close()
        shutil.rmtree(self._folder)

    def _minio(self) -> tuple[list[str], dict[str, str]]:
        env = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_DOMAIN": DOMAIN,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        return ["server", "--quiet", "--address", f"{self._host}:{self.port}", "data"], env

    def _seaweedfs(self) -> tuple[list[str], dict[str, str]]:
        login = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {"name": "tests", "credentials": [login], "actions": ["Admin", "Read", "Write"]}
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{p}.port{kind}" for p in ("master", "volume", "filer") for kind in ("", ".grpc")]
        ports = zip([*names, "s3.port.grpc"], self._other_ports, strict=True)
        return [
            *(
                "server",
                "-dir=.",
                f"-ip={self._host}",
                "-master.telemetry=false",
                "-volume.max=1000",
            ),
            *("-master.volumeSizeLimitMB=256", "-filer.localSocket=filer.sock", "-s3"),
            *("-s3.config=users.json", "-s3.localSocket=s3.sock", "-s3.port.iceberg=0"),
            *(f"-s3.port={self.port}", f"-s3.domainName={DOMAIN}"),
            *(f"-{name}={port}" for name, port in ports),
        ], {}

    def _takes_writes(self) -> bool:
        try:
            self.client.put_object(Bucket=self.make_bucket(), Key="ready", Body=b"yes")
        except (BotoCoreError, ClientError):
            return False
        return True


def refusal(status: int, code: str, message: str = "") -> Reply:
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Reply(status, body.encode(), {"Content-Type": "application/xml"})


class Relay(Serving):
    """Keeps every request and passes it on, unless a test replaces `answer`.

    An answer of None drops the connection.
    """

    def __init__(self, server: S3Server) -> None:
        self._port = server.port
        self.answer: Callable[[Request], Reply | None] = self.forward
        self.requests: list[Request] = []
        relay = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self) -> None:
                self.close_connection = True
                with suppress(OSError, http.client.HTTPException):
                    size = int(self.headers.get("Content-Length", 0))
                    if len(body := self.rfile.read(size)) < size:
                        return
                    request = Request(self.command, self.path, self.headers, body)
                    relay.requests.append(request)
                    if reply := relay.answer(request):
                        self.send_response_only(reply.status)
                        headers = {"Content-Length": len(reply.body), "Connection": "close"}
                        for name, value in {**reply.headers, **headers}.items():
                            self.send_header(name, str(value))
                        self.end_headers()
                        self.wfile.write(reply.body[: reply.cut_after])

            do_DELETE = do_HEAD = do_POST = do_PUT = do_GET

        class Listener(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Listener(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def forward(self, request: Request) -> Reply:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as server:
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            server.request(request.method, request.path, request.body, headers)
            reply = server.getresponse()
            framing = ("connection", "content-length", "transfer-encoding")
            kept = {name: text for name, text in reply.getheaders() if name.lower() not in framing}
            return Reply(reply.status, reply.read(), kept)

    def forward_without(self, header: str, request: Request) -> Reply:
        """As a server would that ignores it. The signature covered it, so this signs again."""
        ours = (header.lower(), "authorization", "expect")
        headers = {name: text for name, text in request.headers.items() if name.lower() not in ours}
        signed = AWSRequest(request.method, self.url + request.path, headers, request.body)
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(signed)
        return self.forward(replace(request, headers=signed.headers))
