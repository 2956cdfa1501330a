"""The modules beside a user's Python file that it imports."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def modules_beside(file: Path) -> list[Path]:
    """The modules in a file's folder that it imports, directly or not. Editing one makes a verdict stale."""
    found = [file]
    for path in found:  # grows as it is walked
        for name in _imported(path, file.parent):
            parts = name.split(".")
            stems = [file.parent.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
            modules = [each for stem in stems for each in (stem / "__init__.py", Path(f"{stem}.py"))]
            found += [module for module in modules if module not in found and module.is_file()]
    return sorted(found[1:])


@contextmanager
def importing_beside(file: Path) -> Iterator[None]:
    """Let a file import its neighbours as a script does. No bytecode is left, which could outlive an edit."""
    folder, before = str(file.parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
        sys.path.remove(folder)


def forget_modules_beside(file: Path) -> None:
    """Drops them from Python's caches, which may hold an older version or another folder's namesakes."""
    for module in modules_beside(file):
        parts = module.relative_to(file.parent).with_suffix("").parts
        for depth in range(len(parts)):
            sys.modules.pop(".".join(parts[: depth + 1]), None)
    sys.path_importer_cache.pop(str(file.parent), None)


def _imported(path: Path, home: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):  # loading the file reports these
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = path.relative_to(home).parts[: -node.level] if node.level else ()
                yield from (
                    ".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names
                )
