"""What embedding bags should compute, in float64, one table at a time. It shares no code with the routes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.testing.estimates import Estimate, constant, exactly


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None = None
    batch_sizes: Sequence[Sequence[int]] | None = None  # [feature][rank]


class Model(NamedTuple):
    """The arguments that a module was built with."""

    tables: Sequence[tuple[int, int]]  # rows and width
    features: Sequence[int]  # the table of each
    pooling: str = "sum"
    max_gradient: float | None = None
    stochastic_rounding: bool = True
    line_dtypes: Sequence[torch.dtype | None] = ()  # of each table's cache lines, if any table has its own

    def line_dtype(self, table: int) -> torch.dtype | None:
        return self.line_dtypes[table] if self.line_dtypes else None


class Lookups(NamedTuple):
    """One table's part of a batch. The first five have an entry for each lookup that reads a row."""

    position: Tensor  # in the batch's indices
    row: Tensor
    bag: Tensor  # a row of `places`
    length: Tensor | None  # of the bag, under mean pooling
    weight: Tensor | None
    places: Tensor  # [bags, width]: where each element is in the flattened output
    skipped: Tensor  # the positions of lookups that read nothing
    bad_indices: int
    line_dtype: torch.dtype | None


def repaired_offsets(batch: Batch) -> Tensor:
    count = len(batch.indices)
    offsets = batch.offsets.long().clamp(0, count).cummax(0).values
    offsets[-1] = count
    return offsets


