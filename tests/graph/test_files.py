import io
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

from planforge.graph.io import files
from planforge.graph.io.files import load, read_signature, save
from planforge.graph.passes.prepare import prepare, specialise
from planforge.graph.session import Session, SessionError
from planforge.runtime.errors import InputError
from planforge.runtime.files import sha256
from planforge.runtime.messages import CustomOp, TensorSpec
from tests.graph.helpers import build_with_rtx
from tests.support.models import classifier, stereo, write_model

FEED = {"images": np.random.default_rng(0).random((1, 3, 32, 32), np.float32)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def logits(path):
    return Session(load(path)).run(FEED)["logits"]


def archive(member):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        file.writestr(member, b"x")
    return data.getvalue()


def pointing_at(location, path):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def expected(tmp_path):
    return logits(write_model(classifier(), tmp_path / "plain.onnx"))


@pytest.mark.parametrize(
    ("contents", "called"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (archive("model/data.pkl"), "PyTorch checkpoint"),
        (archive("model.onnx"), "ZIP archive"),
        (b"\x80\x02\x8a\x0a", "pickle"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"ftrt\0\0\0\0", "TensorRT engine"),
        (b"\x02\0\0\0{}ptrt\0\0\0\0", "TensorRT engine"),
        (b"<!DOCTYPE html>", "web page"),
        (b"hello", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_called_what_they_are(tmp_path, contents, called):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(InputError, match=called):
        read_signature(tmp_path / "model.onnx")


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(InputError, match="is a folder"):
        load(tmp_path)


def test_a_model_cut_anywhere_is_called_truncated(tmp_path):
    data = classifier().SerializeToString()
    for size in (*range(1, 8), *range(8, len(data), 997), *range(len(data) - 8, len(data))):
        (tmp_path / "cut.onnx").write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated"):
            load(tmp_path / "cut.onnx")


def test_a_model_with_a_damaged_byte_is_prepared_or_refused_cleanly(tmp_path):
    data, random, refused = classifier().SerializeToString(), np.random.default_rng(0), 0
    for place in (*random.integers(0, 1200, 120), *random.integers(len(data) - 120, len(data), 30)):
        (tmp_path / "bad.onnx").write_bytes(data[:place] + random.bytes(1) + data[place + 1 :])
        try:
            read_signature(tmp_path / "bad.onnx")
            prepare(load(tmp_path / "bad.onnx"))
        except InputError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("batch", [-1, 0, "?", None])
def test_odd_dynamic_dimensions_and_initializers_among_the_inputs(tmp_path, batch):
    model = classifier(batch)
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    path = write_model(model, tmp_path / "model.onnx")
    assert read_signature(path).inputs == (TensorSpec("images", "float32", (None, 3, 32, 32)),)
    assert logits(path).shape == (1, 10)


def test_custom_ops_are_listed_with_version_and_namespace(tmp_path):
    model = stereo(domain="", plugin_version="2", plugin_namespace="vision")
    signature = read_signature(write_model(model, tmp_path / "model.onnx"))
    assert signature.custom_ops == (CustomOp("CostVolume", "2", "vision"),)
    assert signature.operators == {"Conv": 3, "Relu": 2}


def test_weights_may_lie_in_a_file_each(tmp_path, expected):
    path = tmp_path / "each" / "model.onnx"
    path.parent.mkdir()
    onnx.save(classifier(), path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    assert len(read_signature(path).external_files) == 8
    assert np.array_equal(logits(path), expected)


def test_a_hugging_face_cache_of_links_works(tmp_path, expected):
    path = write_model(classifier(), tmp_path / "snapshots" / "main" / "model.onnx", external=True)
    (tmp_path / "blobs").mkdir()
    for file in list(path.parent.iterdir()):
        file.symlink_to(f"../../blobs/{file.rename(tmp_path / 'blobs' / sha256(file)).name}")
    assert read_signature(path).external_files == ("model.onnx.data",)
    assert np.array_equal(logits(path), expected)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_weights_cannot_lie_outside_the_models_folder(tmp_path, way):
    path = write_model(classifier(), tmp_path / "inner" / "model.onnx", external=True)
    outside = path.with_name("model.onnx.data").rename(tmp_path / "weights")
    path.with_name("link").symlink_to(outside)
    location = {"parent": "../weights", "absolute": str(outside), "link": "link"}[way]
    with pytest.raises(InputError, match="outside its folder"):
        load(pointing_at(location, path))


@pytest.mark.parametrize(
    ("contents", "called"), [(None, "missing"), (b"x", "truncated"), (LFS_POINTER, "LFS")]
)
def test_bad_weight_files_are_named(tmp_path, contents, called):
    path = write_model(classifier(), tmp_path / "model.onnx", external=True)
    (tmp_path / "model.onnx.data").unlink()
    if contents:
        (tmp_path / "model.onnx.data").write_bytes(contents)
    with pytest.raises(InputError, match=rf"model\.onnx\.data.*{called}"):
        read_signature(path)


def test_the_same_model_gives_the_same_bytes_wherever_its_weights_were(tmp_path):
    paths = [write_model(classifier(), tmp_path / f"{i}.onnx", external=bool(i)) for i in range(2)]
    saved = [save(specialise(prepare(load(path)), [], 17), path.with_suffix("")) for path in paths]
    assert saved[0].weights is None
    assert sha256(saved[0].onnx) == sha256(saved[1].onnx)


def test_a_big_models_weights_are_named_by_their_digest(tmp_path, monkeypatch, expected):
    monkeypatch.setattr(files, "ONE_FILE_BYTES", 1000)
    model = prepare(load(tmp_path / "plain.onnx"))
    graph = save(model, tmp_path / "out")
    assert set((tmp_path / "out").iterdir()) == {graph.onnx, tmp_path / "out" / sha256(graph.weights)}
    assert np.array_equal(logits(graph.onnx), expected)
    assert build_with_rtx(model, [], tmp_path / "again")


def test_a_session_explains_a_wrong_feed(tmp_path):
    session = Session(load(write_model(classifier(), tmp_path / "model.onnx")))
    with pytest.raises(SessionError, match=r"could not run.*images"):
        session.run({"images": np.zeros((1, 3, 8, 8), np.float32)})
