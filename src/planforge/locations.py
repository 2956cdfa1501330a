"""A URL in place of a path. It stands for its copy in the store, so only `sources` knows of downloads."""

import hashlib
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PosixPath
from typing import Annotated, Any
from urllib.parse import quote, unquote

from pydantic import ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator

from planforge.settings import LocalPath, is_url

DOWNLOADS = "downloads"
"""The store's folder of copies."""
CURRENT, FILES = "current", "files"

_PARTS = re.compile(r"(?P<scheme>[\w+.-]+)://(?:(?P<user>[^/?#]*)@)?(?P<rest>[^?]*)(?P<query>\?.*)?")
_CHAIN = re.compile(r"::(?=[\w+.-]+://)")
_HOST = re.compile(r"(\[[^]]*]|[^:]*)(:\d+)?")
_VERSION = re.compile(r"\?versionId=[\w.-]+")
SIGN_IN = {"s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", "hf": "HF_TOKEN"}


def without_credentials(text: str) -> str:
    """Text that may be a URL, however malformed, loses all that could be a user, a password or a query."""
    return re.sub(r"(://)(?:.*@)?([^?]*).*", r"\1\2", text, flags=re.DOTALL)


def is_plain_name(name: str) -> bool:
    """Whether a relative path stays under its folder, and is the only spelling of its file."""
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


@dataclass(frozen=True)
class Url:
    """It prints without credentials. Files are named by their paths under its host or bucket."""

    scheme: str
    host: str
    name: str
    user: str = field(repr=False)
    """With its password and the `@`."""
    query: str = field(repr=False)
    archive: "Url | None"
    """The file that it lies in, as in zip://images::s3://team/photos.zip."""

    @classmethod
    def parse(cls, text: str) -> "Url":
        first, *outer = _CHAIN.split(text.strip(), maxsplit=1)
        if not (parts := _PARTS.fullmatch(first)):
            raise ValueError(
                "write a URL like s3://bucket/file, or like zip://folder::s3://bucket/file.zip for part of "
                "an archive. It needs no `simplecache::`"
            )
        scheme, query = parts["scheme"].lower(), parts["query"] or ""
        host, _, name = ("", "", parts["rest"]) if outer else parts["rest"].partition("/")
        if not _HOST.fullmatch(host) or re.search("[\0-\x1f]", text):
            raise ValueError(
                "this URL has a control character, or a port that is no number. In a password, write / as "
                "%2F, ? as %3F and # as %23"
            )
        if parts["user"] and scheme in SIGN_IN:
            raise ValueError(f"{scheme}:// takes no credentials in the URL; set {SIGN_IN[scheme]} instead")
        if scheme in ("http", "https"):
            name, query = unquote(name.partition("#")[0]), query.partition("#")[0]
        if (name := name.strip("/")) and not is_plain_name(name):
            raise ValueError("this URL has `.`, `..` or `//` in its path; write the path in full")
        user = f"{parts['user']}@" if parts["user"] else ""
        return cls(scheme, host, name, user, query, cls.parse(*outer) if outer else None)

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def secrets(self) -> list[str]:
        """The parts that are never shown. An S3 object's version is none of them."""
        own = [self.user, "" if _VERSION.fullmatch(self.query) else self.query]
        return [*filter(None, own), *(self.archive.secrets if self.archive else ())]

    @property
    def folder_name(self) -> str:
        """Of its copy. A query may choose the file, so it counts. A new password does not."""
        identity = self._without(each for each in self.secrets if each.endswith("@")).in_full(self.name)
        digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9-]', '_', self.host or self.scheme)[:40]}-{digest[:16]}"

    def in_full(self, name: str) -> str:
        """The URL of a file on the same host, with the credentials."""
        query = self.query if self.is_web or name == self.name else ""
        if self.archive:
            return f"{self.scheme}://{name}{query}::{self.archive.in_full(self.archive.name)}"
        path = quote(name, safe="/@+,=()") if self.is_web else name
        return f"{self.scheme}://{self.user}{self.host}/{path}{query}"

    def shown(self, name: str) -> str:
        return self._without(self.secrets).in_full(name)

    def redacted(self, text: str) -> str:
        """A library's message may quote this URL, or one that it was sent on to, in its own spelling."""
        for secret in self.secrets:
            text = text.replace(secret, "")
        return re.sub(r"(://)(?:[^/\s]*@)?([^?\s]*)[^\s'\"]*", r"\1\2", text)

    def _without(self, parts: Iterable[str]) -> "Url":
        parts = set(parts)
        user, query = ("" if each in parts else each for each in (self.user, self.query))
        return replace(self, user=user, query=query, archive=self.archive and self.archive._without(parts))

    def __str__(self) -> str:
        return self.shown(self.name)


def beside(name: str, reference: Path | str) -> str | None:
    """The name of what one file refers to by a relative path. None if that leads off its host or bucket."""
    found = posixpath.normpath(posixpath.join(posixpath.dirname(name), reference))
    return "" if found == "." else found if is_plain_name(found) else None


class CachedPath(PosixPath):
    """Where a URL's copy lies once it is downloaded. A path that is derived from this one has no `url`."""

    url: Url
    top: Path
    """What stands for the URL's host or bucket."""

    @classmethod
    def of(cls, url: Url, store: Path) -> "CachedPath":
        top = store.absolute() / DOWNLOADS / url.folder_name / CURRENT / FILES
        path = cls(top / url.name)
        path.url, path.top = url, top
        return path


def as_cached(path: object) -> CachedPath | None:
    """The path again, if it was written as a URL."""
    return path if isinstance(path, CachedPath) and hasattr(path, "url") else None


def _path_or_url(value: Any, as_path: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    if is_url(value) and info.context:
        return CachedPath.of(Url.parse(value), info.context["store"])
    return as_cached(value) or as_path(value)


PathOrUrl = Annotated[LocalPath, WrapValidator(_path_or_url)]
