"""Real logits that note what a model does to them after its head, so that later steps of `generate` can do without."""

import dataclasses
from typing import Any

from torch import Tensor

from halfwide.integrations.transformers.deferred import LogitTransform

# torch's functions and methods, by name.
_COPIES = ("to", "float", "contiguous", "clone", "detach")
_MULTIPLICATIONS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__")
_DIVISIONS = ("div", "div_", "__truediv__", "__itruediv__")


@dataclasses.dataclass
class Watch:
    """What has been done to one result of the head. Each operation must take the result of the one before."""

    transform: LogitTransform
    latest: Tensor | None = None
    fault: str | None = None  # the first operation that `transform` can't express

    def follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        transform = self._after(name, args, kwargs) if args and args[0] is self.latest else None
        if transform is None:
            self.fault = self.fault or name
        else:
            self.transform = transform
            self.latest = result

    def _after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LogitTransform | None:
        logits, *others = args
        if name in _COPIES or (name == "__getitem__" and _keeps_last_position(others[0], logits.ndim)):
            return self.transform
        if name == "tanh" and self.transform.cap is None and not kwargs:
            return self.transform.tanh()
        if kwargs or len(others) != 1 or not isinstance(others[0], (int, float)):
            return None
        if name in _MULTIPLICATIONS:
            return self.transform.scaled(others[0])
        return self.transform.scaled(1.0, others[0]) if name in _DIVISIONS else None


def _keeps_last_position(index: Any, ndim: int) -> bool:
    """Whether an index takes the last position of each sequence, or cuts padding from the end of the vocabulary."""
    if not isinstance(index, tuple) or not all(part is Ellipsis or isinstance(part, (int, slice)) for part in index):
        return False
    whole = slice(None)
    if ndim == 3 and index in ((whole, -1), (whole, -1, whole)):
        return True
    *leading, last = index
    is_cut = isinstance(last, slice) and last.start in (None, 0) and last.step in (None, 1)
    return is_cut and leading in ([Ellipsis], [whole] * (ndim - 1))


class WatchedLogits(Tensor):
    """An ordinary tensor, whose results are watched too."""

    watch: Watch

    @staticmethod
    def of(logits: Tensor, watch: Watch) -> "WatchedLogits":
        watched = logits.as_subclass(WatchedLogits)
        watched.watch = watch
        watch.latest = watched
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", str(func))
        results = _watched_in([result])
        if results or name == "__setitem__":  # anything else only reads them, as `shape` does
            for source in _watched_in([*args, *kwargs.values()]):
                source.watch.follow(name, args, kwargs, result)
                for own in results:
                    own.watch = source.watch
        return result


def _watched_in(values: list[Any]) -> list[WatchedLogits]:
    """Also those inside a list or a tuple, as `cat` takes them and `split` returns them."""
    flat = [own for value in values for own in (value if isinstance(value, (list, tuple)) else [value])]
    return [own for own in flat if isinstance(own, WatchedLogits)]
