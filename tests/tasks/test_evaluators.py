"""Evaluators on outputs whose right score is known."""

import numpy as np
import pytest

from planforge.accuracy.judge import Judge
from planforge.accuracy.settings import AccuracySettings
from planforge.datasets.inputs import Input
from planforge.datasets.listing import Sample
from planforge.datasets.settings import ImageSettings
from planforge.runtime.decoding.boxes import Detections
from planforge.runtime.errors import InputError
from planforge.runtime.messages import ShapeRange
from planforge.tasks.detect.estimate import Moves, estimated_map
from planforge.tasks.evaluator import Comparison, TaskSetup
from planforge.tasks.settings import TaskSettings
from tests.support.docs import blocks

PHOTO = Sample("photo", {}, size=(100, 200))


def evaluator_of(inputs=(), **task):
    settings = TaskSettings(**task)
    return settings.task.evaluator(TaskSetup(settings, inputs))


def fixed(name, *shape, dtype="float32", **more):
    return Input(name, dtype, ShapeRange(shape, shape, shape), **more)


def boxes_on_photo(outputs, resize="stretch", sizes=None, **task):
    inputs = [fixed("images", 1, 3, 64, 64, image=ImageSettings(resize=resize))]
    feed = {"images": np.zeros((1, 3, 64, 64), np.float32)}
    if sizes:
        inputs.append(fixed("orig_target_sizes", 1, 2, dtype="int64", value="image_size"))
        feed["orig_target_sizes"] = np.array([sizes])
    [photo] = evaluator_of(inputs, type="detect", **task).read(Comparison(feed, outputs, outputs, (PHOTO,)))
    return photo.reference.above(0.25)


@pytest.mark.parametrize(
    ("resize", "box"),
    [
        ("stretch", [16, 32, 32, 64]),
        ("letterbox", [16, 32, 32, 48]),
        ("letterbox-top-left", [16, 16, 32, 32]),
    ],
)
def test_boxes_go_back_to_the_photo(resize, box):
    found = boxes_on_photo({"out": np.float32([[[*box, 0.9, 2]]])}, resize, head="yolov10")
    assert found.boxes.tolist() == [[50, 50, 100, 100]]


@pytest.mark.parametrize(("sizes", "box"), [((200, 100), [50, 50, 100, 100]), ((64, 64), [16, 32, 32, 64])])
def test_dfine_boxes_reach_the_photo_whatever_size_the_graph_was_given(sizes, box):
    outputs = {"labels": np.int64([[2]]), "boxes": np.float32([[box]]), "scores": np.float32([[0.9]])}
    assert boxes_on_photo(outputs, sizes=sizes).boxes[0] == pytest.approx([50, 50, 100, 100])


def test_the_manuals_function_decodes_fastestdet(tmp_path):
    (tmp_path / "head.py").write_text(blocks("detection.md", "python")[0].text)
    cells = np.zeros((1, 85, 4, 4), np.float32)
    cells[0, [0, 5 + 17], 2, 1] = 0.8
    found = boxes_on_photo({"758": cells}, decode=f"{tmp_path}/head.py:boxes")
    assert (found.boxes.tolist(), found.classes.tolist()) == ([[0, 25, 100, 75]], [17])
    assert found.scores == pytest.approx([0.8])


def estimate(*candidate):
    """Against one box with a score of 0.8."""
    rows = np.reshape(candidate, (-1, 6))
    reference = Detections.of([0, 0, 100, 100], [0.8], [1])
    sides = (reference, Detections.of(rows[:, :4], rows[:, 4], rows[:, 5]))
    return estimated_map([Moves.of(sides, sides)], "mAP", False)


def test_the_estimate_grows_with_the_square_of_a_move():
    assert estimate([0, 0, 100, 100, 0.8, 1]).drop == 0
    assert estimate([0, 0, 100, 105, 0.8, 1]).drop == pytest.approx(4 * 0.05**2, rel=1e-4)
    assert estimate([0, 0, 100, 100, 0.7, 1]).drop == pytest.approx(4 * 0.1**2, rel=1e-4)


@pytest.mark.parametrize("boxes", [[], [[0, 0, 100, 100, 0.8, 2]], [[200, 0, 300, 100, 0.8, 1]]])
def test_a_box_that_is_gone_renamed_or_far_away_is_lost_in_full(boxes):
    assert estimate(*boxes).candidate == pytest.approx(0, abs=1e-6)


def estimate_of_many(candidate):
    """Against a hundred boxes in a row, each with a score of 0.8."""
    boxes = np.array([[200 * at, 0, 200 * at + 100, 100] for at in range(100)], float)
    sides = [Detections.of(each, [0.8] * len(each), [1] * len(each)) for each in (boxes, candidate(boxes))]
    return estimated_map([Moves.of(sides, sides)], "mAP", False).drop


