"""A real S3 server on loopback: SeaweedFS, with throw-away keys.

Import `s3_server` and `s3` into a conftest.py, and mark the test `needs("weed")`. While `s3` lives, the AWS
variables send every S3 client to this server, in this process and in those that it starts.
"""

import json
import secrets
import socket
from contextlib import contextmanager
from dataclasses import dataclass

import fsspec
import pytest

from tests.support.programs import find_program, free_port
from tests.support.servers import Server, listens

RIGHTS = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
SERVICES = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class Bucket:
    url: str
    endpoint: str
    monkeypatch: pytest.MonkeyPatch

    @property
    def files(self):
        """The bucket as its owner sees it, whatever the product is allowed."""
        options = {"key": "writer", "secret": "writer-secret", "endpoint_url": self.endpoint}
        return fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True, **options)

    def sign_in(self, user="writer"):
        self._set(
            AWS_ENDPOINT_URL=self.endpoint, AWS_ACCESS_KEY_ID=user, AWS_SECRET_ACCESS_KEY=f"{user}-secret"
        )

    @contextmanager
    def down(self):
        """Within the block, clients meet a port that refuses them. They are the writer afterwards."""
        with socket.socket() as dead:
            dead.bind(("127.0.0.1", 0))
            self._set(AWS_ENDPOINT_URL=f"http://127.0.0.1:{dead.getsockname()[1]}")
            yield
        self.sign_in()

    def _set(self, **variables):
        for name, value in variables.items():
            self.monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """Yields its endpoint."""
    folder = tmp_path_factory.mktemp("s3")
    users = [
        {"name": user, "credentials": [{"accessKey": user, "secretKey": f"{user}-secret"}], "actions": rights}
        for user, rights in RIGHTS.items()
    ]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    ports = {f"{service}.port{kind}": free_port() for service in SERVICES for kind in ("", ".grpc")}
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 1000,
        "volume.minFreeSpace": 0,
        "s3": "true",
        "s3.config": folder / "users.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
        "filer.localSocket": folder / "filer.sock",
    }
    command = [find_program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
    with Server(command, folder / "log", cwd=folder) as server:
        server.until(lambda: listens(ports["s3.port"]), "SeaweedFS was ready")
        yield f"http://127.0.0.1:{ports['s3.port']}"
        server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """An empty bucket, with the right to write to it."""
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "no-aws-settings"))
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    bucket = Bucket(f"s3://team-{secrets.token_hex(4)}", s3_server, monkeypatch)
    bucket.sign_in()
    bucket.files.mkdir(bucket.url)
    return bucket
