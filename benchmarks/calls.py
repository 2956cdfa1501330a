"""How fast an engine can be called from Python, beside Polygraphy's TrtRunner on the same engine.

    python -m benchmarks.calls BATCH_1.engine [BATCH_32.engine] [--reference MODEL.onnx] [--quick]

The second file may be the first again, if its profiles reach 32. This imports only planforge's runtime,
so it also runs on a Jetson's Python 3.8. Every timed way of calling has its outputs checked against
Polygraphy's, and those against the FP32 model in ONNX Runtime if one is named.
With --quick, Polygraphy is not needed: streaming is compared with plain calls, and outputs with those of
an engine that uses no CUDA graph. The exit status is 1 if a target is missed.
"""

# Python 3.8 has no strict zip.
# ruff: noqa: B905
from __future__ import annotations

import argparse
import itertools
import os
import statistics
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from planforge.runtime.cuda.driver import open_gpu
from planforge.runtime.inference import queries
from planforge.runtime.inference.benchmark import benchmark
from planforge.runtime.inference.contexts import RECORD_AGAIN_AT
from planforge.runtime.inference.engine import Engine, open_executor
from planforge.runtime.tensorrt import compat
from planforge.runtime.tensorrt.header import read_header

ROUNDS = 5
LARGE_BATCH = 32


def make_feeds(engine, batch):
    """Two different queries, so that a stale result cannot pass for a fresh one."""
    (shapes,) = queries.shapes_to_time(engine.profiles, (), [batch])
    random = np.random.default_rng(0)
    return [
        {
            spec.name: (scale * random.standard_normal(shapes[spec.name])).astype(spec.dtype)
            for spec in engine.inputs
        }
        for scale in (1, 0.3)
    ]


def require_close(what, expected, actual, least_decibels):
    for name, wanted in expected.items():
        wanted = wanted.astype(np.float64)
        decibels = 10 * np.log10(np.sum(wanted**2) / (np.sum((wanted - actual[name]) ** 2) + 1e-30))
        if not decibels >= least_decibels:
            sys.exit(f"{what}: output {name} is wrong ({decibels:.1f} dB)")


def fp32_outputs(model, feed):
    import onnxruntime

    session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    rows = len(next(iter(feed.values())))
    runs = [
        session.run(None, {name: array[row : row + 1] for name, array in feed.items()}) for row in range(rows)
    ]
    return {
        output.name: np.concatenate([run[i] for run in runs])
        for i, output in enumerate(session.get_outputs())
    }


# Each way of calling is a function that runs `count` queries, the feeds in turn, and gives the last outputs.


def one_by_one(call, feeds):
    def run(count):
        for feed in itertools.islice(itertools.cycle(feeds), count):
            outputs = call(feed)
        return outputs

    return run


def streamed(engine, feeds):
    def run(count):
        for outputs in engine.stream(itertools.islice(itertools.cycle(feeds), count)):  # noqa: B007
            pass
        return outputs

    return run


def pin(engine, feed):
    pinned = engine.pinned_inputs({name: array.shape for name, array in feed.items()})
    for name, array in feed.items():
        pinned[name][...] = array
    return pinned


@contextmanager
def polygraphy(path):
    header = read_header(path)
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(header.runtime == "rtx"))
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    with TrtRunner(engine_from_bytes(path.read_bytes()[header.offset :])) as runner:
        yield runner.infer


@contextmanager
def floor(engine, feed):
    """Replay a CUDA graph and wait, with the data on the device."""
    with closing(open_executor(engine.plan, engine.device)) as executor:
        executor.loaded.specialize_eagerly()
        with executor:
            slot, stream, arrays = (
                executor.take_slot(),
                executor.contexts.stream,
                executor.inputs.take_inputs(feed),
            )
            context, no_targets = executor.context_for(arrays), [None] * len(engine.outputs)
            addresses = slot.upload(arrays, stream)
            addresses += [
                buffer.on_device(shape) for buffer, shape in zip(slot.outputs, context.output_shapes)
            ]
            addresses = tuple(addresses)

        def run(count):
            with executor:
                for buffer in slot.outputs:
                    executor.gpu.zero(buffer.pointer, buffer.capacity, stream)
                for _ in range(count):
                    context.run(addresses)
                    executor.gpu.synchronize(stream)
                results = slot.download(context.output_shapes, no_targets, stream)
                executor.gpu.synchronize(stream)
            return dict(zip(executor.outputs.names, results))

        yield run


