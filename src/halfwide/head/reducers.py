"""Finding out whether the caller already sums the gradient of the hidden states over a vocabulary's group.

Megatron's sequence-parallel gather reduce-scatters that gradient. A second sum would multiply it by the group's size.
"""

import sys
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from halfwide import _compat
from halfwide.dispatch import backward

# Autograd nodes that sum their gradient over `node.group`: Megatron's, and those of `torch.distributed.nn`.
_REDUCERS = (
    "_GatherFromSequenceParallelRegionBackward",
    "_CopyToModelParallelRegionBackward",
    "_AllGatherFromTensorParallelRegionBackward",
    *_compat.ALL_GATHER_NODES,
)
_IDENTITIES = ("MakeViewlessTensorBackward",)
_REGIONS = ("CompiledFunctionBackward", "ApplyTemplateBackward", "CheckpointFunctionBackward")  # may hide a reducer
_MOST_NODES = 32  # a norm in plain torch has about ten


def _undecided(cause: str) -> ValueError:
    return ValueError(
        f"group= must know who sums the gradient of hidden over the group, but {cause}; pass reduce_hidden_grad=False "
        "if the caller does, as Megatron's sequence-parallel gather does by default, and reduce_hidden_grad=True if not"
    )


def _check_no_megatron(region: str) -> None:
    if "megatron.core.tensor_parallel.mappings" in sys.modules:
        raise _undecided(f"Megatron is loaded, and {region} hides where hidden comes from")


def _common_ranks(node: Any, group: Any) -> int:
    """How many of the group's ranks a reducer sums over."""
    if not getattr(node, "tensor_parallel_output_grad", True):
        return 1
    theirs, ours = (dist.get_process_group_ranks(own or dist.group.WORLD) for own in (node.group, group))
    return len(set(theirs) & set(ours))


def caller_reduces(hidden: Tensor, group: Any) -> bool:
    """Whether all of the gradient of `hidden` goes on to a node that sums it over `group`. Raises if in doubt."""
    ranks = dist.get_world_size(group)
    if ranks == 1 or not (hidden.requires_grad and torch.is_grad_enabled()):
        return False
    if torch.compiler.is_compiling():
        _check_no_megatron("torch.compile")
        return False
    # Each node comes with whether it gets all of the gradient.
    waiting: deque[tuple[Any, bool]] = deque([(hidden.grad_fn, True)])
    for _ in range(_MOST_NODES):
        if not waiting:
            break
        node, gets_all = waiting.popleft()
        name = type(node).__name__
        if node is None or name == "AccumulateGrad":
            if gets_all and backward.current_pass() != backward.NO_PASS:
                _check_no_megatron("a checkpoint")
        elif name in _REDUCERS:
            common = _common_ranks(node, group)
            if common == ranks and gets_all:
                return True
            if common > 1:
                raise _undecided(f"{name} sums a part of it")
        elif name in _REGIONS and gets_all:
            _check_no_megatron(name)
        elif name in _IDENTITIES or not isinstance(node, BackwardCFunction):  # any other Function may be a collective
            sources = dict.fromkeys(source for source, _ in node.next_functions if source is not None)
            waiting.extend((source, gets_all and len(sources) == 1) for source in sources)
    return False
