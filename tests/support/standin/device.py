"""A GPU made of host memory. Queued work runs only when it is waited for, so a missing wait shows."""

import ctypes
import itertools
import threading
from collections import deque
from dataclasses import dataclass, field

import numpy as np

COPY_MS, COMPUTE_MS = 0.25, 2.0


@dataclass(eq=False)
class Stream:
    work: deque = field(default_factory=deque)
    clock: float = 0.0
    recording: list | None = None


@dataclass(eq=False)
class Event:
    timed: bool
    stream: Stream | None = None
    stamp: list = field(default_factory=list)  # filled when the stream gets to the latest record


class Device:
    name, capability, cuda, count = "Orin", (8, 7), 12060, 2
    free_memory = 8 << 30

    def __init__(self):
        self.memory, self.pinned, self.streams, self.events, self.graphs = {}, {}, {}, set(), {}
        self.uploaded_from, self.replays, self.limit = [], 0, 1 << 30
        self._handles = itertools.count(1 << 40)
        self._thread = threading.local()

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self._thread).setdefault("contexts", [])

    def held(self):
        kinds = ("memory", "pinned", "streams", "events", "graphs")
        return {kind: len(getattr(self, kind)) for kind in kinds if getattr(self, kind)}

    def require_context(self):
        assert self.contexts, "no CUDA context is current in this thread"

    def allocate(self, size, pool):
        self.require_context()
        assert size > 0
        if size > self.limit:
            raise MemoryError
        block = np.full(size + 256, 0xAB, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        pool[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address, pool):
        self.require_context()
        del pool[address]

    def view(self, pointer, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert size <= self.memory[pointer].size, "out of bounds on the device"
        return self.memory[pointer][:size].view(dtype).reshape(shape)

    def create_stream(self):
        self.require_context()
        handle = next(self._handles)
        self.streams[handle] = Stream()
        return handle

    def queue(self, handle, work, milliseconds=0.0):
        self.require_context()
        stream = self.streams[handle]
        (stream.work if stream.recording is None else stream.recording).append((work, milliseconds))

    def upload(self, pointer, address, size, handle):
        self.uploaded_from.append(address)
        self.queue(
            handle,
            lambda: ctypes.memmove(self.view(pointer, size, np.uint8).ctypes.data, address, size),
            COPY_MS,
        )

    def download(self, address, pointer, size, handle):
        self.queue(
            handle,
            lambda: ctypes.memmove(address, self.view(pointer, size, np.uint8).ctypes.data, size),
            COPY_MS,
        )

    def run(self, stream, until=()):
        while stream.work and not until:
            work, milliseconds = stream.work.popleft()
            work()
            stream.clock += milliseconds

    def synchronize(self, handle=None):
        """A stream, or with none, the whole context."""
        self.require_context()
        for stream in [self.streams[handle]] if handle in self.streams else list(self.streams.values()):
            assert stream.recording is None
            self.run(stream)

    def create_event(self, timed):
        self.require_context()
        self.events.add(event := Event(timed))
        return event

    def record(self, event, handle):
        stream, stamp = event.stream, event.stamp = self.streams[handle], []
        self.queue(handle, lambda: stamp.append(stream.clock))

    def follow(self, event, handle):
        source, stamp = event.stream, event.stamp
        self.queue(handle, lambda: self.run(source, stamp))

    def wait(self, event):
        self.require_context()
        self.run(event.stream, event.stamp)

    def elapsed(self, start, end):
        assert start.timed
        assert end.timed
        return end.stamp[0] - start.stamp[0]

    def add_graph(self, recording):
        handle = next(self._handles)
        self.graphs[handle] = recording
        return handle

    def replay(self, graph, handle):
        self.replays += 1
        for step in self.graphs[graph]:
            self.queue(handle, *step)