def time_ways(path, batch, count, arguments):
    """Milliseconds per query: the median of several rounds, in each of which every way takes a turn."""
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(path))
        feeds = make_feeds(engine, batch)
        pinned = [pin(engine, feed) for feed in feeds]
        peer_name = "without CUDA graphs" if arguments.quick else "Polygraphy"
        peer = stack.enter_context(Engine(path, max_graphs=0) if arguments.quick else polygraphy(path))
        expected = {name: array.copy() for name, array in peer(feeds[1]).items()}
        if arguments.reference:
            require_close(peer_name, fp32_outputs(arguments.reference, feeds[1]), expected, 30)
        ways = {
            "floor": stack.enter_context(floor(engine, feeds[1])),
            peer_name: one_by_one(peer, feeds),
            "NumPy to NumPy": one_by_one(engine, feeds),
            "from pinned buffers": one_by_one(engine, pinned),
            "streamed from NumPy": streamed(engine, feeds),
            "streamed from pinned buffers": streamed(engine, pinned),
        }
        rounds = {name: [] for name in ways}
        for _, (name, run) in itertools.product(range(ROUNDS), ways.items()):
            run(10)
            started = time.perf_counter()
            outputs = run(count)
            rounds[name].append((time.perf_counter() - started) / count * 1000)
            require_close(name, expected, outputs, 45)
    medians = {name: statistics.median(times) for name, times in rounds.items()}
    for name, times in rounds.items():
        print(f"batch {batch:<3} {name:<30} {medians[name]:7.3f} ms  ({min(times):.3f} to {max(times):.3f})")
    return medians


def memory_growth(path, calls):
    """Bytes of resident host memory, and of device memory, gained over `calls` once the graph is final."""
    gpu = open_gpu(0)

    def used():
        with gpu:
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            return np.array([resident_pages * os.sysconf("SC_PAGE_SIZE"), -gpu.free_memory()])

    with Engine(path) as engine:
        run = one_by_one(engine, make_feeds(engine, 1))
        expected = run(max(RECORD_AGAIN_AT) + 2)
        before = used()
        outputs = run(calls + calls % 2)
        growth = used() - before
    require_close("after many calls", expected, outputs, 45)
    return growth


def findings(arguments):
    """What was measured, its target, and whether that is met."""
    times = {1: time_ways(arguments.batch_1, 1, 400, arguments)}
    if arguments.batch_32:
        count = 40 if arguments.quick else 100
        times[LARGE_BATCH] = time_ways(arguments.batch_32, LARGE_BATCH, count, arguments)
    for batch, ways in times.items():
        speedup = ways["NumPy to NumPy"] / ways["streamed from NumPy"]
        yield f"batch {batch}, streamed from NumPy: {speedup:.2f}x plain calls", "at least 1x", speedup >= 1
    if not arguments.quick:
        yield from against_polygraphy(times[1], times.get(LARGE_BATCH))
        yield from steadiness(arguments)


def against_polygraphy(small, large):
    ours = small["NumPy to NumPy"]
    speedup, overhead = small["Polygraphy"] / ours, ours / small["floor"]
    yield f"batch 1: {speedup:.2f}x Polygraphy", "at least 3.5x", speedup >= 3.5
    yield f"batch 1: {overhead:.2f}x the floor", "at most 1.4x", overhead <= 1.4
    if large:
        ours = large["streamed from pinned buffers"]
        speedup, overhead = large["Polygraphy"] / ours, ours / large["floor"]
        yield f"batch 32, streamed: {speedup:.2f}x Polygraphy", "at least 3x", speedup >= 3
        yield f"batch 32, streamed: {overhead:.2f}x the floor", "at most 1.2x", overhead <= 1.2


def steadiness(arguments):
    first, second = (benchmark(arguments.batch_1, batch_sizes=[1])[0].compute.p50 for _ in range(2))
    apart = abs(first / second - 1)
    yield (
        f"two benchmarks: medians {first:.4f} and {second:.4f} ms, {apart:.1%} apart",
        "at most 3%",
        apart <= 0.03,
    )
    if arguments.calls:
        host, device = memory_growth(arguments.batch_1, arguments.calls)
        found = f"{arguments.calls:,} calls: host memory {host:+,} bytes, device memory {device:+,}"
        yield found, "under a byte a call", host < arguments.calls and device <= 0


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("batch_1", type=Path)
    parser.add_argument("batch_32", type=Path, nargs="?")
    parser.add_argument("--reference", type=Path, help="the FP32 ONNX model; needs onnxruntime")
    parser.add_argument("--calls", type=int, default=100_000, help="for the memory test; 0 leaves it out")
    parser.add_argument("--quick", action="store_true", help="only streaming against plain calls")
    arguments = parser.parse_args()
    gpu, trt = open_gpu(0), compat.load(read_header(arguments.batch_1).runtime or "auto")
    print(f"{gpu.info.name}, {trt}, {gpu.binding}, Python {sys.version.split()[0]}")
    verdicts = []
    for found, target, met in findings(arguments):
        print(f"{'met   ' if met else 'MISSED'} {found} (target: {target})", flush=True)
        verdicts.append(met)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
