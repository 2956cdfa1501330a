"""Loading real shared libraries into the stand-in TensorRT. test_gpu.py runs a real plugin."""

import json
import secrets
import shutil
import subprocess

import numpy as np
import pytest

from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.inference.engine import Engine
from planforge.runtime.inference.release import find_plan
from planforge.runtime.messages import CustomOp, Plan, Plugin
from planforge.runtime.tensorrt import plugins
from tests.runtime.requests import reference
from tests.support import models
from tests.support.standin.world import on

pytestmark = pytest.mark.needs("cc")
FEED = {side: np.full((1, 3, 8, 8), value, np.float32) for side, value in (("left", 1), ("right", 2))}


@pytest.fixture
def compile_library(world, tmp_path):
    """`FLAG` in the source is the variable that tells the stand-in that a creator is registered."""

    def compile_it(source):
        world.registration_flag = flag = f"registered_{secrets.token_hex(4)}"
        path = tmp_path / f"{flag}.so"
        command = ["cc", "-shared", "-fPIC", f"-DFLAG={flag}", "-xc", "-", "-o", path]
        subprocess.run(command, input=f"int FLAG; {source}", text=True, check=True)
        return path

    return compile_it


def stereo(bench, *libraries, version="1"):
    return bench.network(
        models.stereo(size=8), plugins=libraries, custom_ops=(CustomOp("CostVolume", version),)
    )


def test_the_first_register_function_found_is_called_once(bench, compile_library):
    plugin = Plugin(compile_library("_Bool second(void) { return !FLAG++; }"), ("first", "second"))
    (outputs,) = bench.infer(bench.build(stereo(bench, plugin)), [FEED], (plugin,))
    expected = reference(models.stereo("Sub", "", size=8), FEED)
    np.testing.assert_allclose(outputs["disparity"], expected["disparity"], rtol=1e-4)


@on("8.5")
def test_a_library_may_register_itself(bench, compile_library):
    library = compile_library("__attribute__((constructor)) void start(void) { FLAG = 1; }")
    assert bench.build(stereo(bench, Plugin(str(library)))).outputs[0].name == "disparity"


@on("10.3", "10.16", "11.4")
def test_a_library_may_list_v3_creators(bench, compile_library):
    library = compile_library("void getCreators(void) {}")
    assert bench.build(stereo(bench, Plugin(library))).outputs[0].name == "disparity"


@on("8.5", "11.4")
def test_a_missing_creator_is_named_before_the_build(bench, world, compile_library):
    with pytest.raises(InputError, match=r"(?s)CostVolume \(version 1.*--plugin_lib"):
        bench.build(stereo(bench))
    plugin = Plugin(compile_library("_Bool add(void) { return FLAG = 1; }"), ("add",))
    with pytest.raises(InputError, match=r"CostVolume \(version 2.*it has CostVolume \(version 1"):
        bench.build(stereo(bench, plugin, version="2"))
    assert not world.optimised


@on("10.3")
def test_a_library_that_does_not_load_or_register_is_explained(bench, compile_library, tmp_path):
    library = compile_library("_Bool add(void) { return 0; }")
    for plugin, message in {
        Plugin(tmp_path / "absent.so"): "does not load",
        Plugin(library, ("first", "second")): "exports none of: first, second",
        Plugin(library, ("add",)): r"add\(\) in .* returned false",
    }.items():
        with pytest.raises(PlanforgeError, match=message):
            bench.build(stereo(bench, plugin))


@on("10.3")
def test_a_release_brings_its_plugins(bench, compile_library, tmp_path):
    source = "int loads; _Bool add(void) { return FLAG = ++loads; }"
    built = bench.build(stereo(bench, Plugin(compile_library(source), ("add",))))
    (folder := tmp_path / "release" / "plugins").mkdir(parents=True)
    library, engine = shutil.move(compile_library(source), folder / "x.so"), folder.parent / "stereo.engine"
    shutil.copy(built.engine, engine)
    entry = {
        "engine": engine.name,
        "plugins": [{"library": "plugins/x.so", "register": ["add"]}],
        "runtime_cache": "c",
    }
    (folder.parent / "release.json").write_text(json.dumps({"format": 1, "models": {"stereo": entry}}))
    (tmp_path / "current").symlink_to(folder.parent)

    expected = Plan(engine, (Plugin(library, ("add",)),), folder.parent / "c")
    assert find_plan(tmp_path / "current") == find_plan(tmp_path / "current" / engine.name) == expected
    with Engine(tmp_path / "current") as opened:
        assert opened(FEED)["disparity"].shape == (1, 1, 8, 8)
    assert [loaded._name for loaded in plugins._loaded.values()][-1] == str(library)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, "has no release.json"),
        ('{"format": 1, "mod', "is damaged"),
        ('{"format": 2}', "Upgrade planforge"),
    ],
)
def test_a_folder_that_is_no_readable_release_is_refused(tmp_path, record, message):
    if record:
        (tmp_path / "release.json").write_text(record)
    with pytest.raises(InputError, match=message):
        Engine(tmp_path)
