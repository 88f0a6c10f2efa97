"""The forward pass, the per-sample weights' gradient and the update, in PyTorch. They take one width at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.embedding.batch import Batch, variable_batch
from halfwide.embedding.bounds import BAD_OFFSETS, Faults
from halfwide.embedding.host.settings import COUNTER, MARKS
from halfwide.embedding.layout import FIELD, Layout
from halfwide.embedding.optimizers import MOMENTS, ROW, Rule
from halfwide.embedding.problem import Gradient, HostTables, Inputs, Lookups, Result, SampleInputs, State
from halfwide.embedding.reference import formulas, row_placement
from halfwide.embedding.reference.masked_gather import (
    Journal,
    all_or_nothing,
    put,
    read,
    select,
    without_autocast,
    write,
)
from halfwide.embedding.reference.row_placement import Stores


def _sums(count: int, groups: Tensor, rows: Tensor, real: Tensor) -> Tensor:
    rows = torch.where(real[:, None], rows, 0.0)
    sums = rows.new_zeros(count, rows.shape[1])
    # Each is the form that adds in a fixed order on its device.
    return sums.index_put_((groups,), rows, accumulate=True) if rows.is_cuda else sums.index_add_(0, groups, rows)


def _stores(weights: Tensor, host: HostTables | None) -> Stores:
    return Stores(weights, host and host.weights, host.cache.lines if host and host.cache else None)


def _widths(layout: Layout, values: Tensor, lookups: int) -> Iterator[int]:
    """The widths that some lookup can have, given the output or its gradient."""
    filled = {width for rows, width in layout.tables if rows}
    return (width for width in layout.widths if width in filled and lookups and width <= values.numel())


def _bags(layout: Layout, batch: Batch, metadata: Tensor) -> tuple[Tensor, Tensor]:
    """For each bag: its column of the metadata, and where its output starts."""
    bag = torch.arange(batch.bags, device=metadata.device)
    features = metadata[:, : len(layout.features)]
    entry_of = features[FIELD["number"]].argsort()
    if (variable := variable_batch(layout, batch, metadata.device)) is None:
        entry = entry_of[bag // batch.size]
        return entry, bag % batch.size * layout.columns[-1] + features[FIELD["column"]][entry]
    first_bags, _, starts = variable.t().contiguous()
    part = torch.searchsorted(first_bags, bag, right=True) - 1
    entry = entry_of[part // batch.ranks]
    return entry, starts[part] + (bag - first_bags[part]) * features[FIELD["width"]][entry]


def _bag_of_lookups(offsets: Tensor, batch: Batch) -> Tensor:
    """-1 for a lookup that comes before the first bag."""
    positions = torch.arange(batch.lookups, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, positions, right=True) - 1


def _padded(by_bag: Tensor) -> Tensor:
    """With a zero at the end, which bag -1 indexes."""
    return torch.cat([by_bag, by_bag.new_zeros(1)])


class Listed(NamedTuple):
    keys: Tensor  # of each lookup
    bag: Tensor  # of each lookup
    offsets: Tensor  # repaired
    entries: Tensor  # this and the next as `_bags` gives them
    starts: Tensor
    halt: Tensor | None


def _report(faults: Faults, bad_indices: Tensor, features: Tensor, bad_offsets: Tensor) -> Tensor | None:
    """As the kernels do. Returns the batch's `Lookups.halt`."""
    if faults.total is None or faults.alarm is None:
        return None
    count = bad_indices.sum() + bad_offsets.sum()
    faults.total.data.add_(count)  # unseen by autograd, as a kernel's write is
    code = torch.where(bad_offsets.any(), BAD_OFFSETS, _padded(torch.where(bad_indices, features + 1, 0)).max())
    earlier = faults.alarm.to(count.device, non_blocking=True)
    faults.alarm.copy_(torch.where(count > 0, code, earlier), non_blocking=True)
    return (count > 0).int().view(1) if faults.halts else None


