"""Text files with a sentence on each line, or in CoNLL's columns. The planner counts their sentences."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from planforge.runtime.errors import InputError
from planforge.runtime.files import read_text

OUTSIDE = "O"
ENTITY_TAG = re.compile(r"([BIESLU])-(\S+)")
"""The place in the entity, and its type. L and U are BILOU's letters for E and S."""

_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_NEW_DOCUMENT = "-DOCSTART-"
_CELL = re.compile(r'[^\s,;|"]+')
_LINES_TO_TELL_BY = 1000
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_IDEOGRAPHS}]+|\S")


@dataclass(frozen=True)
class Sentence:
    text: str
    tags: tuple[str, ...] = ()
    """One for each word, in a CoNLL file."""

    def word_ends(self) -> list[int]:
        """Offsets in the text. In plain text, each punctuation mark and each ideograph is a word too."""
        return [word.end() for word in re.finditer("[^ ]+" if self.tags else _WORD, self.text)]


@dataclass(frozen=True)
class TextSummary:
    sentences: int
    tags: tuple[str, ...]
    """All that occur. Empty unless it is a CoNLL file."""


def summarise_text(path: Path) -> TextSummary:
    sentences = read_sentences(path)
    return TextSummary(len(sentences), tuple(sorted({tag for each in sentences for tag in each.tags})))


def read_sentences(path: Path | str) -> list[Sentence]:
    # Not `splitlines`, which also breaks at characters that scraped text holds. Joined files have inner BOMs.
    lines = [line.strip(" \t\ufeff\x1a") for line in re.split(r"\r*\n|\r", read_text(path))]
    if str(path).lower().endswith(_CONLL_SUFFIXES) or _is_conll(lines):
        sentences = list(_tagged(lines, path))
    else:
        sentences = [Sentence(text) for line in lines if (text := line.strip())]
    if not sentences:
        raise InputError(f"{path} holds no sentences; write one on each line")
    return sentences


def _is_tag(word: str) -> bool:
    return word == OUTSIDE or bool(ENTITY_TAG.fullmatch(word))


def _is_conll(lines: Sequence[str]) -> bool:
    """Whether most lines have a tag in one column. A table that is almost CoNLL must not pass for prose."""
    filled = [line for line in lines[:_LINES_TO_TELL_BY] if line.strip() and not line.startswith("#")]
    rows = [_CELL.findall(line) for line in filled]
    columns = Counter(
        at - len(row)
        for row in rows
        for at, cell in enumerate(row)
        # Many a Portuguese sentence starts with O, but few are as short as a tag and its word.
        if (at or len(row) <= 2) and _is_tag(cell)
    )
    is_table = 2 * max(columns.values(), default=0) > len(rows)
    return is_table or any(line.startswith(_NEW_DOCUMENT) for line in filled)


def _tagged(lines: Sequence[str], path: Path | str) -> Iterator[Sentence]:
    rows: list[list[str]] = []
    width = 0
    for at, line in enumerate([*lines, ""], 1):
        if not line.strip() or line.startswith(_NEW_DOCUMENT):
            if rows:
                yield Sentence(" ".join(row[0] for row in rows), tuple(row[-1] for row in rows))
            rows = []
            continue
        columns = re.split(r"[ \t]+", line)
        if len(columns) > 1 and _is_tag(columns[-1]):
            if len(columns) != (width := width or len(columns)):
                raise InputError(
                    f"{path}, line {at}: {line[:80]!r} has {len(columns)} columns, but the lines before it "
                    f"have {width}; give each word a line of its own, with the same columns"
                )
            rows.append(columns)
        elif not line.startswith("#"):
            raise InputError(
                f"{path}, line {at}: {line[:80]!r} is not a word and its tag. In a CoNLL file, the word "
                "comes first, and a tag such as O, B-PER or I-PER last, after a space or a tab"
            )
