"""Combining timing caches for a build, and reading back what it added."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from planforge.runtime.tensorrt.logs import Log


class Timings:
    """The cache of one build, which it must outlive."""

    def __init__(self, config: Any, paths: Sequence[Path], log: Log) -> None:
        self._config = config
        self._cache: Any = None
        self._first = b""
        self._attached: list[Any] = []  # the config may still point at one
        with log.muted():
            self.refused = tuple(index for index, path in enumerate(paths) if not self._take(path))
        self.warm = self._cache is not None
        if self.refused:
            log.warn("A timing cache is damaged, or from another device or TensorRT. Building without it.")
        if not self.warm:
            self._cache = config.create_timing_cache(b"")
        config.set_timing_cache(self._cache, False)

    def serialize(self) -> bytes:
        """If nothing was added, the very bytes that were read, so that no second copy is stored."""
        content = bytes(self._cache.serialize())
        return self._first if len(content) == len(self._first) else content

    def _take(self, path: Path) -> bool:
        content = path.read_bytes() if path.is_file() else b""
        cache = self._config.create_timing_cache(content) if content else None
        if cache is None or not self._is_whole(cache, content):
            return False
        self._attached.append(cache)
        if not self._config.set_timing_cache(cache, False):
            return False
        if self._cache is None:
            self._cache, self._first = cache, content
        else:
            self._cache.combine(cache, False)  # TensorRT 8.5 answers False even when it has combined them
        return True

    def _is_whole(self, cache: Any, content: bytes) -> bool:
        """Detect a truncated cache, which TensorRT 8.5 replaces with an empty one and only logs."""
        caches = (cache, self._config.create_timing_cache(b""))
        size, empty = (memoryview(each.serialize()).nbytes for each in caches)
        return size == len(content) or empty < size < len(content)
