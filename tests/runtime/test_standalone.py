"""The runtime on its own: what it imports, on which Pythons, and how true the stand-ins are."""

import ast
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import planforge
from planforge.runtime.cuda import bindings, driver
from planforge.runtime.tensorrt import compat
from tests.support.programs import find_program
from tests.support.standin import cuda
from tests.support.standin.device import Device
from tests.support.standin.world import on

PACKAGE = Path(planforge.__file__).parent

# NumPy's place is held where that Python has none: this checks planforge's own syntax and imports.
IMPORT_ALL = """
import importlib, importlib.util, pkgutil, sys, typing
from unittest.mock import MagicMock
if not importlib.util.find_spec("numpy"):
    sys.modules["numpy"] = MagicMock(ndarray=type("ndarray", (), {}))
import planforge, planforge.runtime
for module in pkgutil.walk_packages(planforge.runtime.__path__, "planforge.runtime."):
    importlib.import_module(module.name)
names = (each.__name__ for each in (planforge.Engine, planforge.Predictor, planforge.benchmark))
print(*names, sys.version_info[:2])
"""


@pytest.mark.needs("python3.8")
def test_a_copy_of_the_runtime_imports_under_python_3_8(tmp_path):
    shutil.copytree(PACKAGE / "runtime", tmp_path / "planforge" / "runtime")
    shutil.copy(PACKAGE / "__init__.py", tmp_path / "planforge")
    finished = subprocess.run(
        [find_program("python3.8"), "-E", "-c", IMPORT_ALL], cwd=tmp_path, capture_output=True, text=True
    )
    assert finished.stdout == "Engine Predictor benchmark (3, 8)\n", finished.stderr


def loaded_by(module):
    code = f"import sys, {module}; print([name.partition('.')[0] for name in sys.modules])"
    return set(ast.literal_eval(subprocess.check_output([sys.executable, "-c", code], text=True)))


def test_tensorrt_and_cuda_are_imported_only_when_used():
    users = ("builder.build", "builder.observe", "device.probe", "inference.benchmark")
    assert not loaded_by(", ".join(f"planforge.runtime.{name}" for name in users)) & {
        "tensorrt",
        "tensorrt_rtx",
        "cuda",
        "pycuda",
        "onnx",
    }


def test_importing_the_runtime_takes_only_numpy():
    """So OpenCV is left to the first picture, which neither `Engine` nor the worker ever sees."""
    found = pkgutil.walk_packages([str(PACKAGE / "runtime")], "planforge.runtime.")
    loaded = loaded_by(", ".join(module.name for module in found)) - loaded_by("numpy")
    assert loaded - set(sys.stdlib_module_names) == {"planforge"}


def test_plans_and_releases_are_read_without_numpy():
    assert "numpy" not in loaded_by("planforge.runtime.tensorrt.header, planforge.runtime.inference.release")


def test_every_driver_call_exists_in_the_real_cuda_bindings():
    real = pytest.importorskip("cuda.bindings.driver")
    used = set(re.findall(r"cu\.((?:cu|CU)\w+)", Path(bindings.__file__).read_text()))
    assert len(used) > 30
    assert {name for name in used | set(vars(cuda.bindings(Device()))) if not hasattr(real, name)} == set()


@on("8.5")
def test_the_stand_in_refuses_what_the_version_lacks(world):
    trt = compat.load()
    with driver.open_gpu(0):
        builder = trt.api.Builder(trt.log.logger)
    config = builder.create_builder_config()
    with pytest.raises(AttributeError, match="IProgressMonitor"):
        trt.api.IProgressMonitor()
    with pytest.raises(AttributeError, match=r"no IBuilderConfig\.max_aux_streams"):
        config.max_aux_streams = 0
    with pytest.raises(AttributeError, match="read-only"):
        builder.num_DLA_cores = 1
    with pytest.raises(AssertionError, match="set_flag"):
        config.set_flag(trt.api.TacticSource.CUDNN)
    with pytest.raises(AssertionError, match="set_timing_cache"):
        config.set_timing_cache(config.create_timing_cache(b""))
