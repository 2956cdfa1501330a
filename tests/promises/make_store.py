"""Writes small projects with well-used stores, which every later version must open.

    python -m tests.promises.make_store

Run it once for each version that stores something new, and never again for an old one.
"""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from planforge import __version__
from planforge.store.store import FORMAT
from tests.reports.timings import measurement, tabulate, timed
from tests.support import models, shipping
from tests.support.detectors import detector_project
from tests.support.projects import classifier_project

STORES = Path(__file__).with_name("stores")


def use(project):
    """Deploy a model and then its successor, revoke an image that only the successor saw, and roll back."""
    for seed in (0, 1):
        shipping.retrain(project, seed)
        timed(project, "net/int8/desktop", measurement(1.0 + seed))
        tabulate(project)
        shipping.ship(project)
        if seed == 0:
            shutil.copytree(shipping.live(project), project.path / "first")
            models.write_images(project.path / "images" / "new", 1, seed=7)
    shutil.copytree(shipping.live(project), project.path / "second")
    (image,) = (project.path / "images" / "new").iterdir()
    assert project.run("revoke", image, "--reason", "consent withdrawn").status == 0
    shipping.back(project)
    shutil.rmtree(image.parent)
    project.write_model(models.classifier(seed=0))


def without_caches(member):
    """They hold this computer's paths, and are found out again."""
    member.uname = member.gname = ""
    return None if {"cache", "devices"} & set(Path(member.name).parts) else member


def classifier(path):
    """It shares its store through the folder `remote`, beside it."""
    project = shipping.shippable(classifier_project(path, variants=["int8"]))
    project.content["models"]["net"]["validation"] = {"dataset": "photos"}
    project.content["remote"] = "../remote"
    project.save()
    path.with_name("remote").mkdir()
    assert project.run("push").status == 0
    use(project)
    assert project.run("push").status == 0


def detector(path):
    """It takes pixels and gives boxes, was chosen by `precision: auto`, is scored on labels, and is live."""
    project = shipping.shippable(detector_project(path))
    project.content["models"]["net"] |= {
        "task": {"type": "detect", "in_engine": True},
        "inputs": {"images": {"image": {"resize": "letterbox", "in_engine": True}}},
        "variants": {"best": {"precision": "auto"}},
    }
    project.save()
    project.build()
    shipping.ship(project)


def main():
    os.environ["LOGNAME"] = "builder"
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", return_value="bench"):
        classifier(Path(scratch, "project"))
        detector(Path(scratch, "detector"))
        with tarfile.open(STORES / f"format-{FORMAT}-{__version__}.tar.xz", "x:xz") as archive:
            for name in ("project", "remote", "detector"):
                archive.add(Path(scratch, name), name, filter=without_caches)


if __name__ == "__main__":
    main()
