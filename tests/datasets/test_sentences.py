"""Text files as datasets: their sentences, and the tokens that a model gets."""

import pytest
from pydantic import ValidationError

from planforge.datasets.loader import Loader
from planforge.datasets.sentences import Sentence, read_sentences
from planforge.datasets.settings import DatasetSettings
from planforge.datasets.tokenizing import Encoder
from planforge.runtime.errors import InputError
from tests.datasets.helpers import listed, ranged
from tests.support.texts import CONLL, ids_of, write_tokenizer

TAGGED = [
    Sentence("Ada Lovelace met Bob .", ("I-PER", "I-PER", "O", "I-PER", "O")),
    Sentence("# Bob in New York", ("O", "I-PER", "O", "I-LOC", "I-LOC")),
]


@pytest.fixture
def text(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "text.txt").write_text("Ada Lovelace met Bob.\nBob\n")
    return tmp_path / "text.txt"


def loader(text, *names, least=2, most=32, batch=1):
    inputs = [ranged(name, "int32", (batch, least), (batch, most), (4, most)) for name in names]
    return Loader(listed(text, tokenizer=text.parent), inputs)


def feeds_of(loaded):
    return [{name: array.tolist() for name, array in feed.items()} for feed in loaded]


@pytest.mark.parametrize(
    "saved",
    [
        CONLL.encode(),
        CONLL.replace("\n", "\r\n").encode("utf-8-sig"),
        CONLL.replace("\n", "\r").encode("utf-16"),
        CONLL.replace(" ", "\t").replace("\n", "\t\n").encode(),
        CONLL.replace("\n\n", "\n\n\n# sent_id = 1\n").strip().encode(),
        CONLL.removeprefix("-DOCSTART- -X- O\n\n").encode(),
    ],
    ids=["plain", "Windows", "UTF-16", "tabs", "comments", "no documents"],
)
def test_a_conll_file_is_known_by_its_content_however_it_was_saved(text, saved):
    text.write_bytes(saved)
    assert read_sentences(text) == TAGGED


def test_only_line_ends_part_plain_sentences(text):
    text.write_bytes("\ufeff#1 is Vitamin B-12\r\n\r\n  one\u2028two\x85three \nlast.jpg".encode())
    assert read_sentences(text) == [
        Sentence(each) for each in ("#1 is Vitamin B-12", "one\u2028two\x85three", "last.jpg")
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONLL.replace("met VBD O", "met"), "line 5: 'met' is not a word and its tag"),
        (CONLL.replace("I-LOC", "LOC"), "line 12: 'New NNP LOC' is not a word and its tag"),
        (CONLL.replace("met VBD", "has met VBD"), "line 5: .* has 4 columns, but the lines before it have 3"),
        ("Ada,B-PER\nmet,O\n", "line 1: .* after a space or a tab"),
        ("B-PER\tAda\nO\tmet\n", "line 1: .* the word comes first"),
        ("Ada B-PER 0.9\nmet O 0.8\n", "line 1: .* is not a word and its tag"),
        (" \n\n", "holds no sentences"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(text, content, message):
    text.write_text(content)
    with pytest.raises(InputError, match=message):
        listed(text, tokenizer=text.parent)


def test_prose_that_starts_with_the_word_o_is_not_taken_for_tags(text):
    text.write_text("O gato dorme\nO dia acabou\n")
    assert [each.tags for each in read_sentences(text)] == [(), ()]


def test_samples_are_spread_over_the_sentences(text):
    text.write_text("Bob\n" * 10)
    assert [each.row for each in listed(text, tokenizer=text.parent, samples=5)] == [0, 2, 4, 6, 8]


def test_sentences_without_a_tokenizer_hint_at_one(text):
    with pytest.raises(InputError, match="give the dataset a `tokenizer`"):
        listed(text)


def test_wrong_paths_and_keys_are_named(text):
    with pytest.raises(InputError, match="bert-base does not exist, and none is downloaded"):
        listed(text, tokenizer=text.parent / "bert-base")
    with pytest.raises(InputError, match="is not a text file"):
        listed(text.parent, tokenizer=text.parent)
    with pytest.raises(ValidationError, match="labelled by a CoNLL file"):
        DatasetSettings(path=text, tokenizer=text.parent, labels=text)
    (text.parent / "tokenizer.json").write_text('{"do_lower_case": false}')
    with pytest.raises(InputError, match=r"is not a tokenizer\.json"):
        loader(text, "input_ids")


def test_inputs_are_filled_by_their_roles_and_padded_to_the_least_length(text):
    assert feeds_of(loader(text, "x", "input_mask", "segment_ids", "position_ids", least=5))[1] == {
        "x": [ids_of("[CLS] Bob [SEP] [PAD] [PAD]")],
        "input_mask": [[1, 1, 1, 0, 0]],
        "segment_ids": [[0] * 5],
        "position_ids": [[0, 1, 2, 3, 4]],
    }


def test_a_long_sentence_is_cut_before_its_closing_token_and_counted(text):
    loaded = loader(text, "input_ids", most=5)
    assert feeds_of(loaded)[0] == {"input_ids": [ids_of("[CLS] Ada Love ##lace [SEP]")]}
    assert loaded.warnings[0].startswith("cut 1 of 2 sentences to the 5 tokens")


def test_the_tokenizers_own_lengths_play_no_part(text):
    plain = feeds_of(loader(text, "input_ids"))
    write_tokenizer(
        text.parent / "tokenizer.json",
        truncation={"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 3, "pad_type_id": 0},
    )
    assert feeds_of(loader(text, "input_ids")) == plain


def test_a_fixed_batch_takes_sentences_of_different_lengths(text):
    (feed,) = feeds_of(loader(text, "input_ids", "attention_mask", batch=2))
    assert feed["attention_mask"] == [[1] * 8, [1] * 3 + [0] * 5]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("input_ids", "lengths"), "sentences cannot fill input 'lengths'"),
        (("input_ids", "decoder_input_ids"), "has 'input_ids' and 'decoder_input_ids'"),
    ],
)
def test_an_input_that_sentences_cannot_fill_is_refused(text, names, message):
    with pytest.raises(InputError, match=message):
        loader(text, *names)


def test_each_word_is_found_at_its_first_token(text):
    encoder = Encoder(str(text.parent / "tokenizer.json"))
    assert encoder.first_tokens(Sentence("Lovelace \u200b (Bob) met", ("O",) * 4), 32) == [1, None, 3, 6]
    assert encoder.first_tokens(Sentence("Lovelace (Bob) met"), 32) == [1, 3, 4, 5, 6]
    assert encoder.first_tokens(Sentence("Ada Lovelace met"), 4) == [1, 2]
