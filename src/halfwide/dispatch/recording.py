"""Recording a call that keeps coming back with the same layouts, and replaying its `tape` from then on.

The function that is recorded must decide all by its tensors' layouts and its other arguments. Its launches and torch
ops are seen as they happen. Any other effect must go through `as_step`. What a tape can't hold ends the recording, and
the function is then simply called each time: reading a tensor's values, or using one that it neither got nor made.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfwide import _compat
from halfwide.dispatch import launcher
from halfwide.dispatch.buffers import ALIGNMENT, recorders
from halfwide.dispatch.launcher import Launched, ceil_div, tensor_key
from halfwide.dispatch.library import tensors_in
from halfwide.dispatch.tape import DirectStep, HostStep, Layout, Tape, View

Function = TypeVar("Function", bound=Callable[..., None])

CALLS_BEFORE_RECORDING = 3  # a layout that is rare would not earn back the cost of a recording
_MAX_ARENA = 2**31 - 1  # bytes: AMD's binaries are compiled for storages under 2 GiB

# torch's functions, by name. One that is not listed is replayed if it gives tensors or None, and else ends the tape.
_ALLOCATIONS = {"empty", "new_empty", "empty_like"}
_QUESTIONS = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "is_floating_point", "is_neg", "numel"}
_QUESTIONS |= {"stride", "untyped_storage", _compat.IS_ZERO_TENSOR}
_VIEWS = {"__get__", "__getitem__", "contiguous", "detach", "expand", "narrow", "reshape", "t", "to", "unbind", "view"}


class _Buffer(NamedTuple):
    tensor: Tensor
    is_allocation: bool


class _Step(NamedTuple):
    """As it happened, with its tensors themselves."""

    host: HostStep
    launched: Launched | None = None


def _storage_id(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())  # torch keeps that object for as long as the storage lives


def _tensor_leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _compat.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Recorder(TorchFunctionMode):
    """Watches one call in one thread. It keeps every buffer alive, and so gives up past `max_bytes` of them."""

    def __init__(self, inputs: Sequence[Tensor], max_bytes: int) -> None:
        super().__init__()
        self.device, self.bytes_left = inputs[0].device, max_bytes
        self.input_count = len(inputs)
        self.buffers = {_storage_id(tensor): _Buffer(tensor, False) for tensor in inputs}  # by storage
        self.steps: list[_Step] = []
        self.is_paused = False
        self.is_sound = True

    def give_up(self) -> None:
        self.is_sound = False
        self.buffers.clear()
        self.steps.clear()

    def knows(self, tensor: Tensor) -> bool:
        return _storage_id(tensor) in self.buffers

    def _adopt(self, tensor: Tensor, is_allocation: bool) -> None:
        self.buffers[_storage_id(tensor)] = _Buffer(tensor, is_allocation)
        self.bytes_left -= tensor.untyped_storage().nbytes()
        if self.bytes_left < 0:
            self.give_up()

    def _append(self, step: _Step) -> None:
        if not all(map(self.knows, _tensor_leaves(step.host))):
            self.give_up()
        if self.is_sound:
            self.steps.append(step)

    def unwatched(self, function: Callable[..., Any], *arguments: Any) -> Any:
        was_paused, self.is_paused = self.is_paused, True
        try:
            return function(*arguments)
        finally:
            self.is_paused = was_paused

    def add(self, function: Callable[..., None], *arguments: Any) -> None:
        """Add a step for the replays, and don't run it now."""
        self.unwatched(self._append, _Step(HostStep(function, arguments, {})))

    def add_launch(self, launched: Launched, leading: Sequence[Any]) -> None:
        self.unwatched(self._append, _Step(HostStep(launched.launch, (launched.programs, *leading), {}), launched))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_paused or not self.is_sound:
            return result
        name, tensors = func.__name__, tensors_in([result])
        new_results = [place for place, tensor in enumerate(tensors) if not self.knows(tensor)]
        if name in (_VIEWS if tensors else _QUESTIONS) and not new_results:
            return result
        if name in _ALLOCATIONS and result.is_contiguous() and result.device == self.device:
            self._adopt(result, is_allocation=True)
        elif tensors or result is None:
            self._append(_Step(HostStep(func, args, kwargs or {}, new_results)))
            for place in new_results:
                self._adopt(tensors[place], is_allocation=False)
        else:
            self.give_up()
        return result


