"""A reason tells what the user did to a dataset, however far that moved the samples that are picked."""

import pytest

from planforge.planning.sample_changes import changed_samples
from planforge.store.documents import plain
from tests.support import models
from tests.support.projects import classifier_project

MOVED = ", so its selection changed"


def selection(folder, **how):
    return folder.planner().sources.dataset("photos", **how)


def configure(folder, **settings):
    folder.content["datasets"]["photos"] |= settings
    folder.save()


def add(folder, name="0000a.png"):
    (folder.path / "images" / name).write_bytes(name.encode())


def remove(folder):
    (folder.path / "images" / "0000.png").unlink()


def rename(folder):
    (folder.path / "images" / "0000.png").rename(folder.path / "images" / "last.png")


def test_status_says_that_the_folder_gained_one_picture(tmp_path):
    folder = classifier_project(tmp_path, variants=["int8"])
    configure(folder, samples=8)
    folder.build()
    (picture,) = models.write_images(tmp_path / "new", 1, seed=1).iterdir()
    picture.rename(tmp_path / "images" / "0000a.png")
    assert folder.run("status", "--json").engines["net/int8/desktop"]["reasons"] == [
        f"dataset photos: it gained 1 file (12 to 13){MOVED}"
    ]


@pytest.mark.parametrize(
    ("samples", "part", "change", "told"),
    [
        (8, "all", remove, f"it lost 1 file (12 to 11){MOVED}"),
        (8, "all", rename, f"files were renamed or replaced{MOVED}"),
        (8, "all", lambda folder: configure(folder, samples=5), f"`samples` changed from 8 to 5{MOVED}"),
        (
            500,
            "all",
            lambda folder: configure(folder, share=[0, 0.5]),
            f"`share` changed from unset to [0.0, 0.5]{MOVED}",
        ),
        (
            8,
            "all",
            lambda folder: (add(folder), add(folder, "0000.png")),
            f"it gained 1 file (12 to 13){MOVED}; 1 file changed",
        ),
        (500, "kept", add, f"it gained 1 file (12 to 13){MOVED}"),
        (500, "held_out", lambda folder: add(folder, "last.png"), f"it gained 1 file (12 to 13){MOVED}"),
        (500, "all", lambda folder: (add(folder), remove(folder)), "1 file added, 1 file removed"),
    ],
)
def test_the_reason_is_the_change_that_was_made(project, samples, part, change, told):
    configure(project, samples=samples)
    old = plain(selection(project, part=part).listing)
    change(project)
    assert list(changed_samples(old, selection(project, part=part))) == [f"dataset photos: {told}"]


def test_label_files_that_follow_the_picks_are_not_changed_labels(project):
    add(project)
    (project.path / "labels").mkdir()
    for picture in (project.path / "images").iterdir():
        (project.path / "labels" / f"{picture.stem}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    configure(project, samples=8, labels="labels")
    old = plain(selection(project, labelled=True).listing)
    remove(project)
    assert list(changed_samples(old, selection(project, labelled=True))) == [
        f"dataset photos: it lost 1 file (13 to 12){MOVED}"
    ]


def test_an_older_stores_listing_speaks_only_of_the_selection(project):
    configure(project, samples=8)
    old = plain(selection(project).listing)
    del old["pool"]
    assert list(changed_samples(old, selection(project))) == []
    add(project)
    assert list(changed_samples(old, selection(project))) == [
        "dataset photos: its selection changed (4 samples newly picked, 4 no longer picked)"
    ]
