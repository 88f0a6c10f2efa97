"""What else can be done with a backward pass's gradient: merging several, summing it by row, or making it a tensor."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import assertions, library
from halfwide.embedding import layout, ops, optimizers
from halfwide.embedding.batch import MAX_LOOKUPS
from halfwide.embedding.calls import Request
from halfwide.embedding.layout import FIELD, Layout
from halfwide.embedding.problem import Gradient, Lookups, State
from halfwide.embedding.reference.masked_gather import without_autocast


def _flag(halt: Tensor) -> Tensor:
    """The one entry of `Lookups.halt` that counts."""
    return halt.view(-1)[:1]


def _live_keys(lookups: Lookups, no_key: int) -> Tensor:
    """The sorted keys, all turned into `no_key` if the batch is halted."""
    keys = lookups.sorted_keys
    return keys if lookups.halt is None else torch.where(_flag(lookups.halt) == 0, keys, no_key)


def _places(keys: Tensor) -> Tensor:
    """The number of each sorted key among the distinct ones."""
    return (keys.diff(prepend=keys[:1] - 1) != 0).cumsum(0) - 1


def moved(gradient: Gradient, device: torch.device) -> Gradient:
    if gradient.values.device == device:
        return gradient
    fields = [None if field is None else field.to(device) for field in gradient.lookups]
    return Gradient(gradient.values.to(device), Lookups._make(fields))


def halted_if(lookups: Lookups, condition: Tensor) -> Lookups:
    """`condition` is one boolean on the device."""
    halt = condition.view(1) if lookups.halt is None else condition.view(1) | (_flag(lookups.halt) != 0)
    return lookups._replace(halt=halt.int())


def without_rows(gradient: Gradient, keys: Tensor, no_key: int) -> Gradient:
    """The same gradient, in which no lookup is of a row that has one of these keys."""
    lookups = gradient.lookups
    is_dropped = torch.isin(lookups.sorted_keys, keys.to(lookups.sorted_keys))
    sorted_keys, places = lookups.sorted_keys.masked_fill(is_dropped, no_key).sort(stable=True)
    return Gradient(gradient.values, lookups._replace(sorted_keys=sorted_keys, order=lookups.order[places]))


@functools.lru_cache(maxsize=256)
def _with_gradient_type(encoded: str, dtype: torch.dtype) -> str:
    return layout.encode(replace(layout.decode(encoded), out_dtype=dtype))


@without_autocast
def merge(gradients: Sequence[Gradient], request: Request) -> tuple[Gradient, Request]:
    """Several batches as one, so that a row which they share gets a single update, at the first one's learning rate."""
    merged = gradients[0] if len(gradients) == 1 else _concatenated(gradients, layout.decode(request.layout).no_key)
    return merged, request._replace(layout=_with_gradient_type(request.layout, merged.values.dtype))


def _concatenated(gradients: Sequence[Gradient], no_key: int) -> Gradient:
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
    halts = [_flag(part.halt) for part in parts if part.halt is not None]
    halt = torch.stack(halts).amin(0).int() if len(halts) == len(parts) else None
    keys, order = torch.cat([_live_keys(part, no_key) for part in parts]).sort(stable=True)
    return Gradient(values, Lookups(keys, order, torch.cat(sources), scales, parts[0].learning_rate, halt))


