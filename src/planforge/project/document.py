"""YAML text into plain values, with the line on which each one stands."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from planforge.runtime.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded

Location = tuple[str | int, ...]

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MERGE = "tag:yaml.org,2002:merge"
# YAML 1.1 would read 010 as 8, 12:30 as 750 and a folder named 2024-05-01 as a date. Left as text,
# a scalar is converted by the schema, which knows what it is for.
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}
_COMMON_MISTAKES = {
    r"\t": "Indent with spaces, not tabs.",
    r"\xa0": "Replace its no-break space, as pasted from a web page, with a plain one.",
    r"^\s*```": "Remove the Markdown fence.",
    r'"[^"]*\\': "Put a path with backslashes in single quotes.",
    r"^\s*\w+:[^\s]": "Put a space after the colon.",
}


@dataclass
class Document:
    content: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    problems: list[tuple[int, str]] = field(default_factory=list)

    def line_of(self, location: Location) -> int:
        """The line of a value or, for one that is not written, of the nearest section that is."""
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)


def read_document(path: Path) -> Document:
    text = _read_text(path)
    try:
        _require_shallow(text, path)
        return _Reader(text, path).read()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error):  # libyaml's scanner has a limit of its own, and looks ahead
            raise _too_deep(path) from None
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        line, remedy = _likely_mistake(text.splitlines(), line)
        raise InputError(f"{path}:{line}: this is not YAML: {error.problem}. {remedy}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} holds control characters. Save it as UTF-8 text.") from None


def _likely_mistake(lines: list[str], reported: int) -> tuple[int, str]:
    """The line of a syntax error and its remedy. The parser often reports the line after the mistake."""
    for number in (reported, reported - 1):
        for pattern, remedy in _COMMON_MISTAKES.items():
            if 0 < number <= len(lines) and re.search(pattern, lines[number - 1]):
                return number, remedy
    return reported, "Check its indentation, quotes and brackets."


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a project file. Is it the right file?")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8 text.") from None


def _require_shallow(text: str, path: Path) -> None:
    """Checks the depth on the parser's events, since building too deep a tree would overflow C's stack."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError(
        f"{path} nests more than {MAX_DEPTH} levels deep, the limit for a project file. "
        "Look for an unclosed bracket, or an anchor that refers to itself."
    )


class _Reader:
    def __init__(self, text: str, path: Path) -> None:
        self._path = path
        self._loader = _Loader(text)
        self._document = Document()
        self._values = 0

    def read(self) -> Document:
        root = self._loader.get_single_node()
        self._document.content = None if root is None else self._value(root, (), 0)
        return self._document

    def _value(self, node: yaml.Node, location: Location, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise _too_deep(self._path)
        if self._values > MAX_VALUES:
            raise InputError(
                f"{self._path} expands to more than {MAX_VALUES:,} values, the limit for a project file. "
                "Use fewer aliases of aliases."
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._document.lines[(*location, index)] = item.start_mark.line + 1
            return [self._value(item, (*location, index), depth + 1) for index, item in enumerate(node.value)]
        return self._scalar(node)

    def _scalar(self, node: yaml.Node) -> Any:
        if node.tag not in _TYPED:
            return node.value
        try:
            value = self._loader.construct_object(node)
        except (ValueError, KeyError):
            return node.value
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return node.value if is_number and str(value) != node.value else value

    def _mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited = self._merged(source, location, depth) | inherited
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag != _MERGE and self._note_key(key, location, own):
                own[key.value] = self._value(value, (*location, key.value), depth)
        return inherited | own

    def _merged(self, source: yaml.Node, location: Location, depth: int) -> dict[str, Any]:
        value = self._value(source, location, depth)
        if isinstance(value, dict):
            return value
        self._complain(source, "`<<` merges a section, such as `<<: *defaults`; this is not one")
        return {}

    def _note_key(self, key: yaml.Node, location: Location, earlier: dict[str, Any]) -> bool:
        if not isinstance(key, yaml.ScalarNode):
            self._complain(key, "a key must be a name, not a list or a section")
            return False
        place = (*location, key.value)
        if key.value in earlier:
            first = self._document.lines[place]
            self._complain(key, f"duplicate key {key.value!r}, first given on line {first}; keep one of them")
            return False
        self._document.lines[place] = key.start_mark.line + 1
        return True

    def _complain(self, node: yaml.Node, message: str) -> None:
        self._document.problems.append((node.start_mark.line + 1, message))
