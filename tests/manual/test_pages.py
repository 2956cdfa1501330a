"""The manual's examples. test_workloads.py runs the recipes, and tests/automation the fleet's set-up."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml

from planforge.cli.main import app
from planforge.project.loader import load_project
from tests.manual.commands import run
from tests.support import models
from tests.support.docs import PAGES, ROOT, blocks
from tests.support.projects import Folder, planforge
from tests.support.shipping import retrain, ship
from tests.support.sshd import sshd  # noqa: F401


def everywhere(language):
    return [
        pytest.param(block, id=f"{block.page}: {block.section}")
        for page in PAGES
        for block in blocks(page.name, language)
    ]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_a_project(content):
    """Put a section that a page shows alone into the rest of a project file."""
    if "outputs" in content:
        content = {"variants": {"fp16": {"accuracy": content}}}
    if "variants" in content:
        model = {"onnx": "net.onnx", "calibration": {"dataset": "street"}, **content}
        return {"datasets": {"street": "images"}, "models": {"net": model}}
    released = [name for release in content.get("releases", {}).values() for name in release["models"]]
    needed = {
        "targets": {"desktop": {}, "orin": {}},
        "models": dict.fromkeys(released or ["net"], "net.onnx"),
    }
    return needed | content


def is_not_ours(block):
    """Dagster's and CI's own files. tests/automation, tests/assets and test_ci.py run these."""
    return block.page in ("fleet.md", "ci.md") or block.text.startswith(("resources:", "type:"))


@pytest.mark.parametrize("block", [each for each in everywhere("yaml") if not is_not_ours(each.values[0])])
def test_every_project_file_loads(block):
    content = as_a_project(yaml.safe_load(block.text))
    assert load_project(Folder(Path.cwd(), content).file).models.keys() == content["models"].keys()


@pytest.mark.parametrize("block", [each for each in everywhere("sh") if each.values[0].commands])
def test_every_command_parses(block):
    for name, *arguments in block.commands:
        assert typer.main.get_command(app).commands[name].make_context(name, arguments).args == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    wanted = [f"(docs/{page.name})" for page in PAGES[1:]] + ["(CONTRIBUTING.md)"]
    assert [each for each in wanted if each not in PAGES[0].read_text()] == []


def test_the_contributors_guide_lists_every_package_and_names_only_real_files():
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    packages = [f"`{path.parent.name}`" for path in (ROOT / "src/planforge").glob("*/__init__.py")]
    assert [each for each in packages if each not in guide] == []
    files = [name for name in re.findall(r"`([a-z_]+/[a-z_/]+\.py)`", guide) if not name.startswith("tests/")]
    assert files
    assert [name for name in files if not (ROOT / "src/planforge" / name).is_file()] == []


def test_no_class_name_is_defined_twice():
    files = [file for top in ("src", "assets", "resources") for file in (ROOT / top).rglob("*.py")]
    sources = [file.read_text() for file in {file.resolve() for file in files}]
    names = Counter(
        name for text in sources for name in re.findall(r"^ *class (\w+)[(:]", text, re.MULTILINE)
    )
    assert names["Engine"]
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(("page", "section"), [("README.md", "Your own model"), ("building.md", "Building")])
def test_a_first_build(page, section):
    models.write_model(models.classifier(), "net.onnx")
    models.write_images("images", 12)
    run(page, section)
    assert {engine["state"] for engine in planforge("status", "--json").json["engines"]} == {"fresh"}


@pytest.fixture
def detector(built):
    """The manual's detector, live on `orin`, which is this machine."""
    built.content["targets"] = {"orin": {"runtime": "rtx", "deploy_to": "deployed", "accept_simulated": True}}
    built.content["models"]["net"]["variants"] = ["int8"]
    built.content["releases"] = {"detector": {"models": ["net"]}}
    return built


def test_tracing_revoking_and_signing(detector, monkeypatch):
    monkeypatch.chdir(detector.path)
    detector.content["targets"]["orin"]["signing_key"] = "release.key"
    detector.save()
    detector.build()
    here = {
        "images/street/0042.jpg": shutil.copy(sorted(Path("images").iterdir())[0], "0042.jpg"),
        "/opt/models/detector/current": "deployed/detector/current",
        "/opt/models/detector/current/detector.engine": "deployed/detector/current/net.engine",
    }
    keygen, audit = blocks("audit.md", "sh", "Signatures")[0].commands
    assert planforge(*keygen).status == 0
    ship(detector, "detector", "orin")
    assert "current" in planforge(*(here.get(word, word) for word in audit)).stdout
    of_image, of_engine = run("audit.md", "Lineage", here)
    assert ("net/int8" in of_image.stdout, "the ONNX file" in of_engine.stdout) == (True, True)
    run("audit.md", "Revoking", here)
    assert "revoked" in planforge("audit", "--target", "orin").stdout


@pytest.mark.needs("sshd")
def test_deploying_and_rolling_back(detector, sshd, monkeypatch):  # noqa: F811
    monkeypatch.chdir(detector.path)
    section = sshd.section(deploy_to="models", accept_simulated=True, hosts=["robot"])
    detector.content["targets"] = {"orin": section}
    detector.save()
    detector.build()
    live = sshd.home / "models/detector/current"
    ship(detector, "detector", "orin")
    first = live.resolve()
    retrain(detector, seed=1)
    canary, *_ = run("releases.md", "Releases and deployment", {"matcher": "detector", "robot01": "robot"})
    assert "deployed" in canary.stdout
    assert live.resolve() == first


def test_from_python(detector, monkeypatch, capsys):
    monkeypatch.chdir(detector.path)
    detector.save()
    exec(blocks("python.md", "python")[0].text, {})
    assert "deployed/detector/current deployed" in capsys.readouterr().out


def test_the_report_and_its_table(built, monkeypatch, capsys):
    monkeypatch.chdir(built.path)
    assert planforge(*blocks("benchmarks.md", "sh", "Benchmarks")[0].commands[0]).status == 0
    exec(blocks("benchmarks.md", "python")[0].text, names := {})
    assert {"fp32", "fp16", "int8"} <= set(names["table"].variant.dropna())
    assert "Empty DataFrame" in capsys.readouterr().out


def test_a_users_own_gate(built):
    section = "Your own function"
    (built.path / "checks.py").write_text(blocks("accuracy.md", "python", section)[0].text)
    gate = yaml.safe_load(blocks("accuracy.md", "yaml", section)[0].text)["outputs"]["mask"]
    verdicts = []
    for least in (gate["min_score"], np.nextafter(1, 2).item()):
        outputs = {"logits": gate | {"min_score": least}}
        built.content["models"]["net"]["accuracy"] = {"outputs": outputs, "fallback": "none"}
        built.save()
        verdicts += [result.status.verdict for result in built.build(variants=["fp16"]).values()]
    assert verdicts == ["pass", "fail"]
