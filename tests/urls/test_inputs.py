"""Each kind of input by URL. The same bytes give the same keys as by path."""

import json
import shutil

import pytest

from planforge.planning.planner import Planner
from planforge.project.loader import load_project
from tests.support import models, texts
from tests.support.detectors import CLASSES, detector_project, write_squares, write_yolo
from tests.support.projects import planforge
from tests.urls.projects import actions, copied, hosted, keys, status


@pytest.fixture(scope="module")
def _detector(tmp_path_factory):
    """Besides COCO labels, it has them as YOLO files under yolo/."""
    folder = detector_project(tmp_path_factory.mktemp("detector"), ["fp32"])
    yolo = folder.path / "yolo"
    for seed, split in enumerate(("val", "train", "test")):
        write_yolo(yolo / "labels" / split, write_squares(yolo / "images" / split, 6, seed))
    splits = {split: f"images/{split}" for split in ("val", "train", "test")}
    (yolo / "data.yaml").write_text(json.dumps({"path": "../datasets/x", "names": CLASSES, **splits}))
    assert actions(folder) == {"built"}
    return folder


@pytest.fixture
def detector(_detector, tmp_path):
    return _detector.copy(tmp_path / "project")


def test_a_model_and_a_folder(local, host):
    by_path = keys(local)
    assert keys(hosted(local, host)) == by_path
    assert actions(local) == {"reused"}


def test_external_data_comes_with_its_model_and_is_watched_with_it(local, host):
    local.content["models"]["net"] |= {"variants": ["fp32"], "onnx": f"{host.url}/v1/net.onnx"}
    local.save()
    local.write_model(models.classifier(), "v1/net.onnx", external=True)
    host.put(local.path / "v1")
    assert actions(local) == {"built"}
    local.write_model(models.classifier(seed=1), "v1/net.onnx", external=True)
    host.put(local.path / "v1/net.onnx.data", "v1/net.onnx.data")
    assert status(local)["state"] == "stale"
    assert "net.onnx.data" in status(local, "--refresh")["reasons"][0]
    host.remove("v1/net.onnx.data")
    refused = local.run("build")
    assert (refused.status, f"{host.url}/v1/net.onnx" in refused.stderr) == (2, True)


def test_coco_labels(detector, host):
    by_path = keys(detector)
    assert keys(hosted(detector, host)) == by_path


@pytest.mark.parametrize(
    "dataset", [{"path": "yolo/data.yaml"}, {"path": "yolo/images/val", "labels": "yolo/labels/val"}]
)
def test_yolo_labels_bring_only_their_own_split(detector, host, dataset):
    detector.content["datasets"]["val"] = dataset
    detector.save()
    detector.build()
    by_path = keys(detector)
    host.put(detector.path / "yolo")
    detector.content["datasets"]["val"] = {key: f"{host.url}/{path}" for key, path in dataset.items()}
    detector.save()
    assert keys(detector) == by_path
    assert set(copied(detector)) - {"data.yaml"} == {
        f"0-00{n}.{end}" for n in range(6) for end in ("png", "txt")
    }


def test_new_labels_leave_the_engine_fresh_and_its_check_due(detector, web):
    keys(hosted(detector, web))
    labels = json.loads((web.folder / "val.json").read_text())
    (web.folder / "val.json").write_text(json.dumps(labels | {"annotations": labels["annotations"][1:]}))
    engine = status(detector)
    assert (engine["state"], engine["ok"]) == ("fresh", False)
    assert f"is due: {web.url}/val.json has changed" in engine["reasons"][0]