def test_a_few_lost_boxes_count_in_full_although_the_typical_box_stays():
    assert estimate_of_many(lambda boxes: boxes[3:]) == pytest.approx(0.03 * 0.8**2)


def test_a_box_that_jumps_costs_a_third_of_one_that_is_lost():
    jump = np.outer(np.arange(100) < 3, [0, 500, 0, 500])
    assert estimate_of_many(lambda boxes: boxes + jump) == pytest.approx(0.01 * 0.8**2)


def test_an_invented_box_counts_too():
    assert estimate([0, 0, 100, 100, 0.8, 1], [200, 0, 300, 100, 0.5, 1]).drop > 0.1


def test_it_costs_next_to_nothing_when_nms_keeps_the_other_of_two_equal_boxes():
    rows = np.zeros((2, 1, 5, 84), np.float32)
    rows[..., :2] = np.transpose([[32, 32, 40, 40, 0.8], [36, 32, 40, 40, 0.8]])
    rows[0, 0, 4, 0] = rows[1, 0, 4, 1] = 0.801
    evaluator = evaluator_of([fixed("images", 1, 3, 64, 64)], type="detect")
    feed = {"images": np.zeros((1, 3, 64, 64))}
    [photo] = evaluator.read(Comparison(feed, {"out": rows[0]}, {"out": rows[1]}, (PHOTO,)))
    assert photo.reference.boxes.tolist() != photo.candidate.boxes.tolist()
    assert evaluator.distortion([photo]) < 1e-5


def classified(rows, task=(), **gates):
    """Each row is the reference's scores, the candidate's and the label."""
    settings = AccuracySettings(**gates).with_task_defaults()
    judge = Judge(settings, evaluator=evaluator_of(type="classify", **dict(task)))
    for *sides, label in rows:
        reference, candidate = ({"out": np.float32([side])} for side in sides)
        judge.add(Comparison({}, reference, candidate, (Sample("sample", {}, class_index=label),)))
    return judge.verdict()


SURE, TIE, FLIPPED = [0.9, 0.1], [0.51, 0.49], [0.49, 0.51]


def test_a_classifier_is_gated_by_the_point_estimate_and_told_when_that_is_unsure():
    rows = [(SURE, SURE, 0)] * 98 + [(TIE, FLIPPED, 0)] * 2
    verdict = classified(rows, {"classes": ["cat", "dog"]}, max_task_drop=0.02)
    assert verdict.passed
    assert (verdict.task.drop, verdict.task.interval) == (0.02, (0, 0.05))
    assert [(each.name, each.candidate) for each in verdict.task.by_class] == [("cat", 0.98)]
    assert "100 samples are too few to tell" in verdict.notes[0]
    assert classified(rows).failures == (
        "top-1 fell by 2.00 points, from 100.0 to 98.0; `max_task_drop` allows 1.00",
    )
    assert not classified(rows * 30, max_task_drop=0.03).notes


def test_without_labels_a_flipped_tie_costs_little_and_a_flipped_certainty_much():
    assert classified([(TIE, FLIPPED, None)]).task.drop == pytest.approx(0.02)
    verdict = classified([(SURE, FLIPPED, None)])
    assert (verdict.task.against, verdict.task.drop) == ("reference", pytest.approx(0.8))
    assert verdict.headline()["top1"] is None


def test_where_the_gate_goes_by_the_estimate_a_note_gives_that_drop():
    verdict = classified([([0.5, 0.495, 0.005], [0.4, 0.595, 0.005], 2)])
    assert (verdict.passed, verdict.task.against, verdict.task.drop) == (True, "labels", 0)
    assert "the FP32 model's scores: 0.50 points, and not the 0.00 on the labels" in verdict.notes[1]
    assert verdict.notes[2].startswith("1 sample is too few")


def test_classes_that_the_model_does_not_have_are_refused():
    with pytest.raises(InputError, match="has 3 `classes`, but output 'out' scores 2"):
        classified([(SURE, SURE, 0)], {"classes": 3})


def test_the_manuals_class_scores_the_whole_dataset(tmp_path):
    (tmp_path / "checks.py").write_text(blocks("accuracy.md", "python")[1].text)
    rows = [(SURE[::-1], SURE[::-1], 1), (SURE[::-1], FLIPPED, 1), (SURE, SURE, 0)]
    verdict = classified(rows, outputs={"out": {"function": f"{tmp_path}/checks.py:Recall"}})
    assert verdict.failures == ("out: checks.py:Recall scored 0.5, below 1",)
