"""A step's key may never change: that makes users' engines stale. keys.txt holds those of keys.yaml."""

import shutil
import zipfile
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import create_model

from planforge.accuracy.settings import AccuracySettings
from planforge.datasets.settings import ImageSettings
from planforge.planning.planner import Planner
from planforge.precision.formats import KeepFp32
from planforge.project.loader import load_project
from planforge.project.specs import engine_specs
from planforge.runtime.messages import Abilities, Device, Fingerprint
from planforge.sources.devices import Devices
from planforge.steps.baseline import BaselineStep
from planforge.steps.core import keys
from planforge.steps.core.step import with_ancestors
from planforge.targets.devices import KnownDevice
from tests.support import models

HERE = Path(__file__).parent
ALL = ("fp32", "fp16", "bf16", "int8", "fp8")
DEVICES = {
    "rtx": (Fingerprint("rtx", "1.7.0.1"), Abilities(False, True, ALL, 22)),
    "jetpack5": (
        Fingerprint("tensorrt", "8.5.2.2", "11.4", "Xavier", "7.2", "Jetson Xavier NX", "35.4.1"),
        Abilities(True, False, ALL, 17, 2),
    ),
    "jetpack6": (
        Fingerprint("tensorrt", "10.3.0", "12.6", "Orin", "8.7", "Jetson AGX Orin", "36.4.0"),
        Abilities(True, True, ALL, 20, 2),
    ),
    "desktop": (
        Fingerprint("tensorrt", "10.16.1.11", "13.0", "RTX 4090", "8.9"),
        Abilities(True, True, ALL, 22),
    ),
}


def write_sources(folder):
    """The same bytes with any version of any library."""
    for name, model in (
        ("net", models.classifier()),
        ("tokens", models.token_classifier()),
        ("stereo", models.stereo()),
    ):
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) > 32:
                tensor.raw_data = bytes(len(tensor.raw_data))
        models.write_model(model, folder / f"{name}.onnx")
    files = ["net.cache", "volume.so", *(f"images/{index}.png" for index in range(12))]
    for name in (*files, "classes/cat/0.png", "classes/dog/0.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "checks.py").write_text("def same(reference, candidate):\n    return True\n")
    (folder / "arrays").mkdir()
    for index in range(3):
        np.save(array := BytesIO(), np.full((1, 3, 32, 32), index, np.float32))
        with zipfile.ZipFile(folder / "arrays" / f"{index}.npz", "w") as archive:
            for name in ("images", "left", "right"):
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), array.getvalue())


@pytest.fixture
def project_file(tmp_path, monkeypatch):
    write_sources(tmp_path)
    now = datetime.now(UTC)
    monkeypatch.setattr(
        Devices, "last_known", lambda _, target: KnownDevice(Device(*DEVICES[target], "3.10"), now)
    )
    return shutil.copy(HERE / "keys.yaml", tmp_path)


def key_lines(project_file):
    """Each step is taken to have made one file, named by its own key."""
    planner, found = Planner(load_project(project_file)), {}
    last = [step for spec in engine_specs(planner.project) for step in planner.engine_steps(spec)]
    for step in with_ancestors(*last, BaselineStep.of(planner.model("bare"))):
        found[step] = step.key(
            {role: SimpleNamespace(outputs={"file": found[need]}) for role, need in step.needs.items()}
        )
    return sorted({f"{step.slot}: {key[:16]}" for step, key in found.items()})


def test_every_key_is_the_one_on_record(project_file):
    assert key_lines(project_file) == (HERE / "keys.txt").read_text().splitlines()


@pytest.mark.parametrize("section", [AccuracySettings, ImageSettings, KeepFp32])
def test_a_new_setting_counts_only_away_from_its_default(section, monkeypatch):
    later = create_model("Later", __base__=section, novelty=(int | None, None))
    monkeypatch.setitem(keys._ALWAYS_WRITTEN, later, keys._ALWAYS_WRITTEN[section])
    assert keys.keyed(later()) == keys.keyed(section())
    assert keys.keyed(later(novelty=1)) == keys.keyed(section()) | {"novelty": 1}
