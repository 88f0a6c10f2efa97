"""Whether Triton can run a kernel on a device. Triton is imported only once a call could use it."""

import functools
import os
import re
import threading

import torch

from halfwide import _compat, hardware
from halfwide.hardware import Hardware

OLDEST_TRITON = (3, 6)
# Gluon and the launcher's calling convention change between releases. A newer Triton gets only its public API.
NEWEST_KNOWN_TRITON = (3, 9)

# Held to make a plan and to launch through Triton, which can hand one thread a kernel that another is still loading.
first_use = threading.RLock()


@functools.cache
def triton_version() -> str | None:
    try:
        import triton
    except ImportError:
        return None
    return str(triton.__version__)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def triton_release() -> tuple[int, ...]:
    """The major and minor version, or () if there is no Triton."""
    return tuple(int(part) for part in re.findall(r"\d+", triton_version() or "")[:2])


def refuse_gluon() -> str | None:
    """Why the Gluon kernels can't run with this Triton, if there is a reason. The portable ones then do."""
    if interpreting():
        return "Gluon has no interpreter"
    if triton_release() > NEWEST_KNOWN_TRITON:
        return f"the Gluon of Triton {triton_version()} is newer than halfwide knows; upgrade halfwide"
    if names := _compat.missing_for_gluon():
        return f"Triton {triton_version()} lacks {', '.join(names)}; upgrade halfwide"
    return None


def emulation() -> tuple[bool, str | None]:
    """How kernels would run on CPU tensors. Tests change that between calls, so it is in the key of such a plan."""
    return interpreting(), _compat.stand_in_arch()


def refuse_triton(planned: Hardware, device: torch.device) -> str | None:
    """Why no Triton kernel planned for `planned` can take tensors on `device`, if there is a reason."""
    stood_in = device.type == "cpu" and (interpreting() or _compat.stand_in_arch() == planned.arch)
    if not stood_in:
        if not planned.is_gpu or device.type not in ("cuda", "meta"):
            return "Triton kernels need tensors on an AMD or NVIDIA GPU"
        if device.type == "cuda" and (actual := hardware.from_device(device).arch) != planned.arch:
            return f"kernels planned for {planned.arch} can't run on {actual}; drop the target option"
    version = triton_version()
    if version is None:
        return "Triton is not installed; install the one that matches your torch (triton-windows on Windows)"
    release = triton_release()
    if release < OLDEST_TRITON:
        return f"Triton {version} is too old; install 3.6 or newer"
    if planned.vendor == "nvidia" and int(planned.arch.removeprefix("sm_")) < 80:
        return f"Triton supports sm_80 and newer, not {planned.arch}"
    if planned.vendor == "amd" and planned.family == "unknown":
        return f"the wave size and matrix instructions of {planned.arch} are not known to halfwide's kernels"
    if planned.family == "rdna2" and release == (3, 9):  # the probe would find this too, but prints a page of errors
        return f"Triton {version} compiles nothing for {planned.arch}; install 3.6 to 3.8"
    if planned.family == "cdna5" and release == (3, 6):
        return f"Triton {version} leaves the matrix cores of {planned.arch} unused; install 3.8 or newer"
    return None


@functools.cache
def probe_triton(planned: Hardware, device_type: str) -> str | None:
    """Why this Triton can't start its driver, which takes a C compiler, or compile for the GPU, if it can't."""
    if device_type == "meta" or interpreting():
        return None
    try:
        from triton.runtime import driver

        from halfwide.kernels.probe import compile_for

        driver.active.get_current_target()
        compile_for(planned if triton_release() <= NEWEST_KNOWN_TRITON else None)
    except Exception as error:  # Triton raises whatever its compilers and their subprocesses do
        cause = " ".join(str(error).split())[:160]
        remedy = "check that it matches your torch, and that a C compiler is installed"
        return f"Triton {triton_version()} can't build a kernel for {planned.arch} ({cause}); {remedy}"
    return None
