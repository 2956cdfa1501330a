"""A remote as its owner sees it, and what can go wrong with it."""

import errno
import os
from contextlib import contextmanager

import fsspec
from fsspec.implementations.local import LocalFileSystem


class RemotePlace:
    def names(self, folder=""):
        found = self.files.find(f"{self.root}/{folder}".rstrip("/"))
        return {path.removeprefix(f"{self.root}/") for path in found}

    def contents(self):
        return {name: self.read(name) for name in self.names()}

    def read(self, name):
        return self.files.cat_file(f"{self.root}/{name}")

    def write(self, name, data):
        self.files.pipe_file(f"{self.root}/{name}", data)

    def corrupt(self, name):
        """Its size stays, so only its hash can tell."""
        data = self.read(name)
        self.write(name, data[:-1] + bytes([data[-1] ^ 1]))

    def delete(self, name):
        self.files.rm_file(f"{self.root}/{name}")


class FolderPlace(RemotePlace):
    def __init__(self, folder, monkeypatch):
        self.files, self.root = fsspec.filesystem("file", auto_mkdir=True), str(folder)
        self._folder, self._monkeypatch = folder, monkeypatch

    @contextmanager
    def down(self):
        """A file where the share was, which no one can read as a folder or make one."""
        away = self._folder.rename(self._folder.with_name("away"))
        self._folder.touch()
        yield
        self._folder.unlink()
        away.rename(self._folder)

    @contextmanager
    def read_only(self):
        """Permissions would not stop root."""

        def refuse(*_):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

        with self._monkeypatch.context() as patched:
            for method in ("put_file", "pipe_file"):
                patched.setattr(LocalFileSystem, method, refuse)
            yield


class S3Place(RemotePlace):
    def __init__(self, bucket, monkeypatch):
        self.files, self.root = bucket.files, f"{bucket.url.removeprefix('s3://')}/planforge"
        self._bucket, self._monkeypatch = bucket, monkeypatch

    @contextmanager
    def down(self):
        with self._bucket.down(), self._monkeypatch.context() as patched:
            patched.setenv("AWS_MAX_ATTEMPTS", "1")
            yield

    @contextmanager
    def read_only(self):
        self._bucket.sign_in("reader")
        yield
        self._bucket.sign_in()
