"""Sorting slots into rows and summing rows into tokens, in PyTorch. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.buffers import upload
from halfwide.grouped.sizes import Sizes
from halfwide.moe.arguments import ids_of
from halfwide.moe.gather import gather_rows
from halfwide.moe.problem import Operands


class Sorted(NamedTuple):
    """How a call's slots become rows. Those with foreign ids come last, past the last group."""

    sizes: Sizes
    order: Tensor | None = None  # each row's slot; None for `grouped_mlp`, whose slots are its rows
    places: Tensor | None = None  # each slot's row
    top_k: int = 1


def slot_experts(operands: Operands, experts: int) -> Tensor:
    """Each slot's expert, in int64. A foreign id, or a row past the last group, gets `experts`."""
    x, sizes = operands.x, operands.choices
    if (ids := ids_of(operands)) is not None:
        return ids.long().masked_fill((ids < 0) | (ids >= experts), experts).flatten()
    counts = sizes.long().clamp(0, len(x)) if isinstance(sizes, Tensor) else upload(sizes, x.device)
    return torch.searchsorted(counts.cumsum(0), torch.arange(len(x), device=x.device), right=True)


def sort_slots(operands: Operands, owners: Tensor, experts: int) -> Sorted:
    """`owners` come from `slot_experts`."""
    if (ids := ids_of(operands)) is None:
        return Sorted(operands.choices)
    in_order, order = owners.sort(stable=True)
    sizes = torch.searchsorted(in_order, torch.arange(experts + 1, device=ids.device)).diff()
    places = order.scatter(0, order, torch.arange(ids.numel(), device=ids.device))
    return Sorted(sizes, order, places, ids.shape[1])


def rows_of_tokens(tokens: Tensor, routing: Sorted) -> Tensor:
    if routing.order is None or routing.places is None:
        return tokens
    if not routing.top_k:
        return tokens[:0]
    return gather_rows(tokens, routing.order // routing.top_k, routing.places, routing.top_k)


def rows_of_slots(slots: Tensor, routing: Sorted) -> Tensor:
    if routing.order is None or routing.places is None:
        return slots
    return gather_rows(slots, routing.order, routing.places, 1)


def slots_of_rows(rows: Tensor, routing: Sorted) -> Tensor:
    if routing.order is None or routing.places is None:
        return rows
    return gather_rows(rows, routing.places, routing.order, 1)


def sum_by_token(rows: Tensor, weights: Tensor | None, routing: Sorted, tokens: int) -> Tensor:
    """In FP32, and in the order of a token's choices, since torch's `sum` picks its order by the batch's size.

    `weights` has one for each slot, in FP32. The result has the type of `rows`.
    """
    if routing.order is None:
        return rows if weights is None else (rows * weights[:, None]).to(rows.dtype)
    slots = slots_of_rows(rows, routing).float()
    if weights is not None:
        slots = slots * weights[:, None]
    by_choice = slots.view(tokens, routing.top_k, rows.shape[1])
    if not routing.top_k:
        return by_choice.sum(1).to(rows.dtype)
    total, *others = by_choice.unbind(1)
    for other in others:
        total = total + other
    return total.to(rows.dtype)


def live_weights(operands: Operands, owners: Tensor, experts: int) -> Tensor | None:
    """One for each slot, in FP32. A slot with no expert gets zero, even if its weight is NaN."""
    weights = operands.weights
    return None if weights is None else weights.flatten().float().masked_fill(owners == experts, 0)
