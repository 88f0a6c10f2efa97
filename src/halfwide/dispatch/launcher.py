"""Launching a compiled Triton kernel directly, and the key under which that is safe.

`kernel[grid](...)` works out on every call which binary its arguments need. A launcher does so once. That holds
only while all that Triton specialises on stays the same. Integers are fixed when a launcher is made, or are in
the kernel's `do_not_specialize`; floats are never specialised; and `tensor_key` covers the rest.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import descriptors
from halfwide.dispatch.buffers import Part
from halfwide.dispatch.toolchain import first_use, interpreting, triton_version

_ROCM = torch.version.hip is not None


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def _is_large(tensor: Tensor) -> bool:
    """AMD binaries use 32-bit buffer loads unless the storage passes 2 GiB. CPU tensors may be standing in for one."""
    return tensor.untyped_storage().nbytes() >= 2**31


def tensor_key(tensor: Tensor) -> tuple[Hashable, ...]:
    """Two tensors with equal keys can share a plan and a compiled kernel."""
    large = (_ROCM or tensor.is_cpu) and _is_large(tensor)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16, large


def _addresses(arguments: Sequence[Any]) -> list[Any]:
    """Given a tensor, Triton asks the driver where the GPU sees it. Only host memory needs that."""
    return [value.data_ptr() if type(value) is Tensor and value.is_cuda else value for value in arguments]


def _entry_point(run: Any, binary: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The function that launches a binary, and the arguments that it takes between the stream and the kernel's own."""
    rest = binary.packed_metadata, None, None, None
    # Triton's wrapper takes a fifth of a launch to find that there is no scratch. What it wraps changed in 3.7.
    is_known = type(run).__name__ == "CudaLauncher" and (triton_version() or "").startswith("3.6.")
    if is_known and not (run.global_scratch_size or run.profile_scratch_size):
        return run.launch, (binary.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest)
    return run, (binary.function, *rest)


def make_launcher(
    kernel: Any,
    device: torch.device,
    fixed: Mapping[str, Any],
    options: Mapping[str, Any],
    describers: Sequence[descriptors.Describer] = (),
    grid_rows: int = 1,
) -> Callable[..., None]:
    """Bind a kernel's trailing arguments. The result takes a count of programs, and then the leading ones.

    It launches on `device`, in that device's current stream, whichever device is current. The first arguments reach
    the kernel as descriptors, one for each of `describers`. Leading integers must fit in 32 bits. `fixed` may hold
    spare names.
    """
    from triton import knobs
    from triton.runtime import driver

    options = {"enable_fp_fusion": True, **options}  # Triton's own default changes in 3.10, and bits with it
    trailing = tuple(fixed[name] for name in kernel.arg_names if name in fixed)
    index = device.index if device.type == "cuda" else None
    minds_sizes, hooks = _ROCM or index is None, knobs.runtime
    direct: dict[Hashable, tuple[Any, ...]] = {}

    def launch_through_triton(programs: int, leading: Sequence[Any], sizes: Hashable) -> None:
        if describers:
            descriptors.bind_context(device)
        leading = [value.as_tensor() if isinstance(value, Part) else value for value in leading]
        binary = kernel[programs, grid_rows](*descriptors.describe(describers, leading), *trailing, **options)
        # The interpreter has no binary, and a stand-in driver encodes no descriptors.
        if not (sizes in direct or interpreting() or (describers and index is None)):
            run, encode = descriptors.pre_encoded(binary, describers) if describers else (binary.run, None)
            stream_of, ordinal = driver.active.get_current_stream, driver.active.get_current_device()
            direct[sizes] = *_entry_point(run, binary), encode, stream_of, ordinal

    def launch(programs: int, *leading: Any) -> None:
        sizes = minds_sizes and tuple([_is_large(value) for value in leading if isinstance(value, Tensor)])
        known, hook = direct.get(sizes), hooks.launch_enter_hook
        if not programs:
            return
        if index is not None and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                launch(programs, *leading)
        elif not known or getattr(hook, "calls", hook):
            with first_use:  # or a profiler is listening
                launch_through_triton(programs, leading, sizes)
        else:
            run, head, encode, stream_of, ordinal = known
            given = encode(leading) if encode else leading
            if minds_sizes:
                given = _addresses(given)
            else:  # NVIDIA sees pinned memory at the host's own address
                given = [value.data_ptr() if type(value) is Tensor else value for value in given]
            run(programs, grid_rows, 1, stream_of(ordinal), *head, *given, *trailing)

    return launch
