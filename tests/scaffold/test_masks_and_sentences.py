"""`init` for segmentation models and taggers."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from planforge.datasets.listing import list_samples
from tests.support import models, texts
from tests.support.detectors import write_squares
from tests.support.projects import planforge


def colour_map(name="y"):
    """Gives each pixel the index of its strongest channel."""
    net = models.Builder()
    net.op("Mul", net.input("x", [1, 3, 32, 32]), 10.0, out=name)
    return net.model(**{name: [1, 3, 32, 32]})


@pytest.fixture
def beside_the_tagger(init):
    texts.write_tokenizer("tokenizer.json")
    Path("config.json").write_text(json.dumps({"id2label": dict(enumerate(texts.TAGS))}))
    Path("dev.conll").write_text("\n".join([texts.CONLL] * 4))
    Path("sentences.txt").write_text("Ada met Bob .\nBob in New York\n")


def test_masks_show_the_task_and_the_colour_order(init):
    Path("masks").mkdir()
    for name in write_squares(Path("photos"), 12):
        bgr = cv2.imread(f"photos/{name}")
        cv2.imwrite(
            f"masks/{name}", np.where(bgr.max(axis=2) > 100, bgr.argmax(axis=2), 255).astype(np.uint8)
        )
    written = init(colour_map(), "--images", "photos", "--labels", "masks")
    assert (written.net.task.type, written.image.color) == ("segment", "bgr")
    assert "mIoU" in written.said


def test_without_masks_only_its_name_suggests_that_a_map_has_classes(init):
    assert "ASSUMED" in init(colour_map("masks")).line("task")


@pytest.mark.usefixtures("beside_the_tagger")
@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (("--images", "sentences.txt", "--labels", "dev.conll"), [2, 8]),
        (("--labels", "dev.conll"), [2, 6]),
        (("--images", "sentences.txt"), [1, 1]),
    ],
)
def test_a_tagger_gets_its_tags_its_tokenizer_and_sentences_for_each_set(init, flags, sizes):
    written = init(texts.tagger(), *flags)
    assert (written.net.task.type, list(written.net.task.classes)) == ("tokens", texts.TAGS)
    first, second = (
        {(each.name, each.row) for each in list_samples(*dataset)}
        for dataset in written.project.datasets.items()
    )
    assert ([len(first), len(second)], first & second) == (sizes, set())
    assert planforge("status").status == 0


@pytest.mark.usefixtures("beside_the_tagger")
def test_a_tagger_whose_tags_are_unknown_gets_no_task_and_the_remedy(init):
    Path("config.json").unlink()
    written = init(texts.tagger(), "--labels", "dev.conll")
    assert written.net.task is None
    assert "`id2label`" in written.said


@pytest.mark.usefixtures("beside_the_tagger")
def test_sentences_without_a_tokenizer_are_refused():
    Path("tokenizer.json").unlink()
    output = planforge("init", models.write_model(texts.tagger(), "net.onnx"), "--images", "sentences.txt")
    assert (output.status, "put that beside the ONNX file" in output.stderr) == (2, True)