def list_keys(layout: Layout, inputs: Inputs, batch: Batch, faults: Faults) -> Listed:
    metadata, indices = inputs.metadata, inputs.indices.long()
    offsets = inputs.offsets.clamp(0, batch.lookups).cummax(0).values.int()
    offsets[-1:].fill_(batch.lookups)
    bag = _bag_of_lookups(offsets, batch)
    entries, starts = _bags(layout, batch, metadata)
    entry = _padded(entries)[bag]
    features, first_key, rows = (metadata[FIELD[name]][entry] for name in ("number", "first_key", "rows"))
    wanted = (bag >= 0) & (indices != -1)
    bad = wanted & ((indices < 0) | (indices >= rows))
    keys = torch.where(wanted & (rows > 0), first_key + torch.where(bad, 0, indices), layout.no_key)
    halt = _report(faults, bad, features, offsets != inputs.offsets)
    return Listed(keys.to(layout.key_dtype), bag, offsets, entries, starts, halt)


@without_autocast
def forward(
    layout: Layout, training: bool, inputs: Inputs, batch: Batch, faults: Faults, bring_in: Callable[..., None] | None
) -> Result:
    weights, metadata, cache = inputs.weights, inputs.metadata, inputs.host.cache if inputs.host else None
    keys, bag, offsets, entries, starts, halt = list_keys(layout, inputs, batch, faults)
    if training or bring_in is not None:
        sorted_keys, order = keys.sort(stable=True)
    if bring_in is not None:
        bring_in(sorted_keys)
    lengths = offsets.diff().clamp(min=1)
    rows = row_placement.find(layout, metadata, keys, cache)
    if cache is not None:
        cache.counters[COUNTER["unplaced_lookups"]] += ((rows.number >= 0) & (rows.line < 0)).sum()
    out = torch.zeros(batch.out_shape, dtype=layout.out_dtype, device=weights.device)
    for width in _widths(layout, out, batch.lookups):
        own = select(rows.width == width)
        found = row_placement.gather(rows, _stores(weights, inputs.host), own, width)
        if layout.pooling == "none":
            write(out, own.at * width, found.to(out.dtype), own.real.any())
            continue
        if inputs.sample_weights is not None:
            found *= inputs.sample_weights[own.at, None]
        pooled = _sums(batch.bags, own.of(bag), found, own.real)
        if layout.pooling == "mean":
            pooled /= lengths[:, None]
        own = select(metadata[FIELD["width"]][entries] == width)
        write(out, own.of(starts), pooled[own.at].to(out.dtype), own.real.any())
    if not training:
        return Result(out)

    if layout.pooling == "none":
        sources = torch.arange(batch.lookups, device=weights.device) * layout.widths[0]
    else:
        sources = _padded(starts)[bag]
    scales = None if inputs.sample_weights is None else inputs.sample_weights.clone()
    if layout.pooling == "mean":
        scales = (1.0 if scales is None else scales) / _padded(lengths)[bag].float().clamp(min=1)
    rate = None if inputs.learning_rate is None else inputs.learning_rate.clone()
    return Result(out, Lookups(sorted_keys, order, sources.to(batch.source_dtype), scales, rate, halt), keys, offsets)


def _clipped(rows: Tensor, rule: Rule) -> Tensor:
    return rows if rule.max_gradient is None else rows.clamp(-rule.max_gradient, rule.max_gradient)


