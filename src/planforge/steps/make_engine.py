"""Building an engine, and handing a built one back to the worker."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from planforge.lineage.revocations import Revocations
from planforge.precision.summary import Summary, engine_shares
from planforge.runtime.errors import BuildError, CrashError, ParseError
from planforge.runtime.messages import Build, Network, Plan, Typing
from planforge.steps import orders
from planforge.steps.work import StepContext, StepResult
from planforge.store.documents import typed
from planforge.store.manifest import CANDIDATE, Slot
from planforge.store.store import Store

_ROUTE_FAILURES = (BuildError, ParseError, CrashError)


def engine(work: StepContext, order: orders.BuildEngine) -> StepResult:
    """Under `typing: auto`, a graph that does not build is converted for the other typing and tried again."""
    try:
        return _build(work, order, "graph")
    except _ROUTE_FAILURES as error:
        first, other = ("strong", "weak") if typing_of(work).strong else ("weak", "strong")
        if other not in work.step.candidates:
            raise
        failure = f"With {first} typing: {error}"
    warnings = work.warn([f"{failure}\nSo {other} typing is used instead."])
    try:
        work.turn_to(other)
        return _build(work, order, CANDIDATE + other, warnings)
    except _ROUTE_FAILURES as error:
        raise type(error)(f"{failure}\nWith {other} typing: {error}") from None


def _build(
    work: StepContext, order: orders.BuildEngine, role: str, warnings: Sequence[str] = ()
) -> StepResult:
    graph, typing, earlier = work.parents[role], typing_of(work, role), _earlier_timing_cache(work)
    built = work.call(
        Build(
            Network(work.graph_of(role), order.profiles, order.plugins, order.custom_ops),
            typing,
            order.options,
            calibration_cache=work.made(role, "calibration_cache") if graph.facts["reads_cache"] else None,
            timing_cache=earlier,
        )
    )
    summary = typed(Summary, work.store.records.get(graph.details["summary"]))
    # A release must hold the very libraries that the engine was built with.
    plugins = {
        name: Path(shutil.copyfile(file.path, work.scratch / name)) for name, file in work.step.files.items()
    }
    facts = {
        "precision": graph.facts["precision"],
        "shares": engine_shares(summary, built.layers),
        "bytes": built.engine.stat().st_size,
        "build_seconds": round(built.seconds, 3),
        "warm": built.warm,
        "inputs": built.inputs,
        "outputs": built.outputs,
        "typing": "strong" if typing.strong else "weak",
        "warnings": [*warnings, *built.warnings],
    }
    return StepResult(
        outputs={"engine": built.engine, **plugins},
        facts=facts,
        details={"layers": built.layers},
        state={"timing_cache": built.timing_cache, "timing_cache_read": earlier if built.warm else None},
    )


def typing_of(work: StepContext, role: str = "graph") -> Typing:
    return typed(Typing, json.loads(work.made(role, "typing").read_bytes()))


def plan_of(work: StepContext, order: orders.Running, role: str = "engine") -> Plan:
    cache = work.parents[role].state.get("timing_cache")
    compiled = cache and order.device.runtime == "rtx" and work.store.holds(cache)
    return Plan(
        work.made(role, "engine"),
        order.plugins,
        runtime_cache=work.store.objects.path(cache) if cache and compiled else None,
        dla_core=order.dla_core if role == "engine" else None,
    )


def offer_timing_cache(store: Store, slot: Slot, cache: bytes) -> None:
    """Give an engine that this store has never built a cache from elsewhere to start from."""
    store.notes("offered").put(slot.note_name, store.objects.put_bytes(cache))


def _earlier_timing_cache(work: StepContext) -> Path | None:
    store, slot = work.store, work.step.slot
    if last := store.head(slot):
        if Revocations(store).spoil(last):  # its tactics may be what was wrong with it
            return None
        same_device = last.settings["device"] == work.step.settings["device"]
        digest = last.state.get("timing_cache") if same_device else None
    else:
        digest = store.notes("offered").read(slot.note_name, str)
    if digest and not store.holds(digest):
        work.warn(["the last timing cache is missing or damaged, so this build starts cold"])
        return None
    return store.objects.path(digest) if digest else None
