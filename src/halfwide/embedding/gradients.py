"""What else can be done with a backward pass's gradient: merging several, or making it a tensor."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from halfwide.embedding import layout, ops
from halfwide.embedding.batch import MAX_LOOKUPS
from halfwide.embedding.calls import Request
from halfwide.embedding.layout import Layout
from halfwide.embedding.problem import Gradient, Lookups, State


def _live_keys(lookups: Lookups, no_key: int) -> Tensor:
    return lookups.sorted_keys if lookups.halt is None else torch.where(lookups.halt == 0, lookups.sorted_keys, no_key)


def merge(gradients: Sequence[Gradient], no_key: int, learning_rate: Tensor) -> Gradient:
    """Several batches as one, so that a row which they share gets a single update."""
    parts = [gradient.lookups for gradient in gradients]
    if (count := sum(len(part.order) for part in parts)) > MAX_LOOKUPS:
        raise ValueError(f"one update takes at most {MAX_LOOKUPS} lookups, and {count} have accumulated")
    values = torch.cat([gradient.values.view(-1) for gradient in gradients])
    source_dtype = torch.int32 if len(values) < 2**31 else torch.int64
    shifts = itertools.accumulate((gradient.values.numel() for gradient in gradients), initial=0)
    sources = [part.sources[part.order].to(source_dtype) + shift for part, shift in zip(parts, shifts, strict=False)]
    scales = None
    if any(part.scales is not None for part in parts):
        ones = values.new_ones(1, dtype=torch.float32)
        scales = torch.cat([ones.expand(len(p.order)) if p.scales is None else p.scales[p.order] for p in parts])
    halts = [part.halt for part in parts if part.halt is not None]
    halt = torch.stack(halts).min() if len(halts) == len(parts) else None
    keys, order = torch.cat([_live_keys(part, no_key) for part in parts]).sort(stable=True)
    return Gradient(values, Lookups(keys, order, torch.cat(sources), scales, learning_rate, halt))


def dense(weights: Tensor, directory: Tensor, gradient: Gradient, request: Request) -> Tensor:
    summed = torch.zeros_like(weights)
    ops.update(State(summed), directory, gradient, request)
    return summed


def compact_layout(shape: Layout) -> Layout:
    """One table in which the rows that a batch looks up are numbered from 0."""
    return Layout(((MAX_LOOKUPS, shape.widths[0]),), (0,), shape.pooling, shape.out_dtype, ("device",))


def sparse(
    weights: Tensor, compact_directory: Tensor, gradient: Gradient, request: Request, unique_rows: int | None
) -> Tensor:
    """Only the device knows how many rows are distinct, so spare entries repeat a looked-up row with zeros."""
    shape = layout.decode(request.layout)
    keys = _live_keys(gradient.lookups, shape.no_key).long()
    live = keys < shape.no_key
    places = (keys.diff(prepend=keys[:1] - 1) != 0).cumsum(0) - 1
    summed = weights.new_zeros(len(keys), weights.shape[1])
    renumbered = gradient.lookups._replace(sorted_keys=torch.where(live, places, MAX_LOOKUPS).int())
    compact = Gradient(gradient.values, renumbered)
    ops.update(State(summed), compact_directory, compact, request._replace(layout=layout.encode(compact_layout(shape))))

    spare = torch.where(live[:1], keys[:1], 0)
    rows = spare.repeat(len(keys)).scatter_(0, places, torch.where(live, keys, spare))
    entries = min(len(keys), shape.no_key)
    if unique_rows is not None and unique_rows < entries:
        entries = unique_rows
        torch._assert_async(~(live & (places >= entries)).any(), f"the batch has more rows than unique_rows={entries}")
    return torch.sparse_coo_tensor(rows[None, :entries], summed[:entries], weights.shape, check_invariants=False)
