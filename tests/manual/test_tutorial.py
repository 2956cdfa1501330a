"""The tutorial's commands and edits, in order. A toy detector and its photos stand in for the downloads."""

from pathlib import Path

import onnx
import yaml

from tests.manual.commands import run
from tests.support.detectors import CLASSES, square_detector, write_squares, write_yolo
from tests.support.docs import blocks

PAGE = "tutorial.md"


def download():
    onnx.save(square_detector(), "yolox_nano.onnx")
    dataset = Path("coco128_yolo/object_detection")
    for seed, split in enumerate(("train", "val")):
        write_yolo(dataset / "labels" / split, write_squares(dataset / "images" / split, 12, seed))
    config = {"train": "images/train", "val": "images/val", "names": list(CLASSES)}
    (dataset / "config.yaml").write_text(yaml.safe_dump(config))


def follow(section):
    return [" ".join(output.stdout.split()) for output in run(PAGE, section)]


def edit(section, language, *path):
    """Put the section's lines into the project file, under `path`."""
    file = Path("planforge.yaml")
    place = content = yaml.safe_load(file.read_text())
    for key in path:
        place = place[key]
    place |= yaml.safe_load(blocks(PAGE, language, section)[0].text)
    file.write_text(yaml.safe_dump(content, sort_keys=False))


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    download()
    follow("Start the project")
    edit("Start the project", "yaml")
    follow("Build")
    follow("See what was lost")
    assert "would ship" in Path("report/report.html").read_text()
    _, audit = follow("Deploy and audit")
    assert audit.startswith("current:")
    assert "yolox_nano/fp16 for desktop" in audit
    live = Path("deployed/yolox_nano/current")
    first = live.resolve()

    edit("Tighten the budget", "text", "models", "yolox_nano", "variants")
    status, _ = follow("Tighten the budget")
    assert "accuracy.max_task_drop changed from 0.01 to 0.005" in status
    assert (status.count("desktop fresh"), status.count("desktop stale")) == (2, 1)

    edit("Replace the live engine, and go back", "yaml")
    diff, deploy, _ = follow("Replace the live engine, and go back")
    assert "precision changed from fp16 to int8" in diff
    assert "yolox_nano/int8" in deploy
    assert live.resolve() == first
