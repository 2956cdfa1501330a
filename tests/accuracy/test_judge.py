import json

import numpy as np
import onnx_ir as ir
import pytest
from pydantic import TypeAdapter, ValidationError

from planforge.accuracy.judge import Judge
from planforge.accuracy.settings import AccuracySettings
from planforge.accuracy.verdict import Verdict
from planforge.datasets.listing import Sample
from planforge.graph.analysis.ordering import Rows, reorderable_outputs
from planforge.graph.session import Session
from planforge.precision.formats import FORMATS
from planforge.runtime.errors import InputError
from planforge.steps.core.keys import keyed
from planforge.tasks.evaluator import Comparison
from tests.support import models


@pytest.fixture
def random():
    return np.random.default_rng(0)


def judged(pairs, precision="int8", unordered=None, **settings):
    """Each pair is (reference, candidate[, label]); a bare array stands for an output called `out`."""
    judge = Judge(AccuracySettings(**settings).with_defaults(FORMATS[precision].gates), unordered)
    for *sides, label in (pair if len(pair) == 3 else (*pair, None) for pair in pairs):
        labels = label if isinstance(label, tuple) else (label,)
        samples = tuple(Sample("sample", {}, class_index=each) for each in labels)
        judge.add(
            Comparison({}, *(side if isinstance(side, dict) else {"out": side} for side in sides), samples)
        )
    return judge.verdict()


def noisy(array, snr_db, random):
    level = np.sqrt(np.mean(np.square(array))) * 10 ** (-snr_db / 20)
    return (array + random.normal(0, level, array.shape)).astype(np.float32)


def one_scale(array):
    scale = np.abs(array).max() / 127
    return np.round(array / scale) * scale


def test_figures_are_those_of_all_samples_together(random):
    references = [random.normal(size=(1, 50)) * scale for scale in (1, 5, 2)]
    candidates = [noisy(reference, 25, random) for reference in references]
    a, b = np.concatenate(references, None), np.concatenate(candidates, None).astype(np.float64)
    metrics = judged(zip(references, candidates, strict=True)).outputs["out"]
    assert metrics.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    assert metrics.snr_db == pytest.approx(10 * np.log10(a @ a / np.sum((a - b) ** 2)))
    assert metrics.max_error == pytest.approx(np.abs(a - b).max())


@pytest.mark.parametrize(
    ("gate", "loose", "tight", "named"),
    [
        ("min_cosine", 0.99, 0.999, "cosine"),
        ("min_snr_db", 19, 21, "SNR"),
        ("max_error", 1, 0.1, "largest error"),
        ("min_top1_agreement", 0.7, 0.99, "top-1 agreement"),
    ],
)
def test_each_gate_passes_and_fails(gate, loose, tight, named, random):
    reference = random.normal(size=(200, 10))
    pairs = [(reference, noisy(reference, 20, random))]
    good, bad = judged(pairs, **{gate: loose}), judged(pairs, **{gate: tight})
    assert good.passed
    assert good.margin >= 0 > bad.margin
    assert named in bad.failures[0]


@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
def test_scores_zeroed_by_one_scale_with_the_boxes_fail_despite_a_high_cosine(layout, random):
    session = Session(ir.from_proto(models.detector()))
    outputs = [session.run({"images": random.random((1, 3, 64, 64), np.float32)}) for _ in range(3)]
    references = [output["detections"].transpose(layout) for output in outputs]
    verdict = judged([(reference, one_scale(reference)) for reference in references])
    assert verdict.outputs["out"].cosine > 0.9999
    assert not verdict.passed
    assert "channels 4-7" in verdict.failures[0]
    assert verdict.cosine < 0.1
    assert judged([(reference, reference.astype(np.float16)) for reference in references], "fp16").passed


@pytest.mark.parametrize("box_scale", [1, 640])
def test_a_sparse_objectness_channel_may_not_vanish(box_scale, random):
    reference = random.random((1, 2000, 85))
    reference[..., :4] *= box_scale
    reference[..., 4] = random.random(2000) < 0.005
    candidate = reference.copy()
    candidate[..., 4] = 0
    assert "channel 4" in judged([(reference, candidate)]).failures[0]


def test_dead_and_constant_channels_do_not_fail_a_good_engine(random):
    reference = random.normal(size=(2, 16, 8, 8)) * 3
    reference[:, :4] *= np.array([0, 1e-7, 1e-2, 0.1])[:, None, None]
    reference[:, 4] = 5
    assert judged([(reference, noisy(reference, 20, random))]).passed


@pytest.mark.parametrize("count", [1, 10, 20, 200])
def test_healthy_int8_logits_pass_by_default_however_few(count):
    for seed in range(10):
        random = np.random.default_rng(seed)
        references = random.normal(size=(count, 1, 1000)) * 2
        assert judged([(row, noisy(row, 20, random)) for row in references]).passed


