"""Launching a compiled Triton kernel directly, and the key under which that is safe.

`kernel[grid](...)` works out on every call which binary its arguments need. A launcher does so once. That holds
only while all that Triton specialises on stays the same. A launcher's integers are fixed when it is made, floats
are never specialised, and `tensor_key` covers the rest.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from halfwide.dispatch import descriptors
from halfwide.dispatch.toolchain import interpreting, triton_version

_ROCM = torch.version.hip is not None


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def _is_large(tensor: torch.Tensor) -> bool:
    """AMD binaries use 32-bit buffer loads unless the storage passes 2 GiB. CPU tensors may be standing in for one."""
    return tensor.untyped_storage().nbytes() >= 2**31


def tensor_key(tensor: torch.Tensor) -> Hashable:
    """Two tensors with equal keys can share a plan and a compiled kernel."""
    large = (_ROCM or tensor.is_cpu) and _is_large(tensor)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16, large


def make_allocator(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """`torch.empty` for one shape. On the current GPU it takes Inductor's way past the dispatcher, at half the cost."""
    shape, strides, index = (rows, columns), (max(columns, 1), 1), device.index if device.type == "cuda" else None
    empty_on_gpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

    def allocate() -> torch.Tensor:
        if index is not None and torch._C._cuda_getDevice() == index:
            return empty_on_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate


def make_strided_allocator(
    device: torch.device,
) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """The same for any shape, with its contiguous strides. `device` must be current when the result is called."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined,no-any-return]
    return lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device=device)


def make_launcher(
    kernel: Any,
    grid: tuple[int, int],
    device: torch.device,
    fixed: Mapping[str, Any],
    options: Mapping[str, Any],
    describers: Sequence[descriptors.Describer] = (),
) -> Callable[..., None]:
    """Bind a kernel's trailing arguments. The result takes the leading ones: tensors, floats and None.

    It launches on `device`, in that device's current stream, whichever device is current. The first tensors reach
    the kernel as descriptors, one for each of `describers`.
    """
    from triton import knobs
    from triton.runtime import driver

    trailing = tuple(fixed[name] for name in kernel.arg_names[-len(fixed) :])
    index = device.index if device.type == "cuda" else None
    columns, rows = grid
    hooks = knobs.runtime
    direct: tuple[Any, ...] = ()

    def launch_through_triton(leading: Sequence[Any]) -> None:
        nonlocal direct
        if describers:
            descriptors.bind_context(device)
        binary = kernel[grid](*descriptors.describe(describers, leading), *trailing, **options)
        # The interpreter has no binary, and a stand-in driver encodes no descriptors.
        if not (direct or interpreting() or (describers and index is None)):
            run, encode = descriptors.pre_encoded(binary, describers) if describers else (binary.run, None)
            stream_of, ordinal = driver.active.get_current_stream, driver.active.get_current_device()
            direct = run, encode, binary.function, binary.packed_metadata, stream_of, ordinal

    def launch(*leading: Any) -> None:
        hook = hooks.launch_enter_hook
        if index is not None and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                launch(*leading)
        elif not direct or getattr(hook, "calls", hook):
            launch_through_triton(leading)  # the first launch, or a profiler is listening
        else:
            run, encode, function, metadata, stream_of, ordinal = direct
            arguments = encode(leading) if encode else leading
            run(columns, rows, 1, stream_of(ordinal), function, metadata, None, None, None, *arguments, *trailing)

    return launch


def _entry_point(binary: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The function that launches a binary, and the arguments that it takes between the stream and the kernel's own."""
    run, rest = binary.run, (binary.packed_metadata, None, None, None)
    # Triton's wrapper takes a fifth of a launch to find that there is no scratch. What it wraps changed in 3.7.
    is_known = type(run).__name__ == "CudaLauncher" and (triton_version() or "").startswith("3.6.")
    if is_known and not (run.global_scratch_size or run.profile_scratch_size):
        return run.launch, (binary.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest)
    return run, (binary.function, *rest)


def make_open_launcher(
    kernel: Any, device: torch.device, fixed: Mapping[str, Any], options: Mapping[str, Any]
) -> Callable[..., None]:
    """`make_launcher` for sizes that change with every call. The result takes a count of programs first.

    Leading integers must fit in 32 bits, and be in the kernel's `do_not_specialize`. `fixed` may hold spare names.
    An op of many launches makes `device` current once, for all of them.
    """
    from triton import knobs
    from triton.runtime import driver

    trailing = tuple(fixed[name] for name in kernel.arg_names if name in fixed)
    minds_sizes, hooks = _ROCM or device.type != "cuda", knobs.runtime
    direct: dict[Hashable, tuple[Any, ...]] = {}

    def launch(programs: int, *leading: Any) -> None:
        if not programs:
            return
        sizes = minds_sizes and tuple([_is_large(value) for value in leading if isinstance(value, torch.Tensor)])
        known, hook = direct.get(sizes), hooks.launch_enter_hook
        if known and not getattr(hook, "calls", hook):
            run, head, stream_of, ordinal = known
            run(programs, 1, 1, stream_of(ordinal), *head, *leading, *trailing)
            return
        binary = kernel[programs,](*leading, *trailing, **options)
        if not interpreting():
            direct[sizes] = *_entry_point(binary), driver.active.get_current_stream, driver.active.get_current_device()

    return launch
