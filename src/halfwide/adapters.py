"""Building blocks for adapters to other libraries.

With the names in `halfwide`, `halfwide.nn` and `halfwide.optim`, this is all that `halfwide.integrations` uses.

Operands:
    HALF_TYPES: The types that the GEMMs take, float16 and bfloat16.
    autocasting(tensor): Whether `torch.autocast` is on for that tensor's device.
    scatter_into(buffer, index, values, message): `index_copy_`, whose bad index has a message on ROCm too.
    is_dtensor(tensor): Whether it is a DTensor, without importing `torch.distributed.tensor`.
    linear_on_shards(linear, x, weight, bias): A linear layer on DTensors, from a function of each rank's shards.

A model's own layers:
    adopt(layer, cls): Change a linear layer's class in place, keeping its parameters, ties and hooks.
    has_plain_weight(layer): Whether its weight is no tensor subclass, such as a quantised one.
    KEEPS_FP32: The name of an attribute. Where it is true, `hw.nn.convert` leaves the module's inner layers alone.

Settings:
    read_switch(environ, name): An environment variable that is on or off, spelled as halfwide's own are.

Embedding tables:
    PerCallEmbeddingBags: A base class for modules with another library's interface and checkpoints.
    ShardedTables: A record by which a module shows a `TableOptimizer` the tables that `modules()` doesn't reach.
    lookup_of(bags): The table of each feature, the pooling and the output's type, as the module was given them.

Jagged batches:
    jagged: A module of the kernels behind FBGEMM's operators. Its functions give None where plain PyTorch should run.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from halfwide import nn, optim
from halfwide.dispatch.options import read_switch
from halfwide.embedding import layout
from halfwide.embedding.table_optimizer import ShardedTables
from halfwide.gemm.dtensor import is_dtensor, linear_on_shards
from halfwide.gemm.modules import KEEPS_FP32, adopt, has_plain_weight
from halfwide.jagged import api as jagged
from halfwide.tiling.autocast import autocasting
from halfwide.tiling.operands import HALF_TYPES
from halfwide.tiling.scatter import scatter_into

__all__ = ["HALF_TYPES", "autocasting", "is_dtensor", "linear_on_shards", "scatter_into"]
__all__ += ["KEEPS_FP32", "adopt", "has_plain_weight"]
__all__ += ["PerCallEmbeddingBags", "ShardedTables", "jagged", "lookup_of", "read_switch"]

_T = TypeVar("_T")


class Lookup(NamedTuple):
    features: list[int]
    pooling: str
    out_dtype: torch.dtype


def lookup_of(bags: nn.EmbeddingBags) -> Lookup:
    """Return those three of the module's arguments."""
    shape = layout.decode(bags._layout)
    return Lookup(list(shape.features), shape.pooling, shape.out_dtype)


class PerCallEmbeddingBags(nn.EmbeddingBags):
    """`hw.nn.EmbeddingBags` that updates its tables in each call's backward, as FBGEMM does, and not once a pass.

    Also as in FBGEMM, `prefetch` runs on the current stream unless it is given another.

    A subclass may give `optimizer` another meaning, and reach the settings through the methods here.

    Attributes:
        zeroed_buffers: The names of a subclass's own buffers that follow the tables to their device, and start from
            zero on leaving the meta device.
    """

    _updates_each_call = True
    zeroed_buffers: ClassVar[tuple[str, ...]] = ()

    def current_learning_rate(self) -> float:
        """Return the learning rate. This waits for a GPU only if the rate was set from a tensor there."""
        return self._current_rate()

    def change_settings(self, optimizer: optim.Optimizer | None) -> None:
        """Take all of an optimizer's settings but its learning rate.

        Args:
            optimizer: A record of the kind that the module was built with.

        Raises:
            ValueError: It is of another kind, and so needs another state.
        """
        self._change_settings(optimizer)

    def reset_optimizer(self) -> None:
        """Give the moments and the count of steps their first values, and drop any gradient that waits."""
        self._drop_gradient()
        self._reset_optimizer()

    @property
    def accumulates(self) -> bool:
        """Whether it was built with `accumulate=True`."""
        return self._accumulates

    @property
    def is_taken_over(self) -> bool:
        """Whether a `hw.optim.TableOptimizer` has been built over it. That lasts even if the optimizer is deleted."""
        return self._stepped_by is not None

    @property
    def table_optimizer_group(self) -> dict[str, Any] | None:
        """Its parameter group in that optimizer, or None if there is none or it is gone."""
        stepper = self._stepper
        return stepper._group_of(self) if stepper else None

    def drop_waiting_rows(self, table: int, rows: torch.Tensor) -> None:
        """Leave these rows of one table out of the gradient that waits for the next step, if any does."""
        if kept := self._kept():
            kept.drop_rows(table, rows)

    def on_loaded(self, buffers: Mapping[str, Any]) -> None:
        """A hook for subclasses, called once the module has caught up with tensors that a loader put in place.

        Args:
            buffers: By name, as the loader left them. Empty unless the module was built on the meta device.
        """

    def around_batch(self, is_prefetch: bool) -> contextlib.AbstractContextManager[None]:
        """A hook for subclasses: a context around each prefetch, and each forward pass of tables in host memory.

        It is never compiled: a compiled graph enters it each time that it runs.
        """
        return contextlib.nullcontext()

    def _prefetch(
        self, indices: torch.Tensor, offsets: torch.Tensor, request: Any, stream: torch.cuda.Stream | None
    ) -> None:
        if stream is None and self._weights.is_cuda:
            stream = torch.cuda.current_stream(self._weights.device)
        with self.around_batch(is_prefetch=True):
            super()._prefetch(indices, offsets, request, stream)

    def _through_cache(self, inputs: Any, request: Any, look_up: Callable[..., _T]) -> _T:
        with self.around_batch(is_prefetch=False):
            return super()._through_cache(inputs, request, look_up)

    def _first_values(self) -> dict[str, float]:
        return super()._first_values() | {name: 0 for name in self.zeroed_buffers if name in self._buffers}

    def _adopt_loaded_tensors(self) -> None:
        buffers = dict(self._buffers) if self._directory.is_meta else {}
        super()._adopt_loaded_tensors()
        self.on_loaded(buffers)