@without_autocast
def sample_grad(layout: Layout, inputs: SampleInputs, batch: Batch, rule: Rule) -> Tensor:
    weights, host, metadata, values, keys, offsets = inputs
    bag = _bag_of_lookups(offsets, batch)
    _, starts = _bags(layout, batch, metadata)
    sources = _padded(starts)[bag]
    rows = row_placement.find(layout, metadata, keys, host.cache if host else None)
    dots = torch.zeros(batch.lookups, dtype=torch.float32, device=weights.device)
    for width in _widths(layout, values, batch.lookups):
        own = select(rows.width == width)
        found = row_placement.gather(rows, _stores(weights, host), own, width)
        upstream = _clipped(read(values, own.of(sources), width), rule)
        write(dots, own.at, (found * upstream).sum(1, keepdim=True), own.real.any())
    return dots / _padded(offsets.diff())[bag].clamp(min=1) if layout.pooling == "mean" else dots


def _rounder(state: State, rule: Rule, keys: Tensor, moment: int) -> Callable[[Tensor, torch.dtype], Tensor]:
    """For the weights if `moment` is 0, or else for that moment, whose rounding is stochastic whatever the rule."""
    is_stochastic = rule.stochastic or moment > 0

    def rounded(rows: Tensor, dtype: torch.dtype) -> Tensor:
        if not is_stochastic or state.seed is None or state.steps is None or dtype.itemsize == 4:
            return formulas.rounded(rows, dtype, None)
        return formulas.rounded(rows, dtype, formulas.noise(state.seed, state.steps, keys, rows.shape[1], moment))

    return rounded


@without_autocast
def update(layout: Layout, state: State, metadata: Tensor, gradient: Gradient, rule: Rule) -> None:
    halt = gradient.lookups.halt
    is_applied = torch.ones((), dtype=torch.bool, device=metadata.device) if halt is None else halt.view(-1)[0] == 0
    stepped = state if state.steps is None else state._replace(steps=state.steps + is_applied)
    with all_or_nothing() as journal:
        _update_rows(layout, stepped, metadata, gradient, rule, is_applied, journal)
    if state.steps is not None:
        state.steps.add_(is_applied)


def _update_rows(
    layout: Layout, state: State, metadata: Tensor, gradient: Gradient, rule: Rule, is_applied: Tensor, journal: Journal
) -> None:
    values, lookups = gradient
    keys, host, cache = lookups.sorted_keys, state.host, state.host.cache if state.host else None
    step = formulas.Step(rule, lookups.learning_rate, state.steps)  # type: ignore[arg-type]  # unused if None
    rows = row_placement.find(layout, metadata, keys, cache)
    by_key = rows._replace(start=keys.long(), on_host=torch.zeros_like(rows.on_host))
    stores = (
        _stores(state.weights, host),
        Stores(state.first_moment, host and host.first_moment),
        Stores(state.second_moment, host and host.second_moment),
    )
    starts_segment = keys.diff(prepend=keys[:1] - 1) != 0
    if cache is not None:
        put(cache.dirty, rows.line, step.number % MARKS + 1, starts_segment & (rows.line >= 0) & is_applied, journal)
    for width in _widths(layout, values, len(keys)):
        own, heads = select(rows.width == width), select(starts_segment & (rows.width == width))
        positions = lookups.order[own.at]
        segment = (starts_segment & (rows.width == width)).cumsum(0) - 1
        parts = _clipped(read(values, own.of(lookups.sources[lookups.order]), width), rule)
        if lookups.scales is not None:
            parts *= lookups.scales[positions, None]
        summed = _sums(len(heads.at), own.of(segment), parts, own.real)[heads.of(segment)]

        places = [(by_key, 1) if kind == ROW else (rows, width) for kind in (None, *MOMENTS[rule.name])]
        w, m, v = (
            None if flats.on_device is None else row_placement.gather(where, flats, heads, count)
            for flats, (where, count) in zip(stores, places, strict=True)
        )
        news = formulas.BY_RULE[rule.name](w, summed, m, v, step)
        for moment, (flats, (where, _), new) in enumerate(zip(stores, places, news, strict=True)):
            if new is not None:
                rounded = _rounder(state, rule, heads.of(keys), moment)
                row_placement.scatter(where, flats, heads, new, rounded, is_applied, journal)
