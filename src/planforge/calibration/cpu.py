"""Measuring activations with ONNX Runtime, one sample on each core."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from planforge.calibration.binning import Tally, load_loops
from planforge.calibration.stages import StagedModel
from planforge.calibration.statistics import Statistics
from planforge.datasets.loader import map_in_order, usable_cores
from planforge.runtime.progress import Reporter
from planforge.runtime.samples import Feed

_TASK = "Calibrating"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class CpuPass:
    """A pass that has measured its first sample, and so knows what the others will cost."""

    def __init__(self, model: ir.Model, first: Feed) -> None:
        self._model = StagedModel(model, first)
        self._tally = Tally()
        self._threads = min(usable_cores(), max(_room_for_activations() // max(self._model.peak_bytes, 1), 1))
        load_loops()  # which is no part of what a sample costs
        started = time.perf_counter()
        self._observe(first)
        self.seconds_per_sample = (time.perf_counter() - started) / self._threads

    def finish(self, others: Iterable[Feed], expected: int, reporter: Reporter) -> Statistics:
        done = 1
        for _ in map_in_order(self._observe, others, self._threads):
            reporter.progress(_TASK, done, expected if done < expected else None)
            done += 1
        reporter.progress(_TASK, done, done)
        return Statistics(self._tally.histograms(), done, "the CPU")

    def _observe(self, feed: Feed) -> None:
        for stage in self._model.tensors(feed):
            self._tally.add(stage)
            del stage  # or two stages would be in memory at once


def _room_for_activations() -> int:
    """An eighth of the memory, which leaves room for ONNX Runtime's copies and for other jobs."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory // 8
