"""The `torch` route: plain PyTorch, right on any device and for any type of table.

It takes the lookups one width at a time. Off the CPU no shape depends on a tensor's values, so nothing waits for the
device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.embedding import formulas
from halfwide.embedding.batch import Batch, blocks
from halfwide.embedding.layout import Entry, Layout
from halfwide.embedding.optimizers import MOMENTS, ROW, Rule
from halfwide.embedding.problem import Gradient, Inputs, Lookups, Result, State

_FIELD = {name: row for row, name in enumerate(Entry._fields)}


class _Picked(NamedTuple):
    at: Tensor
    real: Tensor  # False where `at` only repeats another pick, or where there was nothing to pick

    def of(self, values: Tensor) -> Tensor:
        """The picked values. If nothing was picked they are zeros, which are safe as offsets."""
        return torch.where(self.real.any(), values[self.at], 0)


def _pick(mask: Tensor) -> _Picked:
    if mask.is_cpu:
        at = mask.nonzero()[:, 0]
        return _Picked(at, mask[at])
    return _Picked(torch.where(mask, torch.arange(len(mask), device=mask.device), mask.byte().argmax()), mask)


def _windows(flat: Tensor, width: int) -> Tensor:
    """A view whose row i starts at element i. Indexing has no FP8 kernels, so those go as bytes."""
    return (flat.view(torch.uint8) if flat.element_size() == 1 else flat).view(-1).unfold(0, width, 1)


def _read(flat: Tensor, starts: Tensor, width: int) -> Tensor:
    return _windows(flat, width)[starts].view(flat.dtype).float()


def _write(flat: Tensor, starts: Tensor, rows: Tensor, wanted: Tensor) -> None:
    """Rows with the same start must be equal."""
    windows = _windows(flat, rows.shape[1])
    windows[starts] = torch.where(wanted, rows.view(windows.dtype), windows[starts])


def _sums(count: int, groups: Tensor, rows: Tensor, real: Tensor) -> Tensor:
    rows, sums = torch.where(real[:, None], rows, 0.0), rows.new_zeros(count, rows.shape[1])
    # Each is the form that adds in a fixed order on its device.
    return sums.index_put_((groups,), rows, accumulate=True) if rows.is_cuda else sums.index_add_(0, groups, rows)


def _find_rows(layout: Layout, directory: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each key's row starts, and its width: 0 for a lookup that reads none."""
    tables, keys = directory[:, len(layout.features) :], keys.long()
    table = torch.searchsorted(tables[_FIELD["first_key"]].contiguous(), keys, right=True) - 1
    first_key, base, width = (tables[_FIELD[name]][table] for name in ("first_key", "base", "width"))
    return base + (keys - first_key) * width, torch.where(keys < layout.no_key, width, 0)


def _widths(layout: Layout, values: Tensor, lookups: int) -> Iterator[int]:
    """The widths that some lookup can have, given the output or its gradient."""
    filled = {width for rows, width in layout.tables if rows}
    return (width for width in layout.widths if width in filled and lookups and width <= values.numel())


