"""Logits that are never computed: a record of what a model does to them, up to its cross-entropy.

The model's own code runs on this record, so its scale, soft cap, shift and reduction need no table of families.
Whatever the record can't express raises, on every call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import TRANSFORMERS
from halfwide.integrations.transformers.layers import Head, Outputs, run_head
from halfwide.integrations.transformers.parallel import rows_of


def unsupported(what: str) -> TypeError:
    return TypeError(
        f"halfwide can't reproduce this model's loss without its logits: {what}. "
        "Between the head and the cross-entropy it serves a constant scale and one soft cap; "
        f"for this model use use_fp32_head, which keeps the logits {TRANSFORMERS.versions()}"
    )


class LogitTransform(NamedTuple):
    """What is done to the result y of the head's GEMM: `y * multiplier / divisor`, and with a cap, `cap * tanh` of it.

    The two factors are kept apart, so that dividing by a cap and multiplying by it again gives a scale of exactly 1.
    """

    multiplier: float = 1.0
    divisor: float = 1.0
    cap: float | None = None

    @staticmethod
    def of(head: Head) -> "LogitTransform":
        """What an `LMHead` does itself."""
        return LogitTransform().then(getattr(head.base, "scale", 1.0), getattr(head.base, "softcap", None))

    def scaled(self, multiplier: float, divisor: float = 1.0) -> "LogitTransform":
        if self.cap is None:
            return LogitTransform(self.multiplier * multiplier, self.divisor * divisor)
        return LogitTransform(self.multiplier, self.divisor, cap=self.cap * multiplier / divisor)

    def tanh(self) -> "LogitTransform":
        if self.cap is not None:
            raise unsupported("it caps them twice")
        return LogitTransform(self.multiplier, self.divisor, cap=1.0)

    def then(self, scale: float, softcap: float | None) -> "LogitTransform":
        """This transform, followed by a scale and a soft cap."""
        return self.scaled(scale) if softcap is None else self.scaled(scale, softcap).tanh().scaled(softcap)

    def keywords(self) -> dict[str, Any]:
        """The same transform, as arguments of `hw.cross_entropy`."""
        if self.cap is None:
            return {"scale": self.multiplier / self.divisor}
        return {"scale": self.multiplier * self.cap / self.divisor, "softcap": abs(self.cap)}


def _constant(value: Any) -> float:
    if not isinstance(value, (int, float)):
        raise unsupported(f"it scales them by a {type(value).__name__}")
    return float(value)


def _refusal(what: str) -> Any:
    def refuse(*args: Any) -> NoReturn:
        raise unsupported(what)

    return refuse


class DeferredLogits:
    """Stands for FP32 logits of the shape [*hidden.shape[:-1], vocabulary]."""

    dtype = torch.float32

    def __init__(self, head: Head, hidden: Tensor, vocabulary: int, transform: LogitTransform, options: Any) -> None:
        self._head = head
        self._hidden = hidden
        self._vocabulary = vocabulary
        self._transform = transform
        self._options = options  # further keywords of `hw.cross_entropy`

    def run(self, op: Callable[..., Outputs], targets: Tensor) -> Outputs:
        """`op(hidden, weight, targets, bias, **keywords)` inside the head's hooks. It is like `hw.logprobs`."""
        keywords = {**self._options, **self._transform.keywords()}
        if self._vocabulary != rows_of(self._head.base):
            keywords["vocab_size"] = self._vocabulary
        return run_head(self._head, functools.partial(op, **keywords), self._hidden, targets)

    def _reshaped(self, hidden: Tensor, vocabulary: int) -> "DeferredLogits":
        return DeferredLogits(self._head, hidden, vocabulary, self._transform, self._options)

    def _transformed(self, transform: LogitTransform) -> "DeferredLogits":
        return DeferredLogits(self._head, self._hidden, self._vocabulary, transform, self._options)

    @property
    def device(self) -> torch.device:
        return self._hidden.device

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._hidden.shape[:-1], self._vocabulary)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        """A cast would only round them, and the loss is computed wherever the weight is."""
        return self

    float = contiguous = to

    def __mul__(self, factor: Any) -> "DeferredLogits":
        return self._transformed(self._transform.scaled(_constant(factor)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "DeferredLogits":
        return self._transformed(self._transform.scaled(1.0, _constant(divisor)))

    def tanh(self) -> "DeferredLogits":
        return self._transformed(self._transform.tanh())

    def reshape(self, *shape: Any) -> "DeferredLogits":
        *rows, columns = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        if columns != self._vocabulary and (columns != -1 or math.prod(rows) != math.prod(self.shape[:-1])):
            raise unsupported(f"it reshapes logits of {self.shape} to {(*rows, columns)}")
        return self._reshaped(self._hidden.reshape(*rows, self._hidden.shape[-1]), self._vocabulary)

    view = reshape

    def __getitem__(self, index: Any) -> "DeferredLogits":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is Ellipsis or isinstance(part, (int, slice)) for part in parts):
            raise unsupported("it indexes them by something other than slices")
        if parts[-1] is Ellipsis or (len(parts) < self._hidden.ndim and not any(part is Ellipsis for part in parts)):
            return self._reshaped(self._hidden[parts], self._vocabulary)
        columns = parts[-1]
        if not isinstance(columns, slice) or columns.start not in (None, 0) or columns.step not in (None, 1):
            raise unsupported(f"it takes the part {columns} of the vocabulary")
        # What is cut from the end of the vocabulary is padding.
        return self._reshaped(self._hidden[(*parts[:-1], slice(None))], len(range(self._vocabulary)[columns]))

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Any:
        if weight is not None or size_average is not None or reduce is not None:
            raise unsupported("its cross-entropy is given weight, size_average or reduce")
        if self._hidden.ndim != 2 or target.is_floating_point():
            raise unsupported(f"its cross-entropy takes logits of {self.shape} and targets of {target.dtype}")
        options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}

        def loss(*operands: Any, **keywords: Any) -> Outputs:
            return (hw.cross_entropy(*operands, **keywords).to(target.device),)

        return self.run(functools.partial(loss, **options), target)[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], DeferredLogits):
            if func is F.cross_entropy:
                return args[0]._cross_entropy(*args[1:], **(kwargs or {}))
            if func is torch.tanh and not kwargs:
                return args[0].tanh()
        raise unsupported(f"it passes them to {getattr(func, '__name__', func)}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # protocols are probed with hasattr
            raise AttributeError(name)
        raise unsupported(f"it uses logits.{name}")

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __rtruediv__ = _refusal("it does arithmetic on them")
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refusal("it compares them")
    __setitem__ = _refusal("it overwrites some of them")
    __hash__ = object.__hash__
