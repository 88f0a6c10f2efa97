"""Values of only the rows that a batch looked up. Those of another batch may have the same size, and other rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import get_default_nowrap_functions

from halfwide._compat import subclasses_off, tree_leaves, tree_map_only


class Rows(NamedTuple):
    module: int
    order: int  # a number for one list of rows


class RowValues(Tensor):
    """An op's result is of the same rows if it has as many elements. Values of a module's other rows are refused."""

    rows: Rows

    @classmethod
    def of(cls, values: Tensor, rows: Rows) -> Tensor:
        tagged = values.as_subclass(cls)
        tagged.rows = rows
        return tagged

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, cls)]
        if len({value.rows for value in given}) > len({value.rows.module for value in given}):
            raise RuntimeError(
                "these gradients of fused tables come from different batches, so their elements are of different rows; "
                "let the backward passes add up in anchor.grad, or build the tables with optimizer=None"
            )
        with subclasses_off():
            by_size = {value.numel(): value.rows for value in given if value.numel() > 1}
            is_ambiguous = len({value.rows for value in given}) > len(by_size)

            def tag(result: Tensor) -> Tensor:
                rows = None if is_ambiguous or type(result) is not Tensor else by_size.get(result.numel())
                return result if rows is None else cls.of(result, rows)

            result = func(*args, **(kwargs or {}))
            return result if func in get_default_nowrap_functions() else tree_map_only(Tensor, tag, result)
