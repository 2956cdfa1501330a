"""Two hosts for a project's files, with the same handles: a web server and a bucket, both on loopback."""

import base64
import hashlib
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Web:
    """Serves a folder, with index pages. Its attributes may be changed while it runs."""

    def __init__(self, folder: Path):
        folder.mkdir()
        self.folder = folder
        self.login = self.query = self.refusal = None
        self.has_versions = True
        self.stalls_on = self.cuts_short = None
        self.stalled, self.go_on = threading.Event(), threading.Event()
        self.answers = threading.Event()
        self.answers.set()
        self.requests = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, self), bind_and_activate=False)
        self._server.request_queue_size = 64
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_on.set()
        self._server.shutdown()
        self._server.server_close()

    def put(self, path, name=None):
        destination = self.folder / (name or path.name)
        destination.parent.mkdir(parents=True, exist_ok=True)
        copy = partial(shutil.copytree, dirs_exist_ok=True) if path.is_dir() else shutil.copy
        copy(path, destination)
        return f"{self.url}/{name or path.name}"

    def remove(self, name):
        (self.folder / name).unlink()

    @contextmanager
    def down(self):
        self.refusal = 503
        yield
        self.refusal = None

    @contextmanager
    def silent(self):
        self.answers.clear()
        yield
        self.answers.set()

    def downloads(self):
        """The files that were asked for whole, since the last call."""
        asked, self.requests = self.requests, []
        return sorted(name for verb, name in asked if verb == "GET" and (self.folder / name).is_file())


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, web, *arguments):
        self.web = web
        super().__init__(*arguments, directory=web.folder)

    def send_head(self):
        web, parts = self.web, urlsplit(self.path)
        self.name = unquote(parts.path)[1:]
        web.requests.append((self.command, self.name))
        web.answers.wait()
        login = web.login and f"Basic {base64.b64encode(web.login.encode()).decode()}"
        is_denied = (login and self.headers["Authorization"] != login) or web.query not in (None, parts.query)
        if refusal := web.refusal or (is_denied and 401):
            return self.send_error(refusal)
        return super().send_head()

    def send_header(self, keyword, value):
        if keyword != "Last-Modified":
            super().send_header(keyword, value)
        elif self.web.has_versions:  # a test changes a file within the second that this header counts in
            super().send_header(
                "ETag", hashlib.sha256((self.web.folder / self.name).read_bytes()).hexdigest()
            )

    def copyfile(self, source, outputfile):
        if self.name in (self.web.stalls_on, self.web.cuts_short):
            outputfile.write(source.read(100))
            if self.name == self.web.stalls_on:
                self.web.stalled.set()
                self.web.go_on.wait()
        if self.name != self.web.cuts_short:
            super().copyfile(source, outputfile)

    def log_message(self, *_):
        """Standard error belongs to the command under test."""


class Cloud:
    def __init__(self, bucket):
        self.url, self.down, self._files = bucket.url, bucket.down, bucket.files

    def put(self, path, name=None):
        url = f"{self.url}/{name or path.name}"
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self._files.pipe(url + str(file).removeprefix(str(path)), file.read_bytes())
        return url

    def remove(self, name):
        self._files.rm_file(f"{self.url}/{name}")
