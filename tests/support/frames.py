"""Projects whose engines take pixels or give boxes, and whose releases `Predictor` can open."""

import numpy as np

from planforge.runtime.messages import Job
from planforge.targets.worker import Worker
from tests.support.detectors import detector_project
from tests.support.models import Builder
from tests.support.shipping import live, ship, shippable


def in_this_process(monkeypatch):
    """Runs a worker's requests here, where the stand-in TensorRT is."""
    monkeypatch.setattr(Worker, "call", lambda worker, request, out: request.run(Job("tensorrt", 0, out)))


def squares(path, pixels=True, boxes=True, variant="fp16", **model):
    folder = shippable(detector_project(path, [variant], photos=6, **model))
    return edited(
        folder,
        task={"type": "detect", "in_engine": boxes},
        inputs={"images": {"image": {"resize": "letterbox", "in_engine": pixels}}},
        benchmark={"seconds": 0.001},
    )


def edited(folder, **settings):
    net = folder.content["models"]["net"] | settings
    folder.content["models"]["net"] = {key: value for key, value in net.items() if value is not None}
    folder.save()
    return folder


def passed(folder):
    """The status of its only engine, once built."""
    (result,) = folder.build().values()
    assert result.status.verdict == "pass", result
    return result.status


def deployed(folder, **request):
    passed(folder)
    ship(folder, **request)
    return live(folder)


def colours(pooled, batch="batch"):
    """images [batch, 3, 16, 16] -> scores for red, green and blue: of each pixel, or `pooled` over them."""
    net = Builder()
    x = net.input("images", [batch, 3, 16, 16])
    x = net.op("Flatten", net.op("GlobalAveragePool", x)) if pooled else x
    net.op("Mul", x, np.float32(8), out="scores")
    return net.model(scores=[batch, 3] if pooled else [batch, 3, 16, 16])