def test_wrong_classes_fail_by_default_even_with_a_high_snr(random):
    references = random.normal(size=(40, 1, 10)) + 100
    verdict = judged([(row, row[:, ::-1]) for row in references])
    assert verdict.snr_db > 30
    assert "top-1 agreement" in verdict.failures[0]


def test_named_groups_have_their_own_gates(random):
    reference = random.random((1, 85, 22, 22))
    candidate = reference.copy()
    candidate[:, 0] = noisy(reference[:, 0], 15, random)

    def verdict(objectness):
        groups = {
            "objectness": objectness,
            "boxes": "1-4",
            "classes": {"channels": "5-84", "min_top1_agreement": 1},
        }
        return judged([(reference, candidate)], min_cosine=0.99, outputs={"out": {"groups": groups}})

    assert [failure.split(":")[0] for failure in verdict(0).failures] == ["out, objectness"]
    assert verdict({"channels": 0, "min_cosine": 0.9}).passed
    assert verdict(0).outputs["out"].groups["boxes"].cosine == 1


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"ouput": {}}, "the model's are 'out'"),
        ({"out": {"groups": {"scores": "4-10"}}}, "has 10 channels"),
        ({"out": {"channel_axis": 2}}, "no axis 2"),
        ({"out": {"function": "absent.py:check"}}, "does not exist"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(outputs, message):
    with pytest.raises(InputError, match=message):
        judged([(np.ones((1, 10)), np.ones((1, 10)))], outputs=outputs)


@pytest.mark.parametrize(
    "output",
    [{"groups": {"a": "4-1"}}, {"groups": {"a": [4, 1]}}, {"function": "x.py"}, {"function_only": True}],
)
def test_malformed_settings_are_refused(output):
    with pytest.raises(ValidationError):
        AccuracySettings(outputs={"out": output})


def test_defaults_yield_to_the_user_and_survive_a_round_trip():
    settings = AccuracySettings(min_cosine=0.9, max_top1_drop=0.1).with_defaults(FORMATS["int8"].gates)
    assert (settings.min_snr_db, settings.allow_for_chance) == (None, ("min_top1_agreement",))
    assert (
        AccuracySettings.model_validate(settings.model_dump()).with_defaults(FORMATS["int8"].gates)
        == settings
    )


def test_new_nan_fails_and_the_verdict_is_still_json():
    reference = np.float32([[1, -np.inf, 3, 4]])
    assert judged([(reference, reference)]).passed
    verdict = judged([(reference, np.float32([[np.nan, -np.inf, np.inf, 4]]))])
    assert "2 new inf or NaN" in verdict.failures[0]
    adapter = TypeAdapter(Verdict)
    assert adapter.validate_json(json.dumps(adapter.dump_python(verdict), allow_nan=False)) == verdict


def test_integers_and_booleans_are_judged_by_equality(random):
    classes = random.integers(20, size=(1, 40, 40))
    nearly = np.where(random.random(classes.shape) < 0.01, 19 - classes, classes)
    assert judged([(classes, nearly.astype(np.int32))], "fp16").passed
    assert "equal values" in judged([(classes > 9, classes > 4)]).failures[0]


def test_an_8_bit_picture_is_judged_by_its_noise(random):
    picture = random.integers(1, 255, (1, 3, 16, 16), np.uint8)
    assert judged([(picture, picture + 1)], "fp16").passed


def test_empty_scalar_zero_and_varying_outputs():
    pairs = [
        {
            "none": np.zeros((0, 4)),
            "one": np.array(2.0),
            "zero": np.zeros((1, 3)),
            "tokens": np.ones((1, n, 5)),
        }
        for n in (2, 9)
    ]
    verdict = judged([(pair, pair) for pair in pairs])
    assert verdict.passed
    assert verdict.notes == ("none: empty on every sample, so its values were not judged",)


def test_no_samples_a_wrong_shape_or_a_missing_output_never_pass():
    assert not judged([]).passed
    assert "shape [1, 3]" in judged([(np.ones((1, 4)), np.ones((1, 3)))]).failures[0]
    assert "no such output" in judged([(np.ones(4), {})]).failures[0]


def test_margin_and_noise_follow_the_error(random):
    reference = random.normal(size=(1, 4, 50, 50))
    error = random.normal(size=reference.shape) * 0.1
    once, twice = (judged([(reference, reference + error * times)]) for times in (1, 2))
    assert once.margin - twice.margin == pytest.approx(6.02, abs=0.01)
    assert twice.noise / once.noise == pytest.approx(4)


def test_labels_give_top1_and_its_drop():
    right, wrong = np.float32([[1, 0.99], [1, 0.99]]), np.float32([[0.99, 1], [0.99, 1]])
    pairs = [(right, right, (0, 0))] * 4 + [(right, wrong, (0, None)), (wrong, wrong, 0)]
    verdict = judged(pairs, max_top1_drop=0.05)
    assert (verdict.task.reference, verdict.task.candidate, verdict.task.samples) == (0.9, 0.8, 10)
    assert "fell from 90.0% to 80.0%" in verdict.failures[0]
    assert judged(pairs, max_top1_drop=0.1).passed
    assert "not applied" in judged([(right, right)], max_top1_drop=0.1).notes[0]


@pytest.mark.parametrize("top_k", [None, 50])
def test_rows_may_reorder_but_only_together(top_k, random):
    model = ir.from_proto(models.extractor(top_k, threshold=0.3))
    reference = Session(model).run({"image": random.random((1, 1, 32, 32), np.float32)})
    order = random.permutation(reference["scores"].shape[1])
    shuffled = {name: array[:, order].astype(np.float16) for name, array in reference.items()}
    unordered = reorderable_outputs(model)
    assert judged([(reference, shuffled)], "fp16", unordered).passed
    assert not judged([(reference, shuffled)], "fp16").passed
    assert not judged(
        [(reference, shuffled)], "fp16", unordered, outputs={"keypoints": {"unordered": False}}
    ).passed
    assert not judged(
        [(reference, shuffled | {"keypoints": reference["keypoints"]})], "fp16", unordered
    ).passed
    assert not judged([(reference, shuffled | {"scores": 0 * shuffled["scores"]})], "fp16", unordered).passed
    by_hand = {name: {"unordered": True} for name in reference}
    assert judged([(reference, shuffled)], "fp16", outputs=by_hand).passed


def test_rows_at_the_cut_off_may_differ_but_not_many(random):
    rows, unordered = random.random((200, 6)) * [640, 640, 640, 640, 1, 80], {"out": Rows("out", 0)}
    assert judged([(rows[:100], rows[100:0:-1]), (rows[:100], rows[:99])], "fp16", unordered).passed
    assert "partner" in judged([(rows[:100], rows[:60])], "fp16", unordered).failures[0]
    assert not judged([(rows[:100], rows[:0])], "fp16", unordered).passed
    assert not judged([(rows[:1], rows[:0])] * 10, "fp16", unordered).passed
    assert judged([(rows[:0], rows[:0])], "fp16", unordered).passed


def test_padding_rows_do_not_hide_lost_detections(random):
    boxes = np.zeros((1, 100, 4))
    boxes[0, :5] = random.random((5, 4)) * 640
    unordered = {"out": Rows("out", 1, batched=True)}
    assert judged([(boxes, boxes[:, ::-1])] * 10, unordered=unordered).passed
    assert not judged([(boxes, 0 * boxes)] * 10, unordered=unordered).passed


def test_very_many_rows_are_paired(random):
    hits = np.stack(np.nonzero(random.random((100, 100)) < 0.5))
    verdict = judged([(hits, hits[:, 3:])], "fp16", {"out": Rows("out", 1)})
    assert verdict.outputs["out"].matched_rows == 1 - 3 / hits.shape[1]


def test_a_users_function_adds_to_or_replaces_the_gates(tmp_path):
    file = tmp_path / "checks.py"
    file.write_text("def signs(a, b): return (a * b > 0).mean()\ndef fails(a, b): return 1 / 0\n")
    reference = np.float32([[1, -2, 3, 4]])
    scaled, flipped = [(reference, reference * 9)], [(reference, np.abs(reference))]
    signs = {"function": f"{file}:signs"}
    assert not judged(scaled, outputs={"out": signs}).passed
    assert judged(scaled, outputs={"out": signs | {"function_only": True}}).passed
    assert "scored 0.75" in judged(flipped, outputs={"out": signs | {"function_only": True}}).failures[0]
    with pytest.raises(InputError, match="raised ZeroDivisionError"):
        judged(scaled, outputs={"out": {"function": f"{file}:fails"}})
    settings = AccuracySettings(outputs={"out": signs})
    assert settings.files() == [file]
    assert tmp_path.name not in json.dumps(keyed(settings))


@pytest.mark.parametrize(
    ("mask", "passes"), [(-np.inf, True), (-65504, True), (np.nan, False), (np.inf, False), (1e4, False)]
)
def test_masked_scores_must_stay_masked(random, mask, passes):
    reference = random.standard_normal((4, 100), np.float32)
    candidate = reference.copy()
    reference[:, 50:], candidate[:, 50:] = -np.inf, mask
    assert judged([(reference, candidate)]).passed == passes


def test_a_reference_that_is_all_nan_proves_nothing():
    nothing = np.full((1, 4), np.nan, np.float32)
    assert "all NaN" in judged([(nothing, nothing)]).failures[0]
