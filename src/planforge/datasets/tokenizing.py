"""From a sentence to the token ids, mask and token types that a text model takes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from planforge.datasets.inputs import Input, text_inputs
from planforge.datasets.listing import ONLY_FILE, TOKENIZER, Sample
from planforge.datasets.loader import Reader
from planforge.datasets.sentences import Sentence, read_sentences
from planforge.runtime.errors import InputError
from planforge.runtime.files import read_text
from planforge.runtime.samples import Feed

_PADDING_TOKENS = ("[PAD]", "<pad>")


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    types: list[int]
    body: range
    """Where the text's own tokens are, between those that the tokenizer adds."""
    is_cut: bool


class Encoder:
    """A tokenizer.json. The model's shapes decide the length, so its own padding and truncation are off."""

    def __init__(self, path: str) -> None:
        text = read_text(path)
        try:
            saved = json.loads(text)
            loaded: Any = Tokenizer.from_str(json.dumps(saved | {"padding": None, "truncation": None}))
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # from 1.0 on
        except Exception as error:  # before 1.0, the library raises nothing narrower
            raise InputError(
                f"{path} is not a tokenizer.json ({str(error)[:200]}); name the file that "
                "`AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)` writes"
            ) from None
        known = [
            (saved.get("padding") or {}).get("pad_id"),
            *map(self._tokenizer.token_to_id, _PADDING_TOKENS),
        ]
        self.padding: int = next((each for each in known if each is not None), 0)

    def encode(self, text: str, most: int) -> Encoded:
        """A text that is too long loses its last words, and keeps the tokens that close it."""
        whole, own = self._tokenizer.encode(text), self._own_ids(text)
        ids, types = whole.ids, whole.type_ids
        added = len(ids) - len(own)
        if most <= added:
            raise InputError(
                f"the inputs take {most} tokens, and the tokenizer adds {added}; allow a longer sequence"
            )
        start = next((at for at in range(added + 1) if ids[at : at + len(own)] == own), 0)
        stop = start + min(len(own), most - added)
        del ids[stop : start + len(own)], types[stop : start + len(own)]
        return Encoded(ids, types, range(start, stop), stop - start < len(own))

    def first_tokens(self, sentence: Sentence, most: int) -> list[int | None]:
        """The place of each word's first token, up to the cut. None for a word that the tokenizer drops.

        The library no longer tells which word a token is from, so this counts the tokens before each word.
        """
        encoded = self.encode(sentence.text, most)
        places: list[int | None] = []
        before = 0
        for end in sentence.word_ends():
            if encoded.is_cut and before >= len(encoded.body):
                break
            after = len(self._own_ids(sentence.text[:end]))
            places.append(encoded.body[before] if before < min(after, len(encoded.body)) else None)
            before = after
        return places

    def _own_ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


class SentenceReader(Reader):
    def __init__(self, inputs: Sequence[Input], first: Sample) -> None:
        super().__init__(inputs, first)
        self._roles = text_inputs(inputs)
        self._least = max(each.range.min[1] for each in self._roles)
        self._most = min(each.range.max[1] for each in self._roles)
        self._sentences = read_sentences(first.files[ONLY_FILE])
        self._encoder = Encoder(first.files[TOKENIZER])
        self._cut: set[int | None] = set()

    def read(self, sample: Sample) -> Feed:
        encoded = self._encoder.encode(self._sentences[sample.row or 0].text, self._most)
        if encoded.is_cut:
            self._cut.add(sample.row)
        length = len(encoded.ids)
        lacking = max(self._least - length, 0)
        values = {
            "tokens": encoded.ids + [self._encoder.padding] * lacking,
            "mask": [1] * length + [0] * lacking,
            "types": encoded.types + [0] * lacking,
            "positions": list(range(length + lacking)),
        }
        return {each.name: np.array([values[role]], each.dtype) for each, role in self._roles.items()}

    def warnings(self, total: int) -> Iterator[str]:
        if self._cut:
            yield (
                f"cut {len(self._cut)} of {total} sentences to the {self._most} tokens that the inputs "
                "allow; the words after that are left out"
            )
