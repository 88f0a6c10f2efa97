"""Launching a compiled Triton kernel directly, and the key under which that is safe.

`kernel[grid](...)` works out on every call which binary its arguments need. A launcher does so once. That holds
only while all that Triton specialises on stays the same. Integers are fixed when a launcher is made, or are in
the kernel's `do_not_specialize`; floats are never specialised; and `tensor_key` covers the rest.

A direct launch rests on Triton's private names. Without one of them, or with a Triton newer than we know, every launch
goes through `kernel[grid](...)`.
"""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import descriptors, toolchain
from halfwide.dispatch.buffers import Part, recorders

_ROCM = torch.version.hip is not None

_Direct = tuple[Any, ...]  # a `DirectLaunch` and the encoder of descriptors, as a plain tuple, which unpacks faster


class Launched(NamedTuple):
    """What a tape must know of a launch, besides its leading arguments."""

    launch: Callable[..., None]
    programs: int
    grid_rows: int
    descriptors: int  # how many of the first arguments
    trailing: tuple[Any, ...]
    direct: _Direct | None


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def _is_large(tensor: Tensor) -> bool:
    """AMD binaries use 32-bit buffer loads unless the storage passes 2 GiB. CPU tensors may be standing in for one."""
    return tensor.untyped_storage().nbytes() >= 2**31


def _are_large(arguments: Sequence[Any]) -> tuple[bool, ...]:
    return tuple([_is_large(value) for value in arguments if isinstance(value, Tensor)])


def tensor_key(tensor: Tensor) -> tuple[Hashable, ...]:
    """Two tensors with equal keys can share a plan and a compiled kernel."""
    large = (_ROCM or tensor.is_cpu) and _is_large(tensor)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16, large


def _prepare_direct(binary: Any, describers: Sequence[descriptors.Describer]) -> _Direct | None:
    if toolchain.triton_release() > toolchain.NEWEST_KNOWN_TRITON:
        return None
    launch = _compat.direct_launch(binary, encoded=bool(describers))
    return launch and (*launch, descriptors.make_encoder(binary, describers) if describers else None)


def direct_stream(direct: _Direct | None, index: int | None) -> int | None:
    """The stream for direct launches on this GPU, or None if another is current or a profiler is listening."""
    if direct is None or _compat.current_gpu() != index:
        return None
    _, _, _, get_stream, triton_device, knobs, _ = direct
    hook = knobs.launch_enter_hook
    return None if getattr(hook, "calls", hook) else get_stream(triton_device)


def make_launcher(
    kernel: Any,
    device: torch.device,
    fixed: Mapping[str, Any],
    options: Mapping[str, Any],
    describers: Sequence[descriptors.Describer] = (),
    grid_rows: int = 1,
) -> Callable[..., None]:
    """Bind a kernel's trailing arguments, and return `launch(programs, *leading_arguments)`.

    The grid is (programs, grid_rows). Leading integers must fit in 32 bits.

    Args:
        kernel: a Triton or Gluon kernel.
        device: where it runs, in that device's current stream, whichever device is current.
        fixed: the trailing arguments by name. Names that the kernel lacks are ignored.
        options: Triton's, such as `num_warps`.
        describers: one for each of the first arguments, which reach the kernel as TMA descriptors.
        grid_rows: the grid's second dimension.
    """
    options = {"enable_fp_fusion": True, **options}  # Triton's own default changes in 3.10, and bits with it
    trailing = tuple(fixed[name] for name in kernel.arg_names if name in fixed)
    index = device.index if device.type == "cuda" else None
    may_be_amd = _ROCM or index is None
    direct: dict[Hashable, _Direct | None] = {}  # by which tensors are large, since on AMD that picks the binary

    def launch_through_triton(programs: int, leading: Sequence[Any], large: Hashable) -> None:
        if describers:
            descriptors.bind_context(device)
        leading = [value.as_tensor() if isinstance(value, Part) else value for value in leading]
        with toolchain.first_use, _compat.constants_fit_for_hooks():
            binary = kernel[programs, grid_rows](*descriptors.describe(describers, leading), *trailing, **options)
            # The interpreter has no binary, and a stand-in driver encodes no descriptors.
            if not (large in direct or toolchain.interpreting() or (describers and index is None)):
                direct[large] = _prepare_direct(binary, describers)

    def launch_and_record(recorder: Any, programs: int, leading: Sequence[Any]) -> None:
        if not recorder.is_dry:
            recorder.unwatched(launch, programs, *leading)
        known = direct.get(may_be_amd and _are_large(leading))
        recorder.add_launch(Launched(launch, programs, grid_rows, len(describers), trailing, known), leading)

    def launch(programs: int, *leading: Any) -> None:
        if not programs:
            return
        if recorders and (recorder := recorders.get(threading.get_ident())) and not recorder.is_paused:
            return launch_and_record(recorder, programs, leading)
        if index is not None and _compat.current_gpu() != index:
            with torch.cuda.device(index):
                return launch(programs, *leading)
        large = may_be_amd and _are_large(leading)
        if not (known := direct.get(large)):
            return launch_through_triton(programs, leading, large)
        run, head, packs, get_stream, triton_device, knobs, encode = known
        hook = knobs.launch_enter_hook
        if getattr(hook, "calls", hook):  # a profiler is listening
            return launch_through_triton(programs, leading, large)
        given = encode(leading) if encode else leading
        # Given a tensor, Triton asks the driver where the GPU sees it. Only pinned host memory on AMD needs that.
        if may_be_amd:
            given = [value.data_ptr() if type(value) is Tensor and value.is_cuda else value for value in given]
        else:
            given = [value.data_ptr() if type(value) is Tensor else value for value in given]
        if packs:
            run(programs, grid_rows, 1, get_stream(triton_device), *head, (*given, *trailing))
        else:
            run(programs, grid_rows, 1, get_stream(triton_device), *head, *given, *trailing)

    return launch
