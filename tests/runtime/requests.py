"""Small networks, and a shorthand for asking things of a runtime, in this process or through a worker."""

import itertools
from dataclasses import replace

import onnxruntime

from planforge.runtime.messages import (
    Build,
    BuilderOptions,
    Calibrate,
    Graph,
    Infer,
    Job,
    Network,
    Plan,
    Probe,
    ShapeRange,
    Typing,
)
from planforge.runtime.progress import Reporter
from planforge.runtime.samples import read_samples, write_samples
from tests.support.models import FLOAT, INT64, Builder, write_model


def ranged(least, best, most, **trailing):
    """A profile over the first dimension."""
    return {name: ShapeRange((least, *rest), (best, *rest), (most, *rest)) for name, rest in trailing.items()}


AFFINE_PROFILES = (ranged(1, 1, 4, x=[4], ids=[]), ranged(5, 16, 64, x=[4], ids=[]))


def affine():
    """x [batch, 4], ids [batch] (INT64) -> y = 2x + ids, total = the sum of each row."""
    net = Builder()
    x, ids = net.input("x", ["batch", 4]), net.input("ids", ["batch"], INT64)
    column = net.op("Unsqueeze", net.op("Cast", ids, to=FLOAT, name="cast"), [1])
    net.op("Add", net.op("Mul", x, 2.0, name="double"), column, name="add", out="y")
    net.op("ReduceSum", x, [1], keepdims=0, name="sum", out="total")
    return net.model(y=["batch", 4], total=["batch"])


def positives():
    """x [8] -> where [1, count]: the places of its positive values."""
    net = Builder()
    net.op("NonZero", net.op("Greater", net.input("x", [8]), 0.0), name="hits", out="where")
    return net.model(where=([1, "count"], INT64))


def convolution(batch=1):
    """images [batch, 16, 8, 8] -> y, through `conv` and `relu`."""
    net = Builder()
    net.op(
        "Relu", net.conv(net.input("images", [batch, 16, 8, 8]), 16, 16, name="conv"), name="relu", out="y"
    )
    return net.model(y=[batch, 16, 8, 8])


def reference(model, feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


class Recorder(Reporter):
    def __init__(self):
        self.lines, self.steps = [], []

    def log(self, level, message):
        self.lines.append((level, message))

    def progress(self, task, done, total):
        self.steps.append((task, done, total))


class Bench:
    """`call(request, out)` is `Worker.call`, or by default the handler itself."""

    def __init__(self, folder, runtime="auto", call=None, options=None):
        self.folder, self.reporter, self.options = folder, Recorder(), options or BuilderOptions()
        self._call = call or (lambda request, out: request.run(Job(runtime, 0, out, self.reporter)))
        self._numbers = itertools.count()
        self._device = None

    def path(self, suffix=""):
        return self.folder / f"{next(self._numbers)}{suffix}"

    def ask(self, request):
        return self._call(request, self.path())

    @property
    def device(self):
        self._device = self._device or self.ask(Probe())
        return self._device

    def network(self, model, profiles=(), **rest):
        write_model(model, path := self.path(".onnx"))
        return Network(Graph(path), profiles, **rest)

    def samples(self, feeds):
        write_samples(path := self.path(".samples"), feeds)
        return path

    def build(
        self, network, typing=None, calibration_cache=None, timing_cache=None, more_caches=(), **options
    ):
        typing = typing or Typing(strong=not self.device.abilities.weak_typing)
        return self.ask(
            Build(
                network,
                typing,
                replace(self.options, **options),
                calibration_cache,
                timing_cache,
                more_caches,
            )
        )

    def calibrate(self, network, samples):
        return self.ask(Calibrate(network, samples, self.options))

    def infer(self, built, feeds, plugins=()):
        plan = Plan(built.engine, plugins, built.timing_cache)
        return list(read_samples(self.ask(Infer(plan, self.samples(feeds)))))