@pytest.mark.parametrize("tokenizer", ["text/tokenizer.json", "text"])
def test_sentences_and_a_tokenizer(tmp_path, host, tokenizer):
    (text := tmp_path / "project" / "text").mkdir(parents=True)
    texts.write_tokenizer(text / "tokenizer.json")
    (text / "dev.conll").write_text(texts.CONLL * 4)
    (text / "config.json").write_text(json.dumps({"id2label": dict(enumerate(texts.TAGS))}))
    models.write_model(texts.tagger(), text / "onnx" / "net.onnx")
    url, file = host.put(text), text.parent / "planforge.yaml"
    written = planforge("init", f"{url}/onnx/net.onnx", "--labels", f"{url}/dev.conll", "-p", file)
    assert written.status == 0, written
    assert f"{url}/tokenizer.json" in file.read_text()
    file.write_text(file.read_text().replace("text/tokenizer.json", tokenizer))
    assert planforge("status", "--refresh", "-p", file).status == 0
    by_url = Planner(load_project(file)).sources.dataset("validation")
    file.write_text(file.read_text().replace(f"{host.url}/", ""))
    assert by_url.digest == Planner(load_project(file)).sources.dataset("validation").digest


def test_a_list_brings_what_it_names_under_any_name(local, host):
    shutil.copy(local.path / "images/0000.png", odd := local.path / "images/a b#1 100%é.png")
    host.put(local.path / "images")
    (listed := local.path / "chosen.txt").write_text(f"../images/0001.png\n../images/{odd.name}\n")
    local.content["datasets"] = {"photos": host.put(listed, "lists/chosen.txt"), "all": f"{host.url}/images/"}
    local.content["models"]["net"]["validation"] = {"dataset": "all"}
    local.save()
    (planner := local.planner()).download(["net"])
    assert [sample.name for sample in planner.sources.dataset("photos").samples] == ["0001.png", odd.name]
    assert len(planner.sources.dataset("all").samples) == 13


@pytest.mark.parametrize(
    ("name", "line"), [("list.txt", "{}/0000.png"), ("list.txt", "../0000.png"), ("data.yaml", "val: {}")]
)
def test_a_downloaded_file_cannot_name_this_machines(local, web, name, line):
    (web.folder / name).write_text(line.format(local.path / "images"))
    local.content["datasets"]["photos"] = f"{web.url}/{name}"
    local.save()
    refused = local.run("build")
    assert (refused.status, "not on its host or in its bucket" in refused.stderr) == (2, True)
    assert f"{web.url}/{name}" in refused.stderr


@pytest.mark.needs("weed")
def test_a_folder_in_an_archive(local, s3):
    by_path = keys(local)
    archive = shutil.make_archive(local.path / "photos", "zip", local.path, "images")
    s3.files.put_file(archive, f"{s3.url}/photos.zip")
    local.content["datasets"]["photos"] = f"zip://images::{s3.url}/photos.zip"
    local.save()
    assert keys(local) == by_path
    models.write_images(local.path / "images", 12, seed=5)
    s3.files.put_file(shutil.make_archive(archive[:-4], "zip", local.path, "images"), f"{s3.url}/photos.zip")
    assert status(local)["state"] == "stale"


def test_init_writes_the_urls_and_leaves_nothing_to_download(detector, web, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = web.put(detector.path / "net.onnx"), web.put(detector.path / "yolo") + "/data.yaml"
    written = planforge("init", model, "--images", data)
    assert (written.status, "mAP" in written.stdout) == (0, True)
    text = (tmp_path / "planforge.yaml").read_text()
    assert (text.count(model), text.count(data), "downloads" in text) == (1, 2, False)
    web.downloads()
    assert "has changed" not in planforge("status").stdout
    assert (planforge("status", "--refresh").status, web.downloads()) == (0, [])


def test_init_names_a_wrong_url_and_writes_no_file(web, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (web.folder / "page.onnx").write_text("<html>Sign in</html>")
    for name in ("page.onnx", "absent.onnx"):
        refused = planforge("init", f"{web.url}/{name}")
        assert (refused.status, f"error: {web.url}/{name}" in refused.stderr) == (2, True)
    assert not (tmp_path / "planforge.yaml").exists()
