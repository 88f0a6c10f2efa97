"""TMA descriptors, encoded once for each address.

Triton encodes every descriptor again on each launch, which takes as long as the launch itself. An encoding depends
only on the address and on what the plan fixes, and both weights and the allocator's blocks keep their addresses.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

MAX_ENCODINGS = 16384  # about 600 bytes each

_encodings: dict[tuple[Any, ...], list[Any]] = {}


@dataclass(frozen=True, eq=False)
class Describer:
    """Wraps a tensor in one of Triton's TMA descriptors, which moves blocks of `block_shape`.

    With `shape` and `strides`, the tensor gives only its address and type. Without them it is a matrix with dense
    rows, and gives those too.
    """

    block_shape: Sequence[int]
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()

    def __call__(self, tensor: torch.Tensor) -> Any:
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        shape, strides, block = self.shape, self.strides, list(self.block_shape)
        if not shape:
            shape = tensor.shape
            strides = tensor.stride(0) if len(tensor) > 1 else shape[1], 1  # a lone row's stride may be anything
        layout = gl.NVMMASharedLayout.get_default_for(block, gl.float32 if tensor.itemsize == 4 else gl.float16)
        return TensorDescriptor(tensor, list(shape), list(strides), block, layout)


def bind_context(device: torch.device) -> None:
    """Encoding is a driver call, and a thread that has launched nothing yet has no context to make it in."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def describe(describers: Sequence[Describer], arguments: Sequence[Any]) -> list[Any]:
    """A kernel's arguments, with the first ones as descriptors."""
    described = [describer(tensor) for describer, tensor in zip(describers, arguments, strict=False)]
    return [*described, *arguments[len(describers) :]]


@functools.cache
def _encoded_launcher(binary: Any) -> Any:
    from triton.runtime import driver

    ranks = [len(layout["block_size"]) for layout in binary.metadata.tensordesc_meta]
    # At the machine's level a descriptor is its 128-byte map, its sizes and its strides.
    types = [name for rank in ranks for name in ("nvTmaDesc", *["i32"] * rank, *["i64"] * rank)]
    types += [*binary.src.signature.values()][len(ranks) :]
    source = SimpleNamespace(signature=dict(enumerate(types)))
    return driver.active.launcher_cls(source, binary.metadata._replace(tensordesc_meta=None))


def pre_encoded(binary: Any, describers: Sequence[Describer]) -> tuple[Any, Callable[[Sequence[Any]], list[Any]]]:
    """A launch function for `binary` that takes encoded descriptors, and the function that encodes its arguments."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    layouts = binary.metadata.tensordesc_meta
    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)  # Triton 3.8 added a parameter

    def encode(arguments: Sequence[Any]) -> list[Any]:
        encoded: list[Any] = []
        for describer, layout, tensor in zip(describers, layouts, arguments, strict=False):
            key = describer, tensor.data_ptr(), not describer.shape and (tensor.shape, tensor.stride())
            fields = _encodings.get(key)
            if fields is None:
                if len(_encodings) >= MAX_ENCODINGS:
                    _encodings.clear()
                bind_context(tensor.device)
                fields = _encodings[key] = make_tensordesc_arg(describer(tensor), layout, *unused)
            encoded += fields
        encoded += arguments[len(layouts) :]
        return encoded

    return _encoded_launcher(binary), encode
