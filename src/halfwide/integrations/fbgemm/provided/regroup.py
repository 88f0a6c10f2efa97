"""Dealing the features of several pooled tensors out to groups. A feature may join any number of groups."""

import collections
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.provided import checks, indexing


class _Copy(NamedTuple):
    """A row of `permutes`: the columns of one feature, from an input to a group."""

    input: int
    group: int
    input_start: int
    group_start: int
    width: int
    next_copy: int = 0  # of the same feature. Only FBGEMM's backward kernel reads it.


class RegroupArguments(NamedTuple):
    permutes: Tensor
    in_shapes: Tensor
    out_shapes: Tensor
    out_lengths: list[int]


def _list_copies(keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]) -> list[_Copy]:
    """In the order of the groups' columns."""
    if list(map(len, keys)) != list(map(len, lengths)):
        raise ValueError(f"lengths must have a width for each of the keys {keys}, got {lengths}")
    sources = {}
    for number, (names, widths) in enumerate(zip(keys, lengths, strict=True)):
        for name, width, end in zip(names, widths, itertools.accumulate(widths), strict=True):
            sources[name] = _Copy(input=number, group=0, input_start=end - width, group_start=0, width=width)
    copies = []
    for number, names in enumerate(groups):
        start = 0
        for name in names:
            if name not in sources:
                raise ValueError(f"groups name the feature {name!r}, which is none of the keys {keys}")
            copies.append(sources[name]._replace(group=number, group_start=start))
            start += sources[name].width
    return copies


def _link_repeats(copies: list[_Copy], names: list[str]) -> list[_Copy]:
    """The first copy of a repeated feature names the next. Later ones do so negated, and the last names the end."""
    rows_of = collections.defaultdict(list)
    for row, name in enumerate(names):
        rows_of[name].append(row)
    links = {}
    for first, *later in rows_of.values():
        if later:
            links[first] = later[0]
            links |= {row: -following for row, following in itertools.pairwise([*later, len(copies)])}
    return [copy._replace(next_copy=links.get(row, 0)) for row, copy in enumerate(copies)]


def kt_regroup_arguments(
    embs: Tensor, keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> RegroupArguments:
    """The arguments of `permute_multi_embedding`, on the device of `embs`."""
    copies = _link_repeats(_list_copies(keys, lengths, groups), list(itertools.chain(*groups)))
    group_widths = [0] * len(groups)
    for copy in copies:
        group_widths[copy.group] += copy.width
    return RegroupArguments(
        permutes=indexing.upload(copies, torch.int32, embs).view(len(copies), len(_Copy._fields)),
        in_shapes=indexing.upload(list(map(sum, lengths)), torch.int32, embs),
        out_shapes=indexing.upload(group_widths, torch.int32, embs),
        out_lengths=group_widths,
    )


def permute_multi_embedding(
    pooled_embs: list[Tensor], permutes: Tensor, in_shapes: Tensor, out_shapes: Tensor, out_lengths: list[int]
) -> list[Tensor]:
    """A [batch, out_lengths[g]] tensor for each group. `permutes` is in the order of the groups' columns."""
    checks.check_integers("permutes", permutes, dims=2)
    checks.check_size("the width of permutes", permutes.size(1), len(_Copy._fields))
    inputs, groups, input_starts, group_starts, widths, _ = permutes.unbind(1)
    starts = widths.cumsum(0, dtype=widths.dtype) - widths  # with all the groups side by side
    if checks.is_readable(permutes):
        if in_shapes.tolist() != (found := [each.size(1) for each in pooled_embs]):
            raise ValueError(f"pooled_embs must have the widths {in_shapes.tolist()}, got {found}")
        checks.check_lengths("the widths in permutes", widths, sum(out_lengths))
        if ((out_shapes.cumsum(0) - out_shapes)[groups] + group_starts != starts).any():
            raise ValueError("permutes must be in the order of the groups' columns, as kt_regroup_arguments gives it")

    first_columns = in_shapes.cumsum(0, dtype=in_shapes.dtype) - in_shapes
    sources = first_columns.index_select(0, inputs) + input_starts
    columns = indexing.shifted_positions(starts, sources - starts, sum(out_lengths))
    joined = pooled_embs[0] if len(pooled_embs) == 1 else torch.cat(pooled_embs, 1)
    regrouped = indexing.select(joined, columns, dim=1)
    return [group.clone(memory_format=torch.contiguous_format) for group in regrouped.split(out_lengths, 1)]


def regroup_keyed_tensor(
    pooled_embs: list[Tensor], keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> list[Tensor]:
    """Both of those in one call."""
    checks.check_size("the number of pooled_embs", len(pooled_embs), len(keys))
    return permute_multi_embedding(pooled_embs, *kt_regroup_arguments(pooled_embs[0], keys, lengths, groups))