class _Numbering:
    """Gives each of a recording's storages its place among a replay's buffers.

    The first allocation is an arena for all that only kernels touch, since each tensor costs host time.
    """

    def __init__(self, recorder: Recorder, results: Sequence[Tensor | None]) -> None:
        self.buffers = recorder.buffers
        on_host = [step.host for step in recorder.steps if not step.launched]
        as_tensors = {_storage_id(leaf) for leaf in _tensor_leaves([results, on_host])}
        allocated = [key for key, buffer in self.buffers.items() if buffer.is_allocation]
        others = [key for key in self.buffers if key not in allocated]
        self.arena, size = recorder.input_count, 0
        self.starts: dict[int, int] = {}  # in the arena
        for key in allocated:
            end = size + ceil_div(self.buffers[key].tensor.nbytes, ALIGNMENT) * ALIGNMENT
            if key not in as_tensors and end <= _MAX_ARENA:
                self.starts[key], size = size, end
        apart = [key for key in allocated if key not in self.starts]
        self.order = [*others[: self.arena], None, *apart, *others[self.arena :]]
        self.allocations = [Layout((size,), (1,), torch.uint8), *[Layout.of(self.buffers[key].tensor) for key in apart]]

    def _view(self, tensor: Tensor) -> View:
        key, layout = _storage_id(tensor), Layout.of(tensor)
        base = self.buffers[key].tensor
        offset = int(tensor.storage_offset() * tensor.itemsize - base.storage_offset() * base.itemsize)
        if key in self.starts:
            return View(self.arena, self.starts[key] + offset, layout, is_whole=False)
        buffer = self.order.index(key)
        # An input's alias stays another tensor: autograd would copy a gradient that something else refers to.
        is_whole = tensor is base if buffer < self.arena else offset == 0 and layout == Layout.of(base)
        return View(buffer, offset, layout, is_whole)

    def with_views(self, value: Any) -> Any:
        """With a View for each tensor, in nested lists and tuples too."""
        if type(value) in (list, tuple):
            return type(value)(map(self.with_views, value))
        return self._view(value) if isinstance(value, Tensor) else value


def _make_tape(recorder: Recorder, results: Sequence[Tensor | None]) -> Tape | None:
    if not (recorder.is_sound and all(map(recorder.knows, _tensor_leaves(results)))):
        return None
    numbering, direct = _Numbering(recorder, results), None
    steps: list[HostStep | DirectStep] = []
    for (function, arguments, keywords, new_results), launched in recorder.steps:
        arguments = numbering.with_views(arguments)
        keywords = {name: numbering.with_views(value) for name, value in keywords.items()}
        if _tensor_leaves([arguments, keywords]):  # it lies in some other kind of container
            return None
        if launched and launched.direct and recorder.device.type == "cuda":
            _, *leading = arguments
            steps.append(DirectStep(launched, leading))
            direct = launched.direct
        else:
            steps.append(HostStep(function, arguments, keywords, new_results))
    current_stream = functools.partial(launcher.direct_stream, direct, recorder.device.index)
    return Tape(recorder.device, numbering.allocations, steps, numbering.with_views(list(results)), current_stream)


def current() -> Recorder | None:
    """This thread's recorder, if it is watching. A hot path first asks whether there are any `recorders`."""
    recorder: Recorder | None = recorders.get(threading.get_ident())
    return None if recorder is None or recorder.is_paused else recorder


def as_step(function: Function) -> Function:
    """For a function whose effect is on the host. A tape calls it again, and does not look inside."""

    @functools.wraps(function)
    def step(*arguments: Any) -> None:
        if not (recorders and (recorder := current())):
            return function(*arguments)
        recorder.add(function, *arguments)
        recorder.unwatched(function, *arguments)

    return step  # type: ignore[return-value]


class Replayer:
    """Calls `function(tensors, setting)`, or replays it. It returns a list of tensors and Nones.

    The tensors are plain and on one device, and the setting is hashable. A replay holds all of its temporaries at once,
    so a call that allocates over `max_bytes` in all is never replayed. Past `max_layouts`, all tapes are dropped.
    """

    def __init__(
        self,
        function: Callable[[Sequence[Tensor], Any], Sequence[Tensor | None]],
        max_bytes: int,
        max_layouts: int = 16,
    ) -> None:
        self.function, self.max_bytes, self.max_layouts = function, max_bytes, max_layouts
        self.known: dict[Hashable, Tape | int | None] = {}  # until a recording is tried, the count of calls

    def __call__(self, tensors: Sequence[Tensor], setting: Hashable = None) -> Sequence[Any]:
        key = setting, *map(tensor_key, tensors)
        known = self.known.get(key, 0)
        if type(known) is Tape:
            return known.replay(tensors)
        # Where two inputs share a storage, a pointer could be one of either. A later call may do.
        if known == CALLS_BEFORE_RECORDING and len(set(map(_storage_id, tensors))) == len(tensors):
            results, self.known[key] = self._record(tensors, setting)
            return results
        if len(self.known) >= self.max_layouts and key not in self.known:
            self.known.clear()
        results = self.function(tensors, setting)
        if isinstance(known, int):
            self.known[key] = min(known + 1, CALLS_BEFORE_RECORDING)
        return results

    def _record(self, tensors: Sequence[Tensor], setting: Hashable) -> tuple[Sequence[Any], Tape | None]:
        recorder = recorders[threading.get_ident()] = Recorder(tensors, self.max_bytes)
        try:
            with recorder:
                results = self.function(tensors, setting)
        finally:
            del recorders[threading.get_ident()]
        return results, _make_tape(recorder, results)
