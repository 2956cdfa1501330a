import os
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest

from planforge.runtime.device import stamp
from planforge.runtime.errors import PlanforgeError, UnreachableError
from planforge.runtime.files import sha256
from planforge.runtime.worker import codec
from planforge.store.documents import Notes
from planforge.targets import devices
from planforge.targets.devices import last_known, observe
from planforge.targets.worker import Worker


@pytest.fixture
def notes(tmp_path):
    return Notes(tmp_path / "notes")


@pytest.fixture
def asked(monkeypatch):
    """The class names of the requests that workers get."""
    names, ask = [], Worker.ask
    monkeypatch.setattr(
        Worker, "ask", lambda w, request: names.append(type(request).__name__) or ask(w, request)
    )
    return names


def test_an_unchanged_local_device_starts_no_process_and_writes_nothing(local, notes, asked):
    assert last_known(notes, local()) is None
    first = observe(notes, local())
    written = [path.stat().st_ino for path in notes.folder.iterdir()]
    assert first.device.fingerprint.runtime == "rtx"
    assert observe(notes, local(retries=0)) == last_known(notes, local()) == first
    assert asked == ["Survey"]
    assert [path.stat().st_ino for path in notes.folder.iterdir()] == written
    assert last_known(notes, local(device=1)) is None


def test_a_later_look_renews_the_time_without_a_probe(local, notes, asked, monkeypatch):
    monkeypatch.setattr(devices, "SEEN_PRECISION", timedelta(0))
    first = observe(notes, local())
    assert observe(notes, local()).seen == last_known(notes, local()).seen > first.seen
    assert asked == ["Survey"]


def test_importing_opencv_is_no_change(local, notes, asked, monkeypatch):
    observe(notes, local())
    program = "import cv2, os; print(os.environ['LD_LIBRARY_PATH'], end='')"
    monkeypatch.setenv("LD_LIBRARY_PATH", subprocess.check_output([sys.executable, "-c", program], text=True))
    observe(notes, local())
    assert asked == ["Survey"]


def test_a_new_package_is_probed_for_and_an_unrelated_file_is_not(local, notes, asked, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    observe(notes, local())
    (tmp_path / "site/notes.txt").touch()
    observe(notes, local())
    assert len(asked) == 1
    (tmp_path / "site/tensorrt-10.3.0.dist-info").mkdir()
    observe(notes, local())
    assert len(asked) == 2


def test_the_libraries_that_tensorrt_loaded_are_watched(local):
    files = local().ask(stamp.Survey()).sources.files
    assert any("libtensorrt_rtx.so" in path for path in files)


def test_the_stamp_follows_the_system_the_libraries_and_the_environment(tmp_path, monkeypatch):
    release, library, gpus = tmp_path / "nv_tegra_release", tmp_path / "libnvinfer.so.8", tmp_path / "gpus"
    monkeypatch.setattr(stamp, "SYSTEM_TEXTS", (str(release),))
    monkeypatch.setattr(stamp, "GPU_FOLDERS", (str(gpus),))
    environment, stamps = {}, set()
    changes = [
        lambda: release.write_text("# R35 (release)"),
        lambda: release.write_text("# R36 (release)"),
        lambda: library.write_text("8.5"),
        lambda: library.write_text("8.5.2"),
        lambda: (gpus / "0000:01:00.0").mkdir(parents=True),
        lambda: environment.update(CUDA_VISIBLE_DEVICES="1"),
    ]
    for change in [*changes, lambda: environment.update(TERM="dumb")]:
        change()
        stamps.add(stamp.stamp(stamp.Dependencies((), (str(library),)), sys.executable, environment))
    assert len(stamps) == len(changes)


def test_files_on_the_device_are_hashed_and_remembered(anywhere, notes, asked, tmp_path):
    plugin = tmp_path / "volume.so"
    assert observe(notes, anywhere(), [str(plugin)]).files == {str(plugin): None}
    plugin.write_text("compiled")
    assert observe(notes, anywhere()).files == {str(plugin): sha256(plugin)}
    assert observe(notes, anywhere(), [str(plugin)]) == last_known(notes, anywhere())
    assert asked.count("Survey") == 2


def test_a_wrapper_script_is_run_to_see_what_it_picks(local, notes, asked, tmp_path):
    wrapper, choice = tmp_path / "python", tmp_path / "choice"
    wrapper.write_text(f'#!/bin/sh\nTRT_CHOICE=$(cat "{choice}") exec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    for text in ("a", "a", "b"):
        choice.write_text(text)
        observe(notes, local(python=str(wrapper)))
    assert asked.count("Survey") == 2


@pytest.mark.needs("sshd")
def test_a_device_that_is_down_stays_known(remote, sshd, notes):
    known = observe(notes, remote())
    sshd.change_host_key()
    with pytest.raises(UnreachableError):
        observe(notes, remote())
    assert last_known(notes, remote()) == known


def test_a_lost_gpu_is_an_error_until_it_is_accepted(local, notes, monkeypatch):
    worker = local(env={"CUDA_VISIBLE_DEVICES": ""})
    found = worker.ask(stamp.Survey())
    with_gpu = replace(found.device, fingerprint=replace(found.device.fingerprint, gpu="RTX 4090"))
    with monkeypatch.context() as earlier:
        earlier.setattr(Worker, "ask", lambda *_: replace(found, device=with_gpu))
        observe(notes, local())
    with pytest.raises(PlanforgeError, match=r"had a GPU \(RTX 4090\).*--forget-gpu"):
        observe(notes, worker)
    assert last_known(notes, local()).device == with_gpu
    assert observe(notes, worker, accept_loss=True).device == observe(notes, worker).device == found.device


def test_a_note_of_the_first_release_is_read_though_its_classes_have_moved(local, notes):
    known = observe(notes, local())
    note = notes.get("device-desk")
    note["device"] = codec.encode(known.device)
    note["sources"] = {"type": "stamp.Sources", "fields": note["sources"]}
    note["files"] = {"dict": [["/opt/libvolume.so", None]]}
    notes.put("device-desk", note)
    assert last_known(notes, local()) == replace(known, files={"/opt/libvolume.so": None})


@pytest.mark.parametrize("document", [[], {"device": {"type": "messages.Gone", "fields": {}}}])
def test_a_note_that_cannot_be_read_counts_as_none(local, notes, document):
    notes.put("device-desk", document)
    assert last_known(notes, local()) is None


def test_the_planner_pays_for_no_heavy_import():
    program = "import sys, planforge.targets.devices; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "onnx", "tensorrt_rtx", "dagster"} & set(modules)