def _batch_sizes(model: Model, batch: Batch) -> Sequence[Sequence[int]]:
    return batch.batch_sizes or [[(len(batch.offsets) - 1) // len(model.features)]] * len(model.features)


def output_shape(model: Model, batch: Batch) -> tuple[int, ...]:
    widths, sizes = [model.tables[table][1] for table in model.features], _batch_sizes(model, batch)
    if model.pooling == "none":
        return len(batch.indices), widths[0]
    if batch.batch_sizes:
        return (sum(sum(ranks) * width for ranks, width in zip(sizes, widths, strict=True)),)
    return sizes[0][0], sum(widths)


def _bag_starts(model: Model, batch: Batch) -> Tensor:
    """Where each bag begins in a pooled output. Bags come by feature, rank and sample."""
    widths, sizes = [model.tables[table][1] for table in model.features], _batch_sizes(model, batch)
    if not batch.batch_sizes:
        columns = torch.tensor([0, *itertools.accumulate(widths)])
        return (columns[:-1, None] + torch.arange(sizes[0][0]) * columns[-1]).flatten()
    blocks, start = {}, 0
    for rank, feature in itertools.product(range(len(sizes[0])), range(len(widths))):
        blocks[feature, rank] = start + torch.arange(sizes[feature][rank]) * widths[feature]
        start += sizes[feature][rank] * widths[feature]
    return torch.cat([blocks[key] for key in sorted(blocks)])


def lookups(model: Model, batch: Batch, table: int) -> Lookups:
    device, (rows, width) = batch.indices.device, model.tables[table]
    offsets = repaired_offsets(batch)
    bags_of_feature = torch.tensor([sum(ranks) for ranks in _batch_sizes(model, batch)])
    own_bags = (torch.tensor(model.features) == table).repeat_interleave(bags_of_feature).to(device)
    # Lookups before the first offset are in no bag. They go to the first feature's table, which skips them.
    bag_of_lookup = torch.searchsorted(offsets, torch.arange(len(batch.indices), device=device), right=True) - 1
    owned = torch.cat([own_bags, own_bags.new_tensor([model.features[0] == table])])[bag_of_lookup]
    position = owned.nonzero()[:, 0]

    index, bag = batch.indices[position].long(), bag_of_lookup[position]
    wanted = (bag >= 0) & (index != -1)
    bad, reads = wanted & ((index < 0) | (index >= rows)), wanted & (rows > 0)
    length = offsets.diff()[bag[reads]] if model.pooling == "mean" else None
    if model.pooling == "none":
        starts, own_bag = position * width, reads.nonzero()[:, 0]
    else:
        starts, own_bag = _bag_starts(model, batch).to(device)[own_bags], (own_bags.cumsum(0) - 1)[bag[reads]]
    weight = None if batch.per_sample_weights is None else batch.per_sample_weights.detach()[position[reads]].float()
    row, places = index.masked_fill(bad, 0)[reads], starts[:, None] + torch.arange(width, device=device)
    skipped, line_dtype = position[~reads], model.line_dtype(table)
    return Lookups(position[reads], row, own_bag, length, weight, places, skipped, int(bad.sum()), line_dtype)


def read_rows(table: Tensor, rows: Tensor, line_dtype: torch.dtype | None = None) -> Estimate:
    """A line of another type holds its row rounded to nearest, or a value that the row was rounded from."""
    # Bytes are gathered, since torch can't index every FP8 type on every device.
    found = exactly(table.detach().view(torch.uint8)[rows].view(table.dtype))
    return found if line_dtype in (None, table.dtype) else found.stored(line_dtype).stored(table.dtype, stochastic=True)


def _scaled(terms: Estimate, weight: Tensor | None, length: Tensor | None) -> Estimate:
    if weight is not None:
        terms = terms * exactly(weight[:, None])
    return terms if length is None else terms / exactly(length[:, None])


def forward(found: Lookups, table: Tensor) -> Estimate:
    """The output's elements at `found.places`."""
    terms = _scaled(read_rows(table, found.row, found.line_dtype), found.weight, found.length)
    return terms.group_sums(found.bag, len(found.places))


def _incoming(found: Lookups, gradient: Tensor, max_gradient: float | None) -> Estimate:
    """The gradient of each lookup's bag, clipped."""
    own = gradient.flatten()[found.places].float()
    return exactly((own if max_gradient is None else own.clamp(-max_gradient, max_gradient))[found.bag])


def sample_gradient(found: Lookups, table: Tensor, gradient: Tensor, max_gradient: float | None) -> Estimate:
    """The gradient of the per-sample weights at `found.position`, as a column. `table` is from before the update."""
    terms = _incoming(found, gradient, max_gradient) * read_rows(table, found.row, found.line_dtype)
    return _scaled(terms.row_sums(), None, found.length)


def row_gradients(passes: Sequence[tuple[Lookups, Tensor]], max_gradient: float | None) -> tuple[Tensor, Estimate]:
    """The rows that were read, and their gradients summed over some passes: each its lookups and output gradient."""
    terms = [
        _scaled(_incoming(found, gradient, max_gradient), found.weight, found.length) for found, gradient in passes
    ]
    rows, group = torch.cat([found.row for found, _ in passes]).unique(return_inverse=True)
    joined = Estimate(torch.cat([term.value for term in terms]), torch.cat([term.error for term in terms]))
    return rows, joined.group_sums(group, len(rows))


def _mean_square(rows: Estimate) -> Estimate:
    return (rows * rows).row_sums() / rows.value.shape[1]


def _rowwise_adagrad(rule: hw.optim.RowwiseAdagrad, lr: float, g: Estimate, w: Estimate, s: Estimate) -> list[Estimate]:
    s = s + _mean_square(g if rule.decoupled else g + w * rule.weight_decay)
    rate = constant(lr) / (s.sqrt() + rule.eps)
    w = w * (constant(1) - (constant(lr) if rule.decoupled else rate) * rule.weight_decay) - rate * g
    if rule.max_norm:
        w = w * (constant(rule.max_norm) / w.row_norms()).at_most(1)
    return [w, s]


def _adam(
    rule: hw.optim.Adam | hw.optim.LAMB, lr: float, step: int, g: Estimate, w: Estimate, m: Estimate, v: Estimate
) -> list[Estimate]:
    one = constant(1, ulps=0)
    m = m * rule.beta1 + g * (one - rule.beta1)
    v = v * rule.beta2 + (_mean_square(g) if rule.rowwise else g * g) * (one - rule.beta2)
    # A power multiplies its base's rounding by the exponent, and adds that of a logarithm and an exponential.
    first, second = (one - constant(beta**step, ulps=step / 2 + 2) for beta in (rule.beta1, rule.beta2))
    u = m / first / ((v / second).sqrt() + rule.eps) + w * rule.weight_decay
    if isinstance(rule, hw.optim.LAMB):
        u = u * (w.row_norms() / u.row_norms())
    return [w - u * lr, m, v]


def _lars(rule: hw.optim.LARS, lr: float, g: Estimate, w: Estimate, m: Estimate) -> list[Estimate]:
    rate = w.row_norms() * lr * rule.eta / (g.row_norms() + w.row_norms() * rule.weight_decay)
    m = m * rule.momentum + rate * (g + w * rule.weight_decay)
    return [w - m, m]


def update(
    rule: hw.optim.Optimizer, lr: float, step: int, g: Estimate, w: Estimate, *moments: Estimate
) -> list[Estimate]:
    """New rows and moments from the old ones and the gradient. A row-wise moment is a column; `step` starts at 1."""
    match rule:
        case hw.optim.RowwiseAdagrad():
            return _rowwise_adagrad(rule, lr, g, w, *moments)
        case hw.optim.Adagrad():
            s = moments[0] + g * g
            return [w - g * lr / (s.sqrt() + rule.eps), s]
        case hw.optim.Adam() | hw.optim.LAMB():
            return _adam(rule, lr, step, g, w, *moments)
        case hw.optim.LARS():
            return _lars(rule, lr, g, w, *moments)
        case hw.optim.SGD():
            return [w - g * lr]
    raise TypeError(f"the oracle has no formula for {rule!r}")
