"""A head sharded by `group=`, after the collectives with which Megatron enters a tensor-parallel region."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import halfwide as hw
from tests.support.checks import rand
from tests.support.logprobs import check_gathered_tokens

pytestmark = pytest.mark.megatron


def gather(own, sums=True):
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    return gather_from_sequence_parallel_region(own, tensor_parallel_output_grad=sums, group=dist.group.WORLD)


def gather_and_view(own):
    from megatron.core.utils import make_viewless_tensor

    return make_viewless_tensor(gather(own[:, None]).transpose(0, 1), requires_grad=True, keep_graph=True)[0] * 1


def gather_and_copy(own):
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    return copy_to_tensor_model_parallel_region(gather(own, sums=False), group=dist.group.WORLD)


def summed_once(join, folder):
    check_gathered_tokens(dist.get_rank(), join)


def a_hidden_gather_must_be_declared(folder):
    own = rand(2, 8).requires_grad_()
    weight = rand(5, 8)
    targets = torch.arange(4)
    loss = functools.partial(hw.cross_entropy, weight=weight, targets=targets, group=dist.group.WORLD)
    checkpointed = functools.partial(checkpoint, gather, use_reentrant=True)
    refusal = functools.partial(pytest.raises, ValueError, match="pass reduce_hidden_grad=False")
    with refusal():
        loss(checkpointed(own))
    with refusal():
        checkpoint(loss, gather(own), use_reentrant=True).backward()
    with torch.compiler.set_stance("default"), refusal():
        torch.compile(lambda x: loss(x * 2, shard_sizes=[5, 5]), backend="aot_eager")(
            torch.compile(lambda x: x + 1, backend="aot_eager")(gather(own))
        )
    check_gathered_tokens(dist.get_rank(), gather, reduce_hidden_grad=False)


JOINS = {
    "the sequence-parallel gather": gather,
    "a gather that only splits the gradient": functools.partial(gather, sums=False),
    "views of a gather": gather_and_view,
    "the copy to a tensor-parallel region": gather_and_copy,
}
SCENARIOS = {
    **{name: functools.partial(summed_once, join) for name, join in JOINS.items()},
    "a hidden gather": a_hidden_gather_must_be_declared,
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, check_megatron):
    check_megatron(name)
