"""A tape: the allocations, launches and torch ops of one call, to be issued again on other tensors.

It does for the host what a CUDA graph does, but holds no memory and no address. Each replay allocates anew, and patches
the pointers into argument lists that are otherwise finished. `recording` makes tapes.

A replay's buffers are numbered: first the inputs, then the allocations, and then what its torch ops return. An
input may also be an integer that kernels are given. A call may be recorded in *stages*, a tape for each, so that they
can be played at different times or in different streams. A later stage's buffers follow those of the earlier ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import Launched
from halfwide.dispatch.library import tensors_in

_MAX_ENCODINGS = 64  # sets of descriptors' addresses, for one launch


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


NUMBER = Layout((), (), torch.int32)  # this very object marks the `View` of an integer input


@dataclass(frozen=True, slots=True)
class View:
    """Stands for a tensor on a tape."""

    buffer: int
    offset: int  # in bytes, from the buffer's first element
    layout: Layout
    is_whole: bool  # it is the buffer itself

    def of(self, buffers: Sequence[Tensor]) -> Tensor:
        base = buffers[self.buffer]
        if self.is_whole:
            return base
        shape, strides, dtype = self.layout
        first = (int(base.storage_offset()) * base.itemsize + self.offset) // dtype.itemsize
        if dtype == base.dtype:
            return base.as_strided(shape, strides, first)
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), first, shape, strides)


def _filled(values: Sequence[Any], buffers: Sequence[Tensor]) -> list[Any]:
    """With a tensor for each View, in nested lists and tuples too."""
    filled = list(values)
    for place, value in enumerate(values):
        if type(value) is View:
            filled[place] = value.of(buffers)
        elif type(value) in (list, tuple):
            filled[place] = type(value)(_filled(value, buffers))
    return filled


class HostStep(NamedTuple):
    """A torch op, or another function of the host's."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    new_results: Sequence[int] = ()  # the places, among its tensors, of those that are new buffers

    def run(self, buffers: list[Tensor], addresses: list[int], stream: int | None) -> None:
        function, arguments, keywords, new_results = self
        if keywords:
            keywords = dict(zip(keywords, _filled([*keywords.values()], buffers), strict=True))
        result = function(*_filled(arguments, buffers), **keywords)
        for place in new_results:
            buffers.append(tensor := result if type(result) is Tensor else tensors_in([result])[place])
            addresses.append(tensor.data_ptr())


class DirectStep:
    """A launch that goes straight to Triton's compiled launcher, unless there is no `stream` for it."""

    def __init__(self, launched: Launched, leading: Sequence[Any]) -> None:
        self.ordinary = HostStep(launched.launch, (launched.programs, *leading), {})
        self.launch, self.head, self.packs, *_, self.encode = launched.direct or ()
        self.grid = launched.programs, launched.grid_rows, 1
        self.described, plain = leading[: launched.descriptors], leading[launched.descriptors :]
        self.arguments = [*plain, *launched.trailing]
        self.pointers = [(place, own.buffer, own.offset) for place, own in enumerate(plain) if type(own) is View]
        self.encodings: dict[tuple[int, ...], list[Any]] = {}

    def _encoded(self, buffers: list[Tensor], addresses: list[int]) -> list[Any]:
        key = tuple([addresses[view.buffer] for view in self.described])
        if (encoded := self.encodings.get(key)) is None:
            if len(self.encodings) >= _MAX_ENCODINGS:
                self.encodings.clear()
            encoded = self.encodings[key] = self.encode(_filled(self.described, buffers))
        return encoded

    def run(self, buffers: list[Tensor], addresses: list[int], stream: int | None) -> None:
        if stream is None:
            return self.ordinary.run(buffers, addresses, stream)
        arguments = self.arguments.copy()
        for place, buffer, offset in self.pointers:
            arguments[place] = addresses[buffer] + offset
        if self.described:
            arguments = self._encoded(buffers, addresses) + arguments
        if self.packs:
            self.launch(*self.grid, stream, *self.head, arguments)
        else:
            self.launch(*self.grid, stream, *self.head, *arguments)


def _as_one_function(steps: Sequence[DirectStep]) -> Callable[[list[Any], int], None]:
    """Launches without descriptors as straight-line Python, which is also how Inductor runs a graph:

    def launch_all(buffers, stream):
        address_2 = buffers[2].data_ptr()
        known_0(640, 1, 1, stream, known_1, address_2 + 512, buffers[1])
    """
    known: dict[str, Any] = {}
    addresses: dict[int, str] = {}

    def written(value: Any) -> str:
        if type(value) is View:
            if value.layout is NUMBER:
                return f"buffers[{value.buffer}]"
            address = addresses.setdefault(value.buffer, f"address_{value.buffer}")
            return f"{address} + {value.offset}" if value.offset else address
        if value is None or type(value) in (int, bool):
            return repr(value)
        known[name := f"known_{len(known)}"] = value
        return name

    launches = []
    for step in steps:
        head = ", ".join([*map(written, step.grid), "stream", *map(written, step.head)])
        arguments = ", ".join(map(written, step.arguments))
        packed = f"({arguments},)" if step.packs else arguments
        launches.append(f"{written(step.launch)}({head}, {packed})")
    reads = [f"{address} = buffers[{place}].data_ptr()" for place, address in addresses.items()]
    exec("\n    ".join(["def launch_all(buffers, stream):", *reads, *launches]), known)
    launch_all: Callable[[list[Any], int], None] = known.pop("launch_all")
    return launch_all


class Tape:
    """`current_stream` gives the stream for direct launches, or None while they are not allowed."""

    def __init__(
        self,
        device: torch.device,
        allocations: list[Layout],
        steps: list[HostStep | DirectStep],
        results: Sequence[View | None],
        current_stream: Callable[[], int | None],
    ) -> None:
        self.new = make_allocator(device)
        self.allocations, self.steps, self.results, self.current_stream = allocations, steps, results, current_stream
        direct = [step for step in steps if type(step) is DirectStep and not step.described]
        self.launch_all = _as_one_function(direct) if direct and len(direct) == len(steps) else None

    def play(self, buffers: list[Any]) -> None:
        """`buffers` ends with this tape's inputs, and gets the buffers that it makes."""
        stream = self.current_stream()
        new = self.new if stream is None else _compat.empty_on_gpu
        for layout in self.allocations:
            buffers.append(new(*layout))
        if self.launch_all and stream is not None:
            return self.launch_all(buffers, stream)
        addresses = [buffer if type(buffer) is int else buffer.data_ptr() for buffer in buffers]
        with _compat.autocast_off():
            for step in self.steps:
                step.run(buffers, addresses, stream)

    def replay(self, inputs: Sequence[Tensor]) -> list[Any]:
        buffers = list(inputs)
        self.play(buffers)
        return [view and view.of(buffers) for view in self.results]
