"""Launching a compiled Triton kernel directly, and the key under which that is safe.

`kernel[grid](...)` works out on every call which binary its arguments need. A launcher does so once. That holds
only while all that Triton specialises on stays the same. A launcher's integers are fixed when it is made, floats
are never specialised, and `tensor_key` covers the rest.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from halfwide.dispatch.toolchain import interpreting

_ROCM = torch.version.hip is not None


def tensor_key(tensor: torch.Tensor) -> Hashable:
    """Two tensors with equal keys can share a plan and a compiled kernel."""
    # AMD binaries use 32-bit buffer loads unless the storage passes 2 GiB. CPU tensors may be standing in for one.
    large = (_ROCM or tensor.is_cpu) and tensor.untyped_storage().nbytes() >= 2**31
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16, large


def make_launcher(
    kernel: Any, grid: tuple[int, int], device: torch.device, fixed: Mapping[str, Any], options: Mapping[str, Any]
) -> Callable[..., None]:
    """Bind a kernel's trailing arguments. The result takes the leading ones: tensors, descriptors, floats, None.

    It launches on `device`, in that device's current stream, whichever device is current.
    """
    from triton import knobs
    from triton.runtime import driver

    trailing = tuple(fixed[name] for name in kernel.arg_names[-len(fixed) :])
    index = device.index if device.type == "cuda" else None
    columns, rows = grid
    current_device, hooks = torch.cuda.current_device, knobs.runtime
    compiled: tuple[Any, ...] = ()

    def launch(*leading: Any) -> None:
        nonlocal compiled
        if index is not None and current_device() != index:
            with torch.cuda.device(index):
                launch(*leading)
        elif compiled and not getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):
            run, function, metadata, current_stream, ordinal = compiled
            run(columns, rows, 1, current_stream(ordinal), function, metadata, None, None, None, *leading, *trailing)
        else:  # the first launch, or a profiler is listening
            binary = kernel[grid](*leading, *trailing, **options)
            if not interpreting():
                active = driver.active
                stream_of = active.get_current_stream
                compiled = binary.run, binary.function, binary.packed_metadata, stream_of, active.get_current_device()

    return launch


def make_describer(descriptor_type: Any, **fields: Any) -> Callable[[torch.Tensor], Any]:
    """Return a function that wraps a tensor in a copy-engine descriptor, validating `fields` only the first time."""
    validated: dict[str, Any] = {}

    def describe(tensor: torch.Tensor) -> Any:
        if not validated:
            validated.update(vars(descriptor_type(base=tensor, **fields)) | {"base": None})
        descriptor = object.__new__(descriptor_type)
        descriptor.__dict__ = {**validated, "base": tensor}
        return descriptor

    return describe
