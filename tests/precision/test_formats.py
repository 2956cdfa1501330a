"""The runtime cannot import the table of precisions, so these tests keep the two in step."""

import json

import pytest

from planforge.precision.formats import FORMATS
from planforge.runtime.builder.layers import read_layers
from planforge.runtime.tensorrt import compat


def test_the_runtime_offers_the_precisions_of_the_table():
    pytest.importorskip("tensorrt_rtx")
    assert set(compat.load("rtx").precisions(None)) == set(FORMATS)


@pytest.mark.parametrize("precision", FORMATS)
def test_the_runtime_recognises_each_precision_in_an_engine(precision):
    information = json.dumps({"Layers": [{"Name": "conv", "Inputs": [{"Datatype": precision.upper()}]}]})
    assert [layer.precision for layer in read_layers(information, {"conv"})] == [precision]
