"""Launching the repair of a call's offsets, and the listing of its lookups."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator, make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding import configs
from halfwide.embedding.batch import Batch, blocks
from halfwide.embedding.bounds import Faults
from halfwide.embedding.launch.common import Launch, launcher
from halfwide.embedding.problem import Inputs, Problem

SPAN = 2048  # offsets that one program repairs
FEW_SPANS = 4  # up to here each program reads all earlier offsets, which saves a launch
LISTED = 256  # lookups that a program lists at a time


class Repaired(NamedTuple):
    offsets: Tensor
    learning_rate: Tensor | None  # a copy
    halt: Tensor | None  # the faults in each span, which `list_lookups` gathers in the first entry


def _spans(batch: Batch) -> int:
    return batch.bags // SPAN + 1


def make_repairer(problem: Problem) -> Callable[[Inputs, Batch, Faults, Allocator], Repaired]:
    from halfwide.embedding.kernels.offsets import repair_offsets, span_maxima

    find_maxima, repair = (launcher(kernel, problem, 512, SPAN=SPAN) for kernel in (span_maxima, repair_offsets))

    def repaired(inputs: Inputs, batch: Batch, faults: Faults, new: Allocator) -> Repaired:
        given, spans = inputs.offsets.contiguous(), _spans(batch)
        offsets, maxima, per_span = new((batch.bags + 1,), (1,), torch.int32), given, SPAN
        if spans > FEW_SPANS:
            maxima, per_span = new((spans,), (1,), given.dtype), 1
            find_maxima(spans - 1, given, maxima, batch.lookups)
        rate = None if inputs.learning_rate is None else new((), (), torch.float32)
        halt = new((spans,), (1,), torch.int32) if faults.halts else None
        notes = faults.total, faults.alarm, halt, inputs.learning_rate, rate
        repair(spans, given, offsets, maxima, *notes, per_span, batch.bags, batch.lookups)
        return Repaired(offsets, rate, halt)

    return repaired


def make_lister(problem: Problem) -> Launch:
    from halfwide.embedding.kernels.lookups import list_lookups

    launch = launcher(list_lookups, problem, 128, POOLING=problem.layout.pooling, CHUNK=LISTED)
    features, share = len(problem.layout.features), LISTED if configs.is_small(problem) else 4 * LISTED

    def list_all(batch: Batch, *arguments: Any) -> None:
        # A program takes 2^levels bags, which hold about its share of lookups.
        levels = min(8, (share * batch.bags // (batch.lookups + 1) | 1).bit_length() - 1)
        programs = features * batch.ranks * ceil_div(batch.size, 2**levels) + 1
        launch(programs, *arguments, _spans(batch), levels, batch.size, batch.ranks)

    return list_all


def make_key_lister(problem: Problem) -> Callable[[Inputs, Batch], Tensor]:
    """Only the keys. Faults are left for the forward pass to count."""
    repaired, list_all, new = make_repairer(problem), make_lister(problem), make_allocator(problem.device)

    def list_keys(inputs: Inputs, batch: Batch) -> Tensor:
        offsets = repaired(inputs._replace(learning_rate=None), batch, Faults(), new).offsets
        keys, variable = (
            new((batch.lookups,), (1,), problem.layout.key_dtype),
            blocks(problem.layout, batch, problem.device),
        )
        unwanted = (None,) * 5  # the sources, the scales, and the three places that faults go
        list_all(batch, inputs.indices.contiguous(), offsets, None, keys, *unwanted, inputs.directory, variable)
        return keys

    return list_keys
