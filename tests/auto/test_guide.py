"""Which layers the measured times move out of INT8."""

import pytest

from planforge.runtime.messages import Layer
from planforge.steps.auto.guide import ProfiledEngine, slower_quantized

COSTS = dict.fromkeys("abcde", 0.2)


def profiled(precision, times, slowed=1):
    """A name that starts with > is a reformat before that node, and one with + is fused with none."""
    kinds = {">": "Reformat", "+": "PointWise"}
    layers = [
        Layer(
            name,
            kinds.get(name[0], "Convolution"),
            precision,
            tuple(name.strip(">")) if name[0] != "+" else (),
        )
        for name in times
    ]
    return ProfiledEngine(layers, {name: slowed * time for name, time in times.items()}, sum(times.values()))


HALF = profiled("fp16", dict.fromkeys(COSTS, 2.0), slowed=3)


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ({"a": 1, "b": 1, "c": 1, "d": 1, "e": 1}, ""),
        ({">a": 1, "a": 2.5, "b": 1, "c": 1, "d": 1, "e": 1}, "a"),
        ({">a": 0.5, "a": 1, "b": 1, "c": 2.9, "d": 1, "e": 1}, ""),
        ({">a": 0.5, "a": 1, "b": 1, "c": 4, "d": 1, "e": 1}, "c"),
        ({">a": 0.5, "a": 0.5, "b": 4, "c": 1.5, "d": 4, "e": 0.5}, "bcd"),
        ({">a": 0.5, "a": 1, "b": 1, "c": 1, "d": 1, "e": 1, "+silu": 3}, "e"),
        ({"a": 3, "b": 3, "c": 3, "d": 3, "e": 3}, ""),
    ],
    ids=["all faster", "its reformat", "boundaries cost more", "one", "a stretch", "unfused", "all slower"],
)
def test_stretches(times, kept):
    assert slower_quantized(COSTS, HALF, profiled("int8", times)) == list(kept)


def test_engines_that_hide_their_layers_give_no_guidance():
    hidden = ProfiledEngine([Layer("{ForeignNode}", "Myelin", None)], {"{ForeignNode}": 9.0}, 9.0)
    assert slower_quantized(COSTS, HALF, hidden) == []
    assert slower_quantized(COSTS, ProfiledEngine([], {}, 1.0), ProfiledEngine([], {}, 1.0)) == []
