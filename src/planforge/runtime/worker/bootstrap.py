"""Starting the worker on a host where planforge is not installed.

The caller sends this file's text to a bare interpreter and calls `start`, so it imports nothing of planforge
at the top. The caller uses the same functions to hash and pack the runtime's source.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import sys
import types
import zlib
from pathlib import Path

WANTED = b"planforge: send the code\n"
READY = b"planforge: ready\n"


def read_code(folder: Path) -> dict[str, bytes]:
    """The runtime's files, by their names within its folder."""
    paths = (path for path in folder.rglob("[!.]*") if "__pycache__" not in path.parts and path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(paths)}


def digest_code(code: dict[str, bytes]) -> str:
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in code.items()}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def pack_code(code: dict[str, bytes]) -> bytes:
    document = json.dumps({name: data.decode("latin-1") for name, data in code.items()})
    return base64.b64encode(zlib.compress(document.encode())) + b"\n"


def start(cache_dir: str | None, digest: str, package_dir: str | None) -> None:
    """Run the worker from `package_dir`, or else from the copy in the cache that has this digest."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "planforge")  # noqa: PTH118
    cache = Path(cache_dir or default).expanduser().absolute()
    # Make only planforge importable: the site-packages around it belong to another Python.
    package = sys.modules["planforge"] = types.ModuleType("planforge")
    package.__path__ = [package_dir or str(_cached_code(cache, digest))]

    from planforge.runtime.worker.main import main

    os.write(1, READY)
    main(cache)


def _cached_code(cache: Path, digest: str) -> Path:
    package = cache / "code" / digest
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        if digest_code(read_code(package / "runtime")) != digest:
            os.write(1, WANTED)
            _unpack_code(sys.stdin.buffer.readline(), package / "runtime")
        os.utime(package)
    except OSError as error:
        sys.exit(f"Cannot keep the worker in {cache}: {error}. Set the target's cache_dir.")
    return package


def _unpack_code(line: bytes, folder: Path) -> None:
    for name, text in json.loads(zlib.decompress(base64.b64decode(line))).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name("." + os.urandom(8).hex())  # another worker may be doing the same
        temporary.write_bytes(text.encode("latin-1"))
        temporary.replace(path)
