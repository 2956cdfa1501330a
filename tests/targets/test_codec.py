import io
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from planforge.runtime import messages
from planforge.runtime.worker import codec, wire

BUILD = messages.Build(
    messages.Network(
        messages.Graph(Path("/a/model.onnx"), Path("/a/weights")),
        ({"path": messages.ShapeRange((1,), (2,), (3,))},),
        (messages.Plugin(Path("/a/sent.so")), messages.Plugin("/opt/there.so")),
    ),
    messages.Typing(strong=True),
)


@pytest.mark.parametrize(
    "value", [BUILD, {"type": "wire.Bye", "fields": {}}, (b"\0\xff", math.inf, "\udcff")]
)
def test_values_survive_json(value):
    assert codec.decode(json.loads(json.dumps(codec.encode(value)))) == value


def test_numpy_numbers_become_plain_ones():
    assert json.dumps(codec.encode((np.int64(3), np.float32(0.5), np.bool_(True)))) == "[3, 0.5, true]"


def test_paths_are_found_and_places_on_the_target_are_not():
    assert [path.name for path in codec.find(BUILD, Path)] == ["model.onnx", "weights", "sent.so"]


@pytest.mark.parametrize(
    "name", ["files.Path", "files.sha256", "stamp.Job", "absent.Class", "messages.Request"]
)
def test_only_the_runtimes_own_dataclasses_are_made(name):
    with pytest.raises(ValueError, match="not a message"):
        codec.decode({"type": name, "fields": {}})


def test_another_packages_dataclass_is_refused_before_it_is_sent():
    @dataclass
    class Foreign:
        pass

    with pytest.raises(TypeError, match="not a dataclass of the runtime"):
        codec.encode(Foreign())


@pytest.mark.parametrize("message", [wire.LogRecord("info", "a\nb"), b"12\nraw\n"])
def test_a_message_cut_short_anywhere_is_the_end_of_the_stream(message):
    data = wire.pack(message)
    assert wire.unpack(io.BytesIO(data)) == message
    for length in range(len(data)):
        with pytest.raises(EOFError):
            wire.unpack(io.BytesIO(data[:length]))
