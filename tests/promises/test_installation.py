"""The package as users get it: a wheel or a git URL, installed and run away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.docs import ROOT
from tests.support.projects import Output, classifier_project

pytestmark = [pytest.mark.slow, pytest.mark.needs("git")]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PACKAGED = {"src/planforge": "planforge", "assets": "planforge/assets", "resources": "planforge/resources"}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", "assets", "resources"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "All",
        cwd=folder,
    )
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    (found,) = folder.glob("*.whl")
    return found


def test_the_wheel_holds_every_source_file_and_no_other_top_level_name(wheel, repository):
    tracked = run("git", "ls-files", cwd=repository).stdout.splitlines()
    expected = {
        packaged + name.removeprefix(source)
        for source, packaged in PACKAGED.items()
        for name in tracked
        if name.startswith(f"{source}/") and not (repository / name).is_symlink() and not name.endswith(".cu")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_runs_the_main_job(way, wheel, repository, tmp_path):
    """Its dependencies are this environment's, which spares the test a gigabyte of downloads."""
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    # A folder named in a .pth file is searched, but its own .pth files, as of an editable install, are not.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    source = wheel if way == "wheel" else f"git+{repository.as_uri()}"
    python = environment / "bin/python"
    run(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", source)
    options = {
        "cwd": tmp_path,
        "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    }
    imported = run(python, "-c", "import planforge.resources as r; print(r.__file__)", **options).stdout
    assert Path(imported.strip()).is_relative_to(packages)
    project = classifier_project(tmp_path / "project", variants=["int8"])
    done = run(environment / "bin/planforge", "build", "--json", "-p", project.file, **options)
    (engine,) = Output(0, done.stdout, "").engines.values()
    assert (engine["action"], engine["accuracy"]["verdict"]) == ("built", "pass")
