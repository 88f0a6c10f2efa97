"""From what a recorder saw to tapes: giving each buffer its number, and each tensor its `View`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import launcher
from halfwide.dispatch.buffers import ALIGNMENT
from halfwide.dispatch.launcher import Launched, ceil_div
from halfwide.dispatch.tape import NUMBER, DirectStep, HostStep, Layout, Tape, View

_MAX_ARENA = 2**31 - 1  # bytes: AMD's binaries are compiled for storages under 2 GiB


class Number(int):
    """An input of a dry recording that is an integer. A replay has another in each launch that was given this object.

    Whatever was computed from it stays as recorded. So it should be the largest that a replay will have.
    """


class Step(NamedTuple):
    """As it happened, with its tensors themselves."""

    host: HostStep
    launched: Launched | None = None


class Stage(NamedTuple):
    """The first three are buffers, by `buffer_id`."""

    inputs: list[int]
    allocations: list[int]
    made: list[int]  # by torch ops
    steps: list[Step]


def buffer_id(value: Tensor | Number) -> int:
    # torch keeps a storage's object for as long as the storage lives.
    return id(value.untyped_storage() if isinstance(value, Tensor) else value)


def tensor_leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _compat.tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Numbering:
    """Gives each of a recording's storages its place among a replay's buffers.

    A stage's first allocation is an arena for all that only kernels touch, since each tensor costs host time.
    """

    def __init__(self, buffers: Mapping[int, Any], stages: Sequence[Stage], results: Sequence[Tensor | None]) -> None:
        self.buffers = buffers
        on_host = [step.host for stage in stages for step in stage.steps if not step.launched]
        self.as_tensors = {buffer_id(leaf) for leaf in tensor_leaves([results, on_host])}
        self.inputs = {key for stage in stages for key in stage.inputs}
        self.order: list[int | None] = []  # None is an arena
        self.in_arenas: dict[int, tuple[int, int]] = {}  # the arena's place, and the start within it
        self.allocations = [self._add(stage) for stage in stages]

    def _add(self, stage: Stage) -> list[Layout]:
        self.order += stage.inputs
        size, apart = 0, []
        for key in stage.allocations:
            end = size + ceil_div(self.buffers[key].nbytes, ALIGNMENT) * ALIGNMENT
            if key not in self.as_tensors and size < end <= _MAX_ARENA:
                self.in_arenas[key], size = (len(self.order), size), end
            else:
                apart.append(key)
        arena = [Layout((size,), (1,), torch.uint8)] if size else []
        self.order += [*[None] * len(arena), *apart, *stage.made]
        return [*arena, *[Layout.of(self.buffers[key]) for key in apart]]

    def _view(self, tensor: Tensor) -> View:
        key, layout = buffer_id(tensor), Layout.of(tensor)
        base = self.buffers[key]
        offset = int(tensor.storage_offset() * tensor.itemsize - base.storage_offset() * base.itemsize)
        if key in self.in_arenas:
            arena, start = self.in_arenas[key]
            return View(arena, start + offset, layout, is_whole=False)
        # An input's alias stays another tensor: autograd would copy a gradient that something else refers to.
        is_whole = tensor is base if key in self.inputs else offset == 0 and layout == Layout.of(base)
        return View(self.order.index(key), offset, layout, is_whole)

    def with_views(self, value: Any) -> Any:
        """With a View for each tensor and `Number`, in nested lists and tuples too."""
        if type(value) in (list, tuple):
            return type(value)(map(self.with_views, value))
        if type(value) is Number:
            return View(self.order.index(id(value)), 0, NUMBER, is_whole=True)
        return self._view(value) if isinstance(value, Tensor) else value


def _can_be_direct(step: Step, device: torch.device) -> bool:
    """On AMD, only Triton's launcher knows where the GPU sees pinned host memory."""
    if not (step.launched and step.launched.direct and device.type == "cuda"):
        return False
    return not torch.version.hip or all(tensor.is_cuda for tensor in tensor_leaves(step.host))


def make_tapes(
    device: torch.device,
    buffers: Mapping[int, Any],
    stages: Sequence[Stage],
    results: Sequence[Tensor | None],
    spare: Sequence[Tensor | None],
) -> list[Tape] | None:
    numbering, tapes = _Numbering(buffers, stages, results), []
    for stage, allocations in zip(stages, numbering.allocations, strict=True):
        steps: list[HostStep | DirectStep] = []
        direct = None
        for step in stage.steps:
            function, arguments, keywords, new_results = step.host
            arguments = numbering.with_views(arguments)
            keywords = {name: numbering.with_views(value) for name, value in keywords.items()}
            if tensor_leaves([arguments, keywords]):  # it lies in some other kind of container
                return None
            if step.launched and _can_be_direct(step, device):
                _, *leading = arguments
                steps.append(DirectStep(step.launched, leading))
                direct = step.launched.direct
            else:
                steps.append(HostStep(function, arguments, keywords, new_results))
        views = numbering.with_views([*results, *spare]) if stage is stages[-1] else []
        tapes.append(
            Tape(device, allocations, steps, views, functools.partial(launcher.direct_stream, direct, device.index))
        )
    return tapes
