"""A user's function: how the project file names it, and how it is loaded and called."""

import runpy
from collections.abc import Callable
from typing import Annotated, Any

from planforge.functions.imports import forget_modules_beside, importing_beside
from planforge.runtime.errors import InputError
from planforge.settings import LocalPath, Settings, also_written_as


class Function(Settings):
    """A Python function in a file of your own."""

    file: LocalPath
    """The file that defines it."""
    name: str
    """Its name there."""

    def __str__(self) -> str:
        return f"{self.file.name}:{self.name}"

    def load(self, parameters: str) -> Callable[..., Any]:
        """`parameters` is what it must take, for the message if it is missing."""
        if not self.file.is_file():
            raise InputError(f"{self.file} does not exist; it should define {self.name}. Check the path.")
        forget_modules_beside(self.file)
        try:
            # runpy reads the source. An import might use bytecode from before an edit.
            with importing_beside(self.file):
                found: Callable[..., Any] | None = runpy.run_path(str(self.file)).get(self.name)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.file} could not be loaded: {error!r}. Correct it.") from error
        if not callable(found):
            raise InputError(f"{self.file} has no function {self.name}. Define it, taking ({parameters}).")
        return found

    def call(self, work: Callable[[], Any], returns: str) -> Any:
        """Runs `work`, which calls the user's code, and blames that for any exception."""
        try:
            with importing_beside(self.file):
                return work()
        except Exception as error:
            raise InputError(f"{self} raised {error!r}. It must return {returns}.") from error


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    file, _, name = value.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"{value!r} does not name a function; write it like checks.py:boxes_overlap")
    return {"file": file, "name": name}


NamedFunction = Annotated[Function, also_written_as(Function | str, _parsed)]
