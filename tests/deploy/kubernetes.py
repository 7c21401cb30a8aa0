"""A real kube-apiserver with etcd, on loopback. It has no controller or kubelet."""

import os
import secrets
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.deploy.manifests import tool
from tests.install.tools import run

_START_SECONDS = 180


def _reserve_port(cleanup):
    """Bound but not listening: a server can share it, and nobody else is given it."""
    reservation = cleanup.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


@contextmanager
def api_server(folder):
    """Gives an administrator's client."""
    with ExitStack() as cleanup:
        log = cleanup.enter_context((folder / "log").open("wb"))

        def start(name, *arguments):
            # Before 3.5, etcd refuses Arm unless told.
            env = {"PATH": os.defpath, "ETCD_UNSUPPORTED_ARCH": "arm64"}
            command = [tool(name), *arguments]
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        port, token = _reserve_port(cleanup), secrets.token_hex(16)
        etcd, peer = (f"http://127.0.0.1:{_reserve_port(cleanup)}" for _ in range(2))
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        run(
            *("openssl", "req", "-x509", "-nodes", "-subj", "/CN=tests", "-newkey", "ec"),
            *("-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", folder / "key", "-out", folder / "certificate"),
        )
        processes = [
            start(
                *("etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                f"--initial-cluster=default={peer}",
            ),
            start(
                *("kube-apiserver", f"--etcd-servers={etcd}", f"--secure-port={port}"),
                *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
                *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
                *("--tls-cert-file=certificate", "--tls-private-key-file=key"),
                *(
                    "--service-account-key-file=certificate",
                    "--service-account-signing-key-file=key",
                ),
                *("--service-account-issuer=tests", "--token-auth-file=tokens"),
                *("--authorization-mode=RBAC", "--allow-privileged"),
            ),
        ]
        client = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "certificate"),
            timeout=60,
            trust_env=False,
        )
        cleanup.enter_context(client)
        deadline = time.monotonic() + _START_SECONDS
        while True:
            with suppress(httpx.TransportError):
                if client.get("/readyz").is_success:
                    break
            if time.monotonic() > deadline or any(each.poll() is not None for each in processes):
                raise RuntimeError(f"Kubernetes did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.2)
        yield client


def create(client, resource):
    """Unknown and repeated fields are errors."""
    version = resource["apiVersion"]
    group = f"/apis/{version}" if "/" in version else f"/api/{version}"
    kinds = client.get(group).raise_for_status().json()["resources"]
    kind = next(k for k in kinds if k["kind"] == resource["kind"] and "/" not in k["name"])
    scope = f"/namespaces/{resource['metadata']['namespace']}" if kind["namespaced"] else ""
    strict = {"fieldValidation": "Strict"}
    return client.post(f"{group}{scope}/{kind['name']}", params=strict, json=resource)
