"""Results such as a GPU would give, committed into a store in place of those that say there is none."""

import json
from dataclasses import replace

from planforge.precision.summary import Lift
from planforge.reports.table import update_table
from planforge.runtime.messages import Latency, Measurement
from planforge.steps.convert import ConvertStep
from planforge.steps.registry import STEPS
from planforge.store.documents import plain
from planforge.store.manifest import timestamp
from tests.support.detectors import detector_project
from tests.support.projects import classifier_project

HOSTILE = "=1+1 $\\frac{$ <img src=x onerror=alert(1)></svg><script>alert(2)</script> \"'&amp; ![x](y)"


def latency(p50, spread=0.005):
    tail = [p50 * (1 + spread * factor) for factor in (1, 1.5, 3, 6)]
    return Latency(p50 * (1 - spread), p50, p50 * spread, p50, *tail)


def measurement(p50, spread=0.005, batch=1, **changes):
    usual = Measurement(
        shapes={"images": (batch, 3, 32, 32)},
        compute=latency(p50, spread),
        end_to_end=latency(p50 * 1.25, spread),
        throughput=1000 / p50,
        iterations=1000,
        unstable=False,
        method="CUDA events, CUDA graph, pinned copies, 2 in flight, 0.2 s warm-up",
        data="samples",
        load_seconds=0.25,
        device_memory=3 << 20,
        gpu="Test GPU",
        sm_clock_mhz=1300,
        memory_clock_mhz=3200,
        power_mode="MAXN",
        slowest_layers={"stem": p50 / 2, "head": p50 / 4},
    )
    return replace(usual, **changes)


def restate(folder, engine, kind, details=None, **facts):
    """Make a step's result say something else, as if it had just been made again."""
    store, made = folder.planner().store, folder.statuses()[engine].current[STEPS[kind]]
    recorded = {role: store.records.put(detail) for role, detail in (details or {}).items()}
    remade = replace(
        made, facts=made.facts | plain(facts), details=made.details | recorded, created=timestamp()
    )
    store.commit(remade)
    store.set_head(
        remade.slot._replace(**dict(zip(("model", "variant", "target"), engine.split("/"), strict=True))),
        remade,
    )


def timed(folder, engine, *measurements):
    restate(folder, engine, "benchmark", measurements=measurements, reason=None)


def tabulate(folder):
    return update_table(folder.planner())


def with_hostile_names(folder):
    """A regression of net/int8 whose tensor, layers, nodes and GPU are named to do harm."""
    engine, names = "net/int8/desktop", {"gpu": HOSTILE, "slowest_layers": {HOSTILE: 0.1}}
    summary = folder.planner().store.records.get(
        folder.statuses()[engine].current[ConvertStep].details["summary"]
    )
    lifted = [Lift(HOSTILE, "Conv", "fp16", HOSTILE, 0.25)]
    restate(folder, engine, "graph", {"summary": summary | {"lifted": lifted}}, lifted=1)
    restate(folder, engine, "accuracy", verdict="fail", failures=[f"{HOSTILE} \x1b[2J"])
    for p50 in (1.0, 2.0):
        shapes = ({"images": (1, 3, 32, 32), name: (1,)} for name in (HOSTILE, "<b>$\\x{$"))
        timed(folder, engine, *(measurement(p50, shapes=each, **names) for each in shapes))
        tabulate(folder)
    return folder


def detectors_with_losses(path):
    """`net` is judged on labels and `bare` by an estimate. INT8 ruins both. One class has a hostile name."""
    folder = detector_project(path, ("fp16", "int8"), fragile=True, names=(HOSTILE, "green", "blue"))
    labels = json.loads((path / "val.json").read_text())
    labels["categories"][0]["name"] = HOSTILE
    (path / "val.json").write_text(json.dumps(labels))
    net = folder.content["models"]["net"]
    net["accuracy"] = {"fallback": "none"}
    folder.content["datasets"]["bare"] = {"path": "val"}
    folder.content["models"]["bare"] = net | {"validation": {"dataset": "bare"}, "variants": ["int8"]}
    folder.save()
    folder.build()
    return folder


def crowded_project(path):
    """Long names, two targets, and engines so alike that their points almost meet."""
    targets = ("desktop", "jetson_orin_nano_8gb_warehouse_north")
    folder = classifier_project(path, ("fp32", "fp16", "int8"), targets)
    net = folder.content["models"].pop("net")
    net["variants"] = {name: {"precision": name} for name in net["variants"]}
    net["variants"]["int8_entropy_per_channel_all_layers"] = {"precision": "int8"}
    names = ("warehouse_pallet_and_forklift_detector_yolov8n_640_retrained_v12", "dock_door_state_classifier")
    folder.content["models"] = dict.fromkeys(names, net)
    for target in folder.content["targets"].values():
        target["accept_simulated"] = True
    folder.save()
    folder.build()
    engines = list(folder.statuses())
    # Engines of the same bytes share their results, so the last to be restated speaks for them all.
    for slowdown in (1, 1.2):
        for index, engine in enumerate(engines[:6]):
            p50 = slowdown * (1 - index / 100)
            timed(folder, engine, measurement(p50), measurement(6 * p50, batch=8))
        tabulate(folder)
    return folder
