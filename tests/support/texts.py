"""A tiny tokenizer, a tagger that goes with it, and sentences for both."""

import json
from pathlib import Path

import numpy as np

from tests.support.models import INT64, Builder

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
VOCABULARY = {
    **dict.fromkeys(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "met", "in", ".", "(", ")", "#"], "O"),
    "Ada": "B-PER",
    "Love": "I-PER",
    "##lace": "B-LOC",
    "Bob": "B-PER",
    "New": "B-LOC",
    "York": "I-LOC",
}
"""Each token, and the tag that `tagger` gives it."""
CONLL = """\
-DOCSTART- -X- O

Ada NNP I-PER
Lovelace NNP I-PER
met VBD O
Bob NNP I-PER
. . O

# SYM O
Bob NNP I-PER
in IN O
New NNP I-LOC
York NNP I-LOC
"""


def ids_of(text):
    return [list(VOCABULARY).index(token) for token in text.split()]


def write_tokenizer(path, **changes):
    """WordPiece, as BERT's is saved."""

    def piece(kind, name):
        return {kind: {"id": name, "type_id": 0}}

    single = [piece("SpecialToken", "[CLS]"), piece("Sequence", "A"), piece("SpecialToken", "[SEP]")]
    content = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": False,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, piece("Sequence", "B"), single[-1]],
            "special_tokens": {
                name: {"id": name, "ids": ids_of(name), "tokens": [name]} for name in ("[CLS]", "[SEP]")
            },
        },
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: index for index, token in enumerate(VOCABULARY)},
        },
    }
    Path(path).write_text(json.dumps(content | changes))
    return Path(path)


def logits_by_token():
    return 8 * np.eye(len(TAGS), dtype=np.float32)[[TAGS.index(tag) for tag in VOCABULARY.values()]]


def tagger():
    """input_ids, attention_mask -> logits [batch, sequence, tags], which depend on each token alone."""
    net = Builder()
    ids, mask = (net.input(name, ["batch", "sequence"], INT64) for name in ("input_ids", "attention_mask"))
    kept = net.op("Cast", net.op("Unsqueeze", mask, [2]), to=1)
    net.op("Mul", net.op("Gather", logits_by_token(), ids), kept, out="logits")
    return net.model(logits=["batch", "sequence", len(TAGS)])
