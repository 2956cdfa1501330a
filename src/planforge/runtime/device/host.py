"""What the machine says about itself outside CUDA: which Jetson it is, its power mode and its clocks."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")


@dataclass(frozen=True)
class Conditions:
    """Clocks and power mode during a benchmark. None where the machine does not report one."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_mode: str | None = None


def _read(pattern: str) -> str:
    for path in sorted(ROOT.glob(pattern)):
        try:
            return path.read_text(errors="replace").strip("\0\n ")
        except OSError:
            continue
    return ""


def l4t_release() -> str | None:
    found = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", _read("etc/nv_tegra_release"))
    return ".".join(found.groups()) if found else None


def jetson_model() -> str | None:
    model = _read("proc/device-tree/model")
    return model if re.search("Jetson|Orin|Xavier|Thor", model) else None


def power_mode() -> str | None:
    """A Jetson's nvpmodel mode, by name."""
    status = re.search(r"pmode:(\d+)", _read("var/lib/nvpmodel/status"))
    if not status:
        return None
    mode = int(status.group(1))
    named = re.search(
        rf"^<\s*POWER_MODEL\s+ID={mode}\s+NAME=(\S+?)\s*>", _read("etc/nvpmodel.conf"), re.MULTILINE
    )
    return named.group(1) if named else f"mode {mode}"


def conditions(pci_bus: str) -> Conditions:
    """The clocks at this moment, so ask while the GPU is still busy."""
    gpu_clock = next(
        filter(None, (_read(f"sys/class/devfreq/*{n}*/cur_freq") for n in ("gpu", "ga10b", "gv11b"))), ""
    )
    if gpu_clock:
        memory_clock = _read("sys/kernel/debug/bpmp/debug/clk/emc/rate")  # only root may read it
        return Conditions(_megahertz(gpu_clock), _megahertz(memory_clock), power_mode())
    return _ask_nvml(pci_bus) or Conditions(power_mode=power_mode())


def _megahertz(hertz: str) -> int | None:
    return int(hertz) // 1_000_000 if hertz.isdigit() else None


def _ask_nvml(pci_bus: str) -> Conditions | None:
    """Call NVML through ctypes, since the library comes with the driver and its Python package does not."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    device = ctypes.c_void_p()

    def ask(function: str, *arguments: int) -> int | None:
        value = ctypes.c_uint()
        return None if getattr(nvml, function)(device, *arguments, ctypes.byref(value)) else value.value

    try:
        if nvml.nvmlDeviceGetHandleByPciBusId_v2(pci_bus.encode(), ctypes.byref(device)):
            return None
        sm, memory = ask("nvmlDeviceGetClockInfo", 1), ask("nvmlDeviceGetClockInfo", 2)
        milliwatts = ask("nvmlDeviceGetEnforcedPowerLimit")
        return Conditions(sm, memory, f"{milliwatts // 1000} W limit" if milliwatts else power_mode())
    finally:
        nvml.nvmlShutdown()
