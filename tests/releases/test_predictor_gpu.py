"""A release built on a real GPU, and opened by `Predictor` in the target's own Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.detectors import CLASSES, SIDE, write_squares
from tests.support.frames import deployed, edited, squares
from tests.support.gpus import gpu_target  # noqa: F401

SOURCE = Path(__file__).parents[2] / "src"
PREDICT = """
import json, sys, cv2, planforge
with planforge.Predictor(sys.argv[1]) as detect:
    found = detect([cv2.imread(file) for file in sys.argv[2:]])
print(json.dumps([sorted(zip(each.names, each.boxes.round().tolist())) for each in found]))
"""


def test_frames_give_boxes(gpu_target, tmp_path):  # noqa: F811
    section = gpu_target.section
    python = section.get("python") or sys.executable
    env = os.environ | section.get("env", {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), env.get("PYTHONPATH")]))
    if section.get("ssh") or subprocess.run([python, "-c", "import cv2"], env=env).returncode:
        pytest.skip("needs the target's Python on this host, with OpenCV")
    folder = squares(tmp_path / "p")
    folder.content["targets"]["desktop"] = section | {"deploy_to": "deployed"}
    release = deployed(edited(folder, calibration=None, accuracy={"fallback": "none"}))
    listed = write_squares(tmp_path / "new", 5, seed=5)

    files = [tmp_path / "new" / name for name in listed]
    finished = subprocess.run(
        [python, "-c", PREDICT, release, *files], env=env, capture_output=True, text=True
    )

    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout.splitlines()[-1]) == [
        sorted([CLASSES[colour], [x, y, x + SIDE, y + SIDE]] for colour, x, y in each)
        for each in listed.values()
    ]
