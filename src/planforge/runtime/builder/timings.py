"""Combining timing caches for a build, and reading back what it added."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from planforge.runtime.tensorrt.logs import Log


class Timings:
    """The cache of one build, which it must outlive.

    A config takes one `set_timing_cache`. On TensorRT 8.5 a second call empties the cache of the first.
    """

    def __init__(self, builder: Any, config: Any, paths: Sequence[Path], log: Log) -> None:
        contents = [path.read_bytes() if path.is_file() else b"" for path in paths]
        with log.muted():
            self.refused = tuple(index for index, each in enumerate(contents) if not _fits(builder, each))
            usable = [each for index, each in enumerate(contents) if index not in self.refused]
            self._first = usable[0] if usable else b""
            self._cache = config.create_timing_cache(self._first)
            config.set_timing_cache(self._cache, False)
            for content in usable[1:]:  # TensorRT 8.5 answers False even when it has combined them
                self._cache.combine(config.create_timing_cache(content), False)
        self.warm = bool(usable)
        if self.refused:
            log.warn("A timing cache is damaged, or from another device or TensorRT. Building without it.")

    def serialize(self) -> bytes:
        """If nothing was added, the very bytes that were read, so that no second copy is stored."""
        content = bytes(self._cache.serialize())
        return self._first if len(content) == len(self._first) else content


def _fits(builder: Any, content: bytes) -> bool:
    """Try it on a config of its own. TensorRT 8.5 takes a truncated cache for an empty one."""
    config = builder.create_builder_config()
    if not content or (cache := config.create_timing_cache(content)) is None:
        return False
    size, empty = (memoryview(each.serialize()).nbytes for each in (cache, config.create_timing_cache(b"")))
    is_whole = size == len(content) or empty < size < len(content)
    return is_whole and bool(config.set_timing_cache(cache, False))
