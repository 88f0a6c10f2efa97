"""Triton's real HIP driver and C launcher, over the library in `runtime.c`. CPU tensors stand for the GPU's."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from triton import knobs
from triton.backends.amd import driver as amd
from triton.runtime import driver

import halfwide as hw
from halfwide import hardware

_device_ids = {}  # Triton keeps loaded kernels by device. These differ from the stand-in driver's.
_kernels = {}  # by the runtime's handle: the name, and the size of each argument


class Launch(NamedTuple):
    """All that the runtime is told."""

    name: str
    function: int
    grid: tuple
    block: tuple
    shared_memory: int
    stream: int
    arguments: tuple  # the bytes of each


class _RawLaunch(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
    )


def c_compiler():
    """The one that Triton would take."""
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def build(folder):
    """The library's path. Triton's HIP driver binds to one for the life of the process."""
    library = folder / "libamdhip64.so"
    source = Path(__file__).with_suffix(".c")
    includes = [f"-I{path}" for path in amd.include_dirs]
    subprocess.run([c_compiler(), "-shared", "-fPIC", *includes, source, "-o", library], check=True)
    return library


def _note_kernel(module, function, name, files, kernel_hash):
    """As the real runtime does, take the arguments' sizes from the code object, and not from the launcher."""
    assembly = Path(next(path for file, path in files.items() if file.endswith(".amdgcn"))).read_text()
    arguments = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", assembly)
    _kernels[function] = name, [int(size) for size, kind in arguments if not kind.startswith("hidden")]


class Runtime:
    def __init__(self, library, card):
        self.library = ctypes.CDLL(str(library))
        self.launches = []
        self.stream = 0x5EED
        self._callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(_RawLaunch))(self._record)
        ctypes.c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        (ctypes.c_char * 32).in_dll(self.library, "arch").value = card.arch.encode()
        self._variable("wave_size").value = card.wave_size
        self._variable("shared_memory").value = card.shared_memory

    def _variable(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    @property
    def pointer_queries(self):
        """How often Triton has asked where the device sees a tensor."""
        return self._variable("pointer_queries").value

    def _record(self, pointer):
        raw = pointer.contents
        name, sizes = _kernels[raw.function]
        arguments = tuple(ctypes.string_at(raw.arguments[index], size) for index, size in enumerate(sizes))
        shape = tuple(raw.grid), tuple(raw.block), raw.shared_memory
        self.launches.append(Launch(name, raw.function, *shape, raw.stream, arguments))


@contextlib.contextmanager
def mock_hip_gpu(library, target):
    """Plan and compile as `target` would, on the triton route, and launch into the `Runtime` that this yields."""
    runtime = Runtime(library, hardware.from_target(target))
    device = _device_ids.setdefault(target, 2000 + len(_device_ids))
    with knobs.amd.scope():
        knobs.amd.libhip_path = str(library)
        hip = amd.HIPDriver()
    hip.get_current_device = lambda: device  # Triton takes these two from torch
    hip.get_current_stream = lambda index: runtime.stream
    previous = driver._active
    driver.set_active(hip)
    knobs.runtime.kernel_load_end_hook.add(_note_kernel)
    try:
        with hw.options(target=target, route="triton"):
            yield runtime
    finally:
        knobs.runtime.kernel_load_end_hook.remove(_note_kernel)
        driver._active = previous