def _bags(layout: Layout, batch: Batch, directory: Tensor) -> tuple[Tensor, Tensor]:
    """For each bag: its column of the directory, and where its output starts."""
    bag, features = torch.arange(batch.bags, device=directory.device), directory[:, : len(layout.features)]
    entry_of = features[_FIELD["number"]].argsort()
    if (variable := blocks(layout, batch, directory.device)) is None:
        entry = entry_of[bag // batch.size]
        return entry, bag % batch.size * layout.columns[-1] + features[_FIELD["column"]][entry]
    first_bags, _, starts = variable.t().contiguous()
    block = torch.searchsorted(first_bags, bag, right=True) - 1
    entry = entry_of[block // batch.ranks]
    return entry, starts[block] + (bag - first_bags[block]) * features[_FIELD["width"]][entry]


def _bag_of_lookups(offsets: Tensor, batch: Batch) -> Tensor:
    """-1 for a lookup that comes before the first bag."""
    return (
        torch.searchsorted(offsets, torch.arange(batch.lookups, dtype=offsets.dtype, device=offsets.device), right=True)
        - 1
    )


def _spare(by_bag: Tensor) -> Tensor:
    """With an entry for bag -1."""
    return torch.cat([by_bag, by_bag.new_zeros(1)])


def forward(layout: Layout, training: bool, inputs: Inputs, batch: Batch, faults: Tensor | None) -> Result:
    weights, directory, indices = inputs.weights, inputs.directory, inputs.indices.long()
    offsets = inputs.offsets.clamp(0, batch.lookups).cummax(0).values.int()
    offsets[-1:].fill_(batch.lookups)
    bag = _bag_of_lookups(offsets, batch)
    entries, starts = _bags(layout, batch, directory)
    first_key, rows = (directory[_FIELD[name]][_spare(entries)[bag]] for name in ("first_key", "rows"))
    wanted = (bag >= 0) & (indices != -1)
    bad = wanted & ((indices < 0) | (indices >= rows))
    keys = torch.where(wanted & (rows > 0), first_key + torch.where(bad, 0, indices), layout.no_key)
    if faults is not None:
        faults += bad.sum() + (offsets != inputs.offsets).sum()

    lengths = offsets.diff().clamp(min=1)
    row_starts, widths = _find_rows(layout, directory, keys)
    out = torch.zeros(batch.out_shape, dtype=layout.out_dtype, device=weights.device)
    for width in _widths(layout, out, batch.lookups):
        own = _pick(widths == width)
        found = _read(weights, own.of(row_starts), width)
        if layout.pooling == "none":
            _write(out, own.at * width, found.to(out.dtype), own.real.any())
            continue
        if inputs.sample_weights is not None:
            found *= inputs.sample_weights[own.at, None]
        pooled = _sums(batch.bags, own.of(bag), found, own.real)
        if layout.pooling == "mean":
            pooled /= lengths[:, None]
        own = _pick(directory[_FIELD["width"]][entries] == width)
        _write(out, own.of(starts), pooled[own.at].to(out.dtype), own.real.any())
    if not training:
        return Result(out)

    if layout.pooling == "none":
        sources = torch.arange(batch.lookups, device=weights.device) * layout.widths[0]
    else:
        sources = _spare(starts)[bag]
    scales = None if inputs.sample_weights is None else inputs.sample_weights.clone()
    if layout.pooling == "mean":
        scales = (1.0 if scales is None else scales) / _spare(lengths)[bag].float().clamp(min=1)
    rate = None if inputs.learning_rate is None else inputs.learning_rate.clone()
    keys, sources = keys.to(layout.key_dtype), sources.to(batch.source_dtype)
    sorted_keys, order = keys.sort(stable=True)
    return Result(out, Lookups(sorted_keys, order, sources, scales, rate), keys, offsets)


def _clipped(rows: Tensor, rule: Rule) -> Tensor:
    return rows if rule.max_gradient is None else rows.clamp(-rule.max_gradient, rule.max_gradient)


def sample_grad(
    layout: Layout,
    weights: Tensor,
    directory: Tensor,
    values: Tensor,
    keys: Tensor,
    offsets: Tensor,
    batch: Batch,
    rule: Rule,
) -> Tensor:
    bag = _bag_of_lookups(offsets, batch)
    sources = _spare(_bags(layout, batch, directory)[1])[bag]
    row_starts, widths = _find_rows(layout, directory, keys)
    dots = torch.zeros(batch.lookups, dtype=torch.float32, device=weights.device)
    for width in _widths(layout, values, batch.lookups):
        own = _pick(widths == width)
        products = _read(weights, own.of(row_starts), width) * _clipped(_read(values, own.of(sources), width), rule)
        _write(dots, own.at, products.sum(1, keepdim=True), own.real.any())
    return dots / _spare(offsets.diff())[bag].clamp(min=1) if layout.pooling == "mean" else dots


def update(layout: Layout, state: State, directory: Tensor, gradient: Gradient, rule: Rule) -> None:
    values, lookups = gradient
    keys, weights = lookups.sorted_keys, state.weights
    going = torch.ones((), dtype=torch.bool, device=keys.device) if lookups.halt is None else lookups.halt == 0
    if state.steps is not None:
        state.steps.add_(going)
    step = formulas.Step(rule, lookups.learning_rate, state.steps)  # type: ignore[arg-type]  # unused if None
    row_starts, widths = _find_rows(layout, directory, keys)
    starts_run = keys.diff(prepend=keys[:1] - 1) != 0
    for width in _widths(layout, values, len(keys)):
        own, heads = _pick(widths == width), _pick(starts_run & (widths == width))
        positions, run = lookups.order[own.at], (starts_run & (widths == width)).cumsum(0) - 1
        rows = _clipped(_read(values, own.of(lookups.sources[lookups.order]), width), rule)
        if lookups.scales is not None:
            rows *= lookups.scales[positions, None]
        summed = _sums(len(heads.at), own.of(run), rows, own.real)[heads.of(run)]

        stores = weights, state.first_moment, state.second_moment
        key, start = heads.of(keys), heads.of(row_starts)
        places = [(key, 1) if kind == ROW else (start, width) for kind in (None, *MOMENTS[rule.name])]
        w, m, v = (None if flat is None else _read(flat, *place) for flat, place in zip(stores, places, strict=True))
        w, m, v = formulas.BY_RULE[rule.name](w, summed, m, v, step)
        bits = None
        if rule.stochastic and state.seed is not None and weights.element_size() < 4:
            bits = formulas.noise(state.seed, step.number, key, width)
        for flat, (starts, _), new in zip(
            stores, places, (formulas.rounded(w, weights.dtype, bits), m, v), strict=True
        ):
            if flat is not None:
                _write(flat, starts, new, heads.real.any() & going)
