"""Launching the repair of a call's offsets, and the listing of its lookups."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator, make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.batch import Batch, variable_batch
from halfwide.embedding.bounds import Faults
from halfwide.embedding.configs.common import is_small
from halfwide.embedding.launch.common import Binder, Launch
from halfwide.embedding.launch.sorting import Unsorted
from halfwide.embedding.problem import Inputs

SPAN = 2048  # offsets that one program repairs
FEW_SPANS = 4  # up to here each program reads all earlier offsets, which saves a launch
LISTED = 256  # lookups that a program lists at a time
LOOKUPS_PER_SPARE = 2**14  # for each so many, one more program writes padding


def _spans(batch: Batch) -> int:
    return batch.bags // SPAN + 1


def make_repairer(bind: Binder) -> Callable[[Inputs, Batch, Faults, Allocator], tuple[Tensor, Any, Any]]:
    """The result returns the repaired offsets, a copy of the learning rate, and `halt`. The last two may be None.

    `halt` counts the faults in each span, which `list_lookups` gathers in its first entry.
    """
    from halfwide.embedding.kernels.bounds import repair_offsets, span_maxima

    find_maxima, repair = (bind(kernel, 512, brief=True, SPAN=SPAN) for kernel in (span_maxima, repair_offsets))

    def repaired(inputs: Inputs, batch: Batch, faults: Faults, new: Allocator) -> tuple[Tensor, Any, Any]:
        given, spans = inputs.offsets.contiguous(), _spans(batch)
        offsets = new((batch.bags + 1,), (1,), torch.int32)
        maxima, per_span = given, SPAN
        if spans > FEW_SPANS:
            maxima, per_span = new((spans,), (1,), given.dtype), 1
            find_maxima(spans - 1, given, maxima, batch.lookups)
        rate = None if inputs.learning_rate is None else new((), (), torch.float32)
        halt = new((spans,), (1,), torch.int32) if faults.halts else None
        side_jobs = faults.total, faults.alarm, halt, inputs.learning_rate, rate
        repair(spans, given, offsets, maxima, *side_jobs, per_span, batch.bags, batch.lookups)
        return offsets, rate, halt

    return repaired


def make_lister(bind: Binder) -> Launch:
    from halfwide.embedding.kernels.lookups import list_lookups

    launch = bind(list_lookups, 128, brief=True, POOLING=bind.problem.layout.pooling, CHUNK=LISTED)
    features = len(bind.problem.layout.features)
    share = LISTED if is_small(bind.problem) else 4 * LISTED

    def list_all(batch: Batch, *arguments: Any) -> None:
        # A program takes 2^levels bags, which hold about its share of lookups.
        levels = min(8, (share * batch.bags // (batch.lookups + 1) | 1).bit_length() - 1)
        room = int(batch.lookups)  # on a tape, the most lookups that it serves
        spares = room // LOOKUPS_PER_SPARE + 1
        programs = features * batch.ranks * ceil_div(batch.size, 2**levels) + spares
        launch(programs, *arguments, _spans(batch), spares, room, batch.bags, levels, batch.size, batch.ranks)

    return list_all


def make_key_lister(bind: Binder) -> Callable[[Inputs, Batch], Unsorted]:
    """Only the keys. Faults are left for the forward pass to count."""
    layout, device = bind.problem.layout, bind.problem.device
    repair, list_all, new = make_repairer(bind), make_lister(bind), make_allocator(device)

    def list_keys(inputs: Inputs, batch: Batch) -> Unsorted:
        offsets, _, _ = repair(inputs._replace(learning_rate=None), batch, Faults(), new)
        keys = new((batch.lookups,), (1,), layout.key_dtype)
        variable = variable_batch(layout, batch, device)
        sample_weights = sources = scales = faults = alarm = halt = None
        outputs = keys, sources, scales, faults, alarm, halt
        list_all(batch, inputs.indices.contiguous(), offsets, sample_weights, *outputs, inputs.metadata, variable)
        return Unsorted(keys, batch, offsets, variable, inputs.metadata)

    return list_keys
