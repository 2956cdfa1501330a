"""A setting takes effect, or the user hears why not."""

import numpy as np
import pytest

from planforge.project.loader import load_project
from planforge.runtime.errors import InputError
from planforge.steps.accuracy import AccuracyStep
from tests.support import models
from tests.support.projects import Folder, planforge


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ({"calibration": {"dataset": "photos", "percentile": 90}}, "add `method: percentile`"),
        ({"accuracy": {"outputs": {"logits": {"min_score": 5}}}}, "needs a `function`"),
        ({"variants": {"fp16": {"quantization": "cache"}}}, "applies to INT8 and FP8"),
    ],
)
def test_a_key_that_nothing_reads_is_refused(project, section, said):
    project.content["models"]["net"] |= section
    project.save()
    with pytest.raises(InputError, match=said):
        load_project(project.file)


def test_a_target_cannot_scale_its_pixels_apart_from_the_calibration(built):
    built.content["models"]["net"]["overrides"] = {"desktop": {"inputs": {"images": {"image": {"scale": 1}}}}}
    built.save()
    assert "share one calibration" in built.statuses()["net/int8/desktop"].failure.message


def test_an_override_may_spell_out_the_same_preprocessing(built):
    image = {"mean": [0, 0, 0], "std": [1, 1, 1]}
    built.content["models"]["net"]["overrides"] = {"desktop": {"inputs": {"images": {"image": image}}}}
    built.save()
    assert built.statuses()["net/int8/desktop"].failure is None


def test_an_overrides_profiles_win_over_the_models_shape(built):
    built.write_model(models.classifier(batch="N"))
    built.content["models"]["net"] |= {
        "inputs": {"images": {"shape": [1, 3, 64, 64]}},
        "overrides": {"desktop": {"profiles": [{"N": [1, 4, 8]}]}},
    }
    built.save()
    graph = built.statuses()["net/fp32/desktop"].steps[0]
    assert graph.config.profiles[0]["images"].max == (8, 3, 64, 64)


def test_a_miss_says_why_no_layer_was_lifted(built):
    assert built.run("export", "net", "--format", "cache", "--out", built.path).status == 0
    built.content["models"]["net"] |= {
        "calibration": {"cache": "net.calibration.cache"},
        "accuracy": {"min_snr_db": 90},
    }
    built.save()
    facts = built.build(variants=["int8"])["net/int8/desktop"].status.current[AccuracyStep].facts
    assert "No layers were searched for" in facts["warnings"][-1]
    assert "No layers were searched for" in built.run("status").stdout


def test_expected_outputs_count_by_their_pairing_and_say_what_they_lack(tmp_path):
    section = {
        "onnx": "net.onnx",
        "variants": "fp32",
        "validation": {"dataset": "data", "outputs": "expected"},
    }
    folder, net = (
        Folder(tmp_path, {"datasets": {"data": "data"}, "models": {"net": section}}),
        models.Builder(),
    )
    net.op("Neg", net.op("Neg", net.input("x", [1, 4]), out="b"), out="a")
    folder.write_model(net.model(a=[1, 4], b=[1, 4]))
    for name in ("data", "expected"):
        (tmp_path / name).mkdir()
    for order, verdict in (((0, 1), "pass"), ((1, 0), "fail")):
        for index, place in enumerate(order):
            np.savez(tmp_path / f"data/{index}.npz", x=np.eye(2, 4, dtype=np.float32)[index])
            np.savez(tmp_path / f"expected/{place}.npz", a=np.eye(2, 4, dtype=np.float32)[index])
        (result,) = folder.build().values()
        assert result.status.verdict == verdict
    assert result.status.current[AccuracyStep].facts["warnings"][0].startswith("b: not judged")


def test_init_refuses_pictures_for_a_model_that_takes_none(tmp_path):
    model = models.write_model(models.token_classifier(), tmp_path / "ner.onnx")
    output = planforge("init", model, "--images", models.write_images(tmp_path / "images", 2), "-p", tmp_path)
    assert (output.status, "use .npz files" in output.stderr) == (2, True)
