import numpy as np
import onnx_ir as ir

from planforge.datasets.generated import generate
from planforge.graph.session import Session
from tests.datasets.helpers import fixed, ranged
from tests.support.models import token_classifier

TOKENS = [ranged(name, "int64", (1, 2), (2, 16), (4, 64)) for name in ("input_ids", "attention_mask")]


def test_feeds_cover_the_best_least_and_greatest_shapes():
    assert [feed["input_ids"].shape for feed in generate(TOKENS, 4)] == [(2, 16), (1, 2), (4, 64), (2, 16)]


def test_a_transformer_runs_on_generated_tokens():
    session = Session(ir.from_proto(token_classifier(vocabulary=30)))
    for feed in generate(TOKENS, 3):
        assert np.isfinite(session.run(feed)["logits"]).all()
        assert feed["attention_mask"][:, 0].all()
    assert set(feed["attention_mask"].ravel()) == {0, 1}
    assert len(set(feed["input_ids"].ravel())) > 2


def test_each_input_gets_values_that_suit_it():
    inputs = [
        fixed((1, 3, 32, 32), "images", mean=0.5, std=0.5),
        fixed((1, 32, 32, 3), "raw", "uint8"),
        fixed((1, 64), "flags", "bool"),
        fixed((1, 4), "token_type_ids", "int32"),
        fixed((1, 4), "position_ids", "int64"),
        fixed((), "threshold", "float16"),
    ]
    (feed,) = generate(inputs, 1)
    assert [(array.dtype, array.shape) for array in feed.values()] == [(t.dtype, t.range.opt) for t in inputs]
    assert [(feed[name].min(), feed[name].max()) for name in ("images", "raw", "flags")] == [
        (-1, 1),
        (0, 255),
        (0, 1),
    ]
    assert feed["token_type_ids"].tolist() == [[0, 0, 0, 0]]
    assert feed["position_ids"].tolist() == [[0, 1, 2, 3]]


def test_the_seed_decides_the_values():
    first, again, other = (generate(TOKENS, 1, seed)[0]["input_ids"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_far_greatest_shape_is_tried_one_side_at_a_time():
    feeds = generate([ranged("input_ids", "int64", (1, 2), (1, 128), (32, 512))], 5)
    assert [feed["input_ids"].shape for feed in feeds] == [(1, 128), (1, 2), (1, 512), (32, 128), (1, 128)]


def test_rates_and_bytes_get_likely_values():
    (feed,) = generate([ranged("sr", "int64", (), (), ()), ranged("raw", "uint8", (900,), (900,), (900,))], 1)
    assert (feed["sr"], feed["raw"].max() > 200) == (16000, True)
