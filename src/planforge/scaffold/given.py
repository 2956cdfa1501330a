"""The files that `init` is given. URLs are downloaded into the new project's store, where `build` looks."""

import os
from collections.abc import Iterator
from pathlib import Path

from planforge.datasets.settings import DatasetSettings
from planforge.locations import CachedPath, Url
from planforge.project.loader import DEFAULT_STORE
from planforge.runtime.errors import InputError
from planforge.runtime.progress import Reporter
from planforge.scaffold.metadata import FILES_BESIDE, folders_beside
from planforge.settings import is_url
from planforge.sources.urls.downloads import Downloads
from planforge.sources.urls.uses import Purpose, Use
from planforge.store.store import Store

PathOrText = Path | str


class GivenFiles:
    def __init__(
        self, folder: Path, onnx: PathOrText, images: PathOrText | None, labels: PathOrText | None
    ) -> None:
        self._folder, self._store = folder, folder / DEFAULT_STORE
        self._urls: list[Url] = []
        self.onnx = self._path(onnx)
        self.images = self._path(images) if images else None
        self.labels = self._path(labels) if labels else None
        self.downloads = Downloads(Store(self._store), self._uses())

    def download(self, reporter: Reporter) -> list[str]:
        """Returns the warnings."""
        self.downloads.refresh(self._uses(), lambda url: reporter)
        self.downloads.require(self._uses())
        return [
            f"{url} is written here without its user, password or query; add them if it needs them"
            for url in self._urls
            if url.secrets
        ] + list(self.downloads.notes(self._uses()))

    def written(self, path: Path) -> str:
        """Its URL. Or else relative, so that the project can move, unless the two have nothing in common."""
        if url := self.downloads.origin(str(path)):
            return url
        folder, path = self._folder.resolve(), path.parent.resolve() / path.name
        is_apart = os.path.commonpath([folder, path]) == path.anchor
        return str(path) if is_apart else os.path.relpath(path, folder)

    def _path(self, given: PathOrText) -> Path:
        if not is_url(given):
            return Path(given)
        try:
            self._urls.append(url := Url.parse(str(given)))
        except ValueError as error:
            raise InputError(f"One of the URLs cannot be used: {error}.") from None
        return CachedPath.of(url, self._store)

    def _uses(self) -> Iterator[Use]:
        yield self.onnx, Purpose("model")
        for folder in folders_beside(self.onnx):
            yield from ((self.onnx, Purpose("beside", f"{folder}/{name}")) for name in FILES_BESIDE)
        for path, purpose in ((self.images, Purpose("samples")), (self.labels, Purpose("labels"))):
            if path and DatasetSettings(path=path).data_yaml:
                yield from ((path, Purpose("split", split)) for split in ("train", "val"))
            elif path:
                yield path, purpose
