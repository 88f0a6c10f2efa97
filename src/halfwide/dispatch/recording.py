"""Recording a call that keeps coming back with the same layouts, and replaying its `tape` from then on.

The function that is recorded must decide all by its tensors' layouts and its other arguments. Its launches and torch
ops are seen as they happen. Any other effect must go through `as_step`. What a tape can't hold ends the recording, and
the function is then simply called each time: reading a tensor's values, or using one that it neither got nor made.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfwide import _compat
from halfwide.dispatch.buffers import recorders
from halfwide.dispatch.launcher import Launched, tensor_key
from halfwide.dispatch.library import tensors_in
from halfwide.dispatch.numbering import Number, Stage, Step, buffer_id, make_tapes, tensor_leaves
from halfwide.dispatch.tape import HostStep, Tape

Function = TypeVar("Function", bound=Callable[..., None])

CALLS_BEFORE_RECORDING = 3  # a layout that is rare would not earn back the cost of a recording

# torch's functions, by name. One that is not listed is replayed if it gives tensors or None, and else ends the tape.
_ALLOCATIONS = {"empty", "new_empty", "empty_like"}
_QUESTIONS = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "is_floating_point", "is_neg", "numel"}
_QUESTIONS |= {"stride", "untyped_storage", _compat.IS_ZERO_TENSOR}
_VIEWS = {"__get__", "__getitem__", "contiguous", "detach", "expand", "narrow", "reshape", "t", "to", "unbind", "view"}


class Recorder(TorchFunctionMode):
    """Watches one call in one thread. It keeps every buffer alive, and so gives up past `max_bytes` of them.

    With `is_dry`, launches are only noted, and not made.
    """

    def __init__(self, inputs: Sequence[Tensor | Number], max_bytes: float, is_dry: bool = False) -> None:
        super().__init__()
        self.device = next(value.device for value in inputs if isinstance(value, Tensor))
        self.bytes_left, self.is_dry = max_bytes, is_dry
        self.buffers: dict[int, Tensor | Number] = {}  # by `buffer_id`
        self.stages: list[Stage] = []
        self.is_paused = False
        self.is_sound = True
        self.next_stage(*inputs)

    def next_stage(self, *inputs: Tensor | Number) -> None:
        """What follows goes on a tape of its own, which also gets these inputs."""
        keys = [buffer_id(value) for value in inputs]
        self.stages.append(Stage(keys, allocations=[], made=[], steps=[]))
        known = len(self.buffers)
        self.buffers |= zip(keys, inputs, strict=True)
        if len(self.buffers) < known + len(inputs):  # two share a storage, so a pointer could be one of either
            self.give_up()

    def give_up(self) -> None:
        self.is_sound = False
        self.buffers.clear()
        for stage in self.stages:
            stage.steps.clear()

    def knows(self, tensor: Tensor) -> bool:
        return buffer_id(tensor) in self.buffers

    def _adopt(self, tensor: Tensor, among: list[int]) -> None:
        among.append(buffer_id(tensor))
        self.buffers[buffer_id(tensor)] = tensor
        self.bytes_left -= tensor.untyped_storage().nbytes()
        if self.bytes_left < 0:
            self.give_up()

    def _append(self, step: Step) -> None:
        if not all(map(self.knows, tensor_leaves(step.host))):
            self.give_up()
        if self.is_sound:
            self.stages[-1].steps.append(step)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        recorders[threading.get_ident()] = self
        try:
            with self:
                yield
        finally:
            del recorders[threading.get_ident()]

    def tapes(self, results: Sequence[Tensor | None], spare: Sequence[Tensor | None] = ()) -> list[Tape] | None:
        """One for each stage, if the call can be replayed. The last has the `results`, and then the `spare` ones.

        Those are results that are seldom wanted, and so are not worth an allocation of their own.
        """
        if not (self.is_sound and all(map(self.knows, tensor_leaves([results, spare])))):
            return None
        return make_tapes(self.device, self.buffers, self.stages, results, spare)

    def unwatched(self, function: Callable[..., Any], *arguments: Any) -> Any:
        was_paused, self.is_paused = self.is_paused, True
        try:
            return function(*arguments)
        finally:
            self.is_paused = was_paused

    def add(self, function: Callable[..., None], *arguments: Any) -> None:
        """Add a step for the replays, and don't run it now."""
        self.unwatched(self._append, Step(HostStep(function, arguments, {})))

    def add_launch(self, launched: Launched, leading: Sequence[Any]) -> None:
        self.unwatched(self._append, Step(HostStep(launched.launch, (launched.programs, *leading), {}), launched))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_paused or not self.is_sound:
            return result
        name, tensors = func.__name__, tensors_in([result])
        new_results = [place for place, tensor in enumerate(tensors) if not self.knows(tensor)]
        if name in (_VIEWS if tensors else _QUESTIONS) and not new_results:
            return result
        if name in _ALLOCATIONS and result.is_contiguous() and result.device == self.device:
            self._adopt(result, self.stages[-1].allocations)
        elif tensors or result is None:
            self._append(Step(HostStep(func, args, kwargs or {}, new_results)))
            for place in new_results:
                self._adopt(tensors[place], self.stages[-1].made)
        else:
            self.give_up()
        return result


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
        if known == CALLS_BEFORE_RECORDING and len(set(map(buffer_id, tensors))) == len(tensors):
            results, self.known[key] = self._record(tensors, setting)
            return results
        if len(self.known) >= self.max_layouts and key not in self.known:
            self.known.clear()
        results = self.function(tensors, setting)
        if isinstance(known, int):
            self.known[key] = min(known + 1, CALLS_BEFORE_RECORDING)
        return results

    def _record(self, tensors: Sequence[Tensor], setting: Hashable) -> tuple[Sequence[Any], Tape | None]:
        recorder = Recorder(tensors, self.max_bytes)
        with recorder.watching():
            results = self.function(tensors, setting)
        tapes = recorder.tapes(results)
        return results, tapes[0] if tapes else None