@without_autocast
def by_row(metadata: Tensor, gradient: Gradient, request: Request) -> Gradient:
    """The same gradient with one lookup for each distinct row. Its values are the rows' sums, in FP32.

    Only the device knows how many rows each table has in the batch. So the metadata of the sums is made there, and
    they get room for the worst case.
    """
    shape = layout.decode(request.layout)
    keys = _live_keys(gradient.lookups, shape.no_key)
    places = _places(keys)
    count = min(len(keys), shape.no_key + 1)
    distinct = keys.new_full((count,), shape.no_key).scatter_(0, places, keys)

    tables = metadata[:, len(shape.features) :]
    first_keys = tables[FIELD["first_key"]].contiguous()
    widths = tables[FIELD["width"]]
    starts = torch.searchsorted(distinct.long(), first_keys)
    rows = torch.searchsorted(distinct.long(), first_keys + tables[FIELD["rows"]]) - starts
    bases = (rows * widths).cumsum(0) - rows * widths
    compact = metadata.clone()
    for name, values in (("first_key", starts), ("rows", rows), ("base", bases)):
        compact[FIELD[name], len(shape.features) :] = values
    compact[FIELD["location"]].zero_()

    most = max(1, min(count * shape.widths[-1], sum(shape.elements)))
    grain = max(1, layout.next_power_of_2(most) // 16)  # each size has a plan of its own
    sums = metadata.new_zeros(-(-most // grain) * grain, dtype=torch.float32)
    renumbered = torch.where(keys < shape.no_key, places.to(keys.dtype), shape.no_key)
    summing = request._replace(
        layout=layout.encode(replace(shape, locations=("device",) * len(shape.tables), cache=None)),
        rule=optimizers.encode(optimizers.Rule("gradient", max_gradient=optimizers.decode(request.rule).max_gradient)),
    )
    lookups = gradient.lookups._replace(sorted_keys=renumbered, learning_rate=None)
    ops.update(State(sums), compact, Gradient(gradient.values, lookups), summing)

    order = torch.arange(count, device=keys.device)
    table = torch.searchsorted(first_keys, distinct.long(), right=True) - 1
    sources = torch.where(distinct < shape.no_key, bases[table] + (order - starts[table]) * widths[table], 0)
    sources = sources.int() if len(sums) < 2**31 else sources
    return Gradient(sums, Lookups(distinct, order, sources, None, None, gradient.lookups.halt))


def dense(shape: torch.Size, dtype: torch.dtype, metadata: Tensor, gradient: Gradient, request: Request) -> Tensor:
    summed = gradient.lookups.sorted_keys.new_zeros(shape, dtype=dtype)
    ops.update(State(summed), metadata, gradient, request)
    return summed


def compact_layout(shape: Layout) -> Layout:
    """One table in which the rows that a batch looks up are numbered from 0."""
    return Layout(((MAX_LOOKUPS, shape.widths[0]),), (0,), shape.pooling, shape.out_dtype, ("device",))


def sparse(
    weights: Tensor,
    dtype: torch.dtype,
    compact_metadata: Tensor,
    gradient: Gradient,
    request: Request,
    unique_rows: int | None,
) -> Tensor:
    """Only the device knows how many rows are distinct, so spare entries repeat a looked-up row with zeros."""
    shape = layout.decode(request.layout)
    keys = _live_keys(gradient.lookups, shape.no_key).long()
    live = keys < shape.no_key
    places = _places(keys)
    summed = weights.new_zeros(len(keys), weights.shape[1], dtype=dtype)
    renumbered = gradient.lookups._replace(sorted_keys=torch.where(live, places, MAX_LOOKUPS).int())
    compact = Gradient(gradient.values, renumbered)
    ops.update(State(summed), compact_metadata, compact, request._replace(layout=layout.encode(compact_layout(shape))))

    spare = torch.where(live[:1], keys[:1], 0)
    rows = spare.repeat(len(keys)).scatter_(0, places, torch.where(live, keys, spare))
    entries = min(len(keys), shape.no_key)
    if unique_rows is not None and unique_rows < entries:
        entries = unique_rows
        fits, message = ~(live & (places >= entries)).any(), f"the batch has more rows than unique_rows={entries}"
        if assertions.DEFERRED and not fits.is_cpu and library.computes(fits, fits):
            assertions.defer(fits, message, summed[:entries])
        else:
            _compat.assert_async(fits, message)
    return torch.sparse_coo_tensor(rows[None, :entries], summed[:entries], weights.shape, check_invariants=False)
