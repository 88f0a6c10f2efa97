"""TMA descriptors, encoded once for each address.

Triton encodes every descriptor again on each launch, which takes as long as the launch itself. An encoding depends
only on the address and on what the plan fixes, and both weights and the allocator's blocks keep their addresses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from halfwide import _compat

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

        shape, strides = self.shape, self.strides
        block = list(self.block_shape)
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


def make_encoder(binary: Any, describers: Sequence[Describer]) -> Callable[[Sequence[Any]], list[Any]]:
    """`describe` for a direct launch of `binary`, to which each descriptor is several encoded arguments."""
    encoders = _compat.tma_encoders(binary)

    def encode(arguments: Sequence[Any]) -> list[Any]:
        encoded: list[Any] = []
        for describer, encoder, tensor in zip(describers, encoders, arguments, strict=False):
            key = describer, tensor.data_ptr(), not describer.shape and (tensor.shape, tensor.stride())
            fields = _encodings.get(key)
            if fields is None:
                if len(_encodings) >= MAX_ENCODINGS:
                    _encodings.clear()
                bind_context(tensor.device)
                fields = _encodings[key] = encoder(describer(tensor))
            encoded += fields
        encoded += arguments[len(encoders) :]
        return encoded

    return encode
