"""The jagged ops, for an operator that also has them in plain PyTorch.

Each gives its results from the kernels, or None where the call takes the `torch` route. The operator then runs its own
code, which also names any bad argument. A call that torch is tracing or transforming gets None, with no plan.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfwide.dispatch import plans
from halfwide.dispatch.library import unobserved
from halfwide.dispatch.options import active
from halfwide.dispatch.trace import open_traces, record
from halfwide.jagged import routes
from halfwide.jagged.configs import MOST_BUCKETS, MOST_LENGTHS, MOST_VALUES
from halfwide.jagged.launch import Bucketized, Permuted
from halfwide.jagged.problem import Buckets, Operand, Problem

__all__ = ["Buckets", "bucketize", "complete_cumsum", "invert_permute", "permute_columns", "permute_segments"]

T = TypeVar("T")

_TOO_MANY_LENGTHS = f"the kernels take at most {MOST_LENGTHS} lengths"
_TOO_MANY_VALUES = f"the kernels take at most {MOST_VALUES} values"
_NO_SEGMENTS = "the kernels need at least one length"
_UNEVEN_WEIGHTS = "the kernels take one weight for each value"


def _describe(names: tuple[str, ...], key: tuple[Any, ...], options_key: str) -> Problem:
    obstacle, buckets, *facts = key
    operands = tuple((name, Operand(*own)) for name, own in zip(names, facts, strict=True) if own)
    _, first = operands[0]
    hardware = plans.planned_hardware(first.device, options_key)
    return Problem(hardware, first.device, operands, buckets, obstacle)


def _launcher(
    op: routes.JaggedOp, obstacle: str | None, buckets: Buckets | None, first: Tensor, *others: Tensor | None
) -> Callable[..., T | None]:
    """Find the plan, and record the call. The kernels specialise on no size and no alignment, so the key has none."""
    key: tuple[Any, ...] = obstacle, buckets
    for tensor in first, *others:
        if tensor is None:
            key += (None,)
        else:
            key += ((tensor.dtype, tensor.device, tensor.ndim, tensor.requires_grad and torch.is_grad_enabled()),)
    options_key = active.key
    plan = plans.lookup(op.op, key, options_key, first, _describe, op.operands, key, options_key)
    if open_traces:
        record(plan.call)
    return plan.launch


def complete_cumsum(lengths: Tensor) -> Tensor | None:
    """[n] lengths to [n + 1] offsets of the same type."""
    if not unobserved(lengths):
        return None
    count = lengths.numel()
    obstacle = _TOO_MANY_LENGTHS if count > MOST_LENGTHS else None
    return _launcher(routes.OFFSETS, obstacle, None, lengths)(lengths.contiguous(), count)


def permute_segments(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None, new_size: int | None
) -> Permuted | None:
    """Segment i of the result is segment `permute[i]`.

    Args:
        permute: [chosen]. It may repeat a segment, or leave one out.
        lengths: [segments], or [features, batch], where all the bags of a feature are one segment.
        values: [size].
        weights: [size]: these move with the values.
        new_size: The number of values in the result, if it is known.

    Returns:
        The lengths, values and weights of the result.
    """
    if not unobserved(permute, lengths, values, weights):
        return None
    count = lengths.numel()
    chosen = permute.numel()
    size = values.numel()
    obstacle = None
    if new_size is None or new_size < 0:
        obstacle = "the kernels need the size of the result"
    elif not (count and chosen and lengths.ndim):
        obstacle = _NO_SEGMENTS
    elif count + count // lengths.shape[0] * chosen > MOST_LENGTHS:
        obstacle = _TOO_MANY_LENGTHS
    elif size > MOST_VALUES or new_size > MOST_VALUES:
        obstacle = _TOO_MANY_VALUES
    elif weights is not None and weights.numel() != size:
        obstacle = _UNEVEN_WEIGHTS
    weights = None if weights is None else weights.contiguous()
    return _launcher(routes.PERMUTE, obstacle, None, permute, lengths, values, weights)(
        permute.contiguous(), lengths.contiguous(), values.contiguous(), weights, new_size
    )


def bucketize(
    lengths: Tensor, indices: Tensor, block_sizes: Tensor, weights: Tensor | None, buckets: Buckets, is_plain: bool
) -> Bucketized | None:
    """Split each bag among the ranks that hold its rows.

    Args:
        lengths: [features * batch].
        indices: [lookups].
        block_sizes: [features]: the rows that each rank holds.
        weights: [lookups]: these move with the indices.
        buckets: The number of ranks, and what to return.
        is_plain: False if the call has an option that these arguments don't describe.

    Returns:
        The lengths [ranks * features * batch], indices and weights, in that order of bags; where each of these indices
        stood in its bag; and where each index of the input has gone.
    """
    if not unobserved(lengths, indices, block_sizes, weights):
        return None
    bags = lengths.numel()
    features = block_sizes.numel()
    obstacle = None
    if not is_plain:
        obstacle = "the kernels take one even block for each rank, and the same batch size and options for all features"
    elif not 1 <= buckets.ranks <= MOST_BUCKETS:
        obstacle = f"the kernels take 1 to {MOST_BUCKETS} buckets"
    elif not bags:
        obstacle = _NO_SEGMENTS
    elif not features or bags % features or block_sizes.dtype != indices.dtype:
        obstacle = "the kernels take a block size for each feature, of the indices' type"
    elif bags * buckets.ranks > MOST_LENGTHS:
        obstacle = _TOO_MANY_LENGTHS
    elif indices.numel() > MOST_VALUES:
        obstacle = _TOO_MANY_VALUES
    elif weights is not None and weights.numel() != indices.numel():
        obstacle = _UNEVEN_WEIGHTS
    weights = None if weights is None else weights.contiguous()
    return _launcher(routes.BUCKETIZE, obstacle, buckets, lengths, indices, block_sizes, weights)(
        lengths.contiguous(), indices.contiguous(), block_sizes.contiguous(), weights
    )


def invert_permute(permute: Tensor) -> Tensor | None:
    """The permutation that undoes `permute`."""
    if not unobserved(permute):
        return None
    count = permute.numel()
    obstacle = _TOO_MANY_VALUES if count > MOST_VALUES else None
    return _launcher(routes.INVERT, obstacle, None, permute)(permute.contiguous(), count)


def permute_columns(matrix: Tensor, columns: Tensor) -> Tensor | None:
    """`matrix[:, columns]`, where `columns` is as long as the matrix is wide."""
    if not unobserved(matrix, columns):
        return None
    obstacle = None
    if matrix.shape[1:] != columns.shape:
        obstacle = "the kernels take a source for each column"
    elif matrix.numel() > MOST_VALUES:
        obstacle = _TOO_MANY_VALUES
    return _launcher(routes.COLUMNS, obstacle, None, matrix, columns)(matrix.contiguous(), columns.contiguous())
