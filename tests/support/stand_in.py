"""A stand-in Triton driver: a launch on CPU tensors compiles just as it would on a GPU, and is recorded.

Nothing runs, unless the driver is given an executor such as `tools.simulator`.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import halfwide as hw
from halfwide import hardware

_device_ids = {}  # Triton keeps its compiled kernels by device, so each architecture needs an id of its own
_assembly = {}  # by kernel hash


@dataclass(frozen=True)
class Launch:
    name: str
    binary: str  # its hash
    grid: tuple
    stream: int
    arguments: tuple
    assembly: str
    kernel: object  # the jit function
    types: tuple  # of the arguments, as Triton spells them: "*bf16", "i32", "constexpr"
    warps: int
    shared_memory: int  # bytes


def _leave_valid_indices(launch):
    """In place of running. torch indexes with the order of the packed tokens, so that can't stay unwritten."""
    if launch.name == "pack_tokens":
        launch.arguments[launch.kernel.arg_names.index("order")].zero_()


class Driver:
    def __init__(self, card, execute):
        arch = card.arch if card.vendor == "amd" else int(card.arch.removeprefix("sm_"))
        self.target = GPUTarget("hip" if card.vendor == "amd" else "cuda", arch, card.wave_size)
        self.device = _device_ids.setdefault(card.arch, 1000 + len(_device_ids))
        self.stream = 0
        self.launches = []
        self.execute = execute or _leave_valid_indices
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": card.shared_memory},
            load_binary=lambda name, binary, shared, device: (object(), object(), 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return self.device

    def get_current_target(self):
        return self.target

    @staticmethod
    def get_current_stream(device=None):
        return driver.active.stream

    @staticmethod
    def launcher_cls(source, metadata):
        # A launcher outlives the driver that made it, so it reports to whichever one is active.
        def launch(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            record = Launch(
                name=metadata.name,
                binary=metadata.hash,
                grid=(x, y, z),
                stream=stream,
                arguments=arguments,
                assembly=_assembly[metadata.hash],
                kernel=source.fn,
                types=tuple(source.signature.values()),
                warps=metadata.num_warps,
                shared_memory=metadata.shared,
            )
            driver.active.launches.append(record)
            driver.active.execute(record)

        return launch


def _keep_assembly(module, function, name, files, kernel_hash):
    path = next(path for file, path in files.items() if file.endswith((".amdgcn", ".ptx")))
    _assembly[kernel_hash] = Path(path).read_text()


@contextlib.contextmanager
def stand_in_gpu(target, execute=None, forced=True):
    """Plan and compile as `target` would, on the triton route if `forced`. `execute` is called with each Launch."""
    previous, stand_in = driver._active, Driver(hardware.from_target(target), execute)
    driver.set_active(stand_in)
    knobs.runtime.kernel_load_start_hook.add(_keep_assembly)
    try:
        with hw.options(target=target, route="triton") if forced else hw.options(target=target, strict=True):
            yield stand_in
    finally:
        knobs.runtime.kernel_load_start_hook.remove(_keep_assembly)
        driver._active = previous
