"""Two gloo processes. They take seconds to start, so one pair runs every scenario."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.utils._pytree import tree_leaves

import halfwide as hw
from halfwide.cli.estimates import Estimate
from halfwide.cli.head.cases import ALIGNED, ENTROPY, compare, features, logprobs
from halfwide.cli.head.operands import forward, make, run
from halfwide.cli.head.oracle import expected
from tests.support.checks import TorchCalls
from tests.support.logprobs import assert_same_bits, fused_on, some_tokens
from tests.test_distributed import worker

BY_ROW = "weight", "bias", "b", "grad_weight", "grad_bias", "grad_b", "main_grad"


def rows_of(rank, boundary):
    return slice(boundary, None) if rank else slice(0, boundary)


def shard(operands, mine):
    inputs = {
        name: tensor.detach()[mine].requires_grad_(tensor.requires_grad) if name in BY_ROW else tensor
        for name, tensor in operands.inputs.items()
    }
    return operands._replace(inputs=inputs, main_grad=None if operands.main_grad is None else operands.main_grad[mine])


def check_sharded(case, rank, boundary, told=True):
    operands, mine = make(case, "cpu"), rows_of(rank, boundary)
    wanted = {
        name: Estimate(whole.value[mine], whole.error[mine]) if name in BY_ROW else whole
        for name, whole in expected(case, operands, [rows_of(0, boundary), rows_of(1, boundary)]).items()
    }
    sizes = [boundary, case.vocabulary + case.padding - boundary] if told else None
    with fused_on("torch"):
        results = run(case, shard(operands, mine), group=dist.group.WORLD, shard_sizes=sizes)
    fault = compare(results, wanted, operands)[1]
    assert fault is None, f"{case}, cut at {boundary}: {fault}"

    # What both ranks hold must be the same in every bit, or their copies of the model drift apart.
    shared, both = {name: result for name, result in results.items() if name not in BY_ROW}, [None, None]
    dist.all_gather_object(both, shared)
    assert_same_bits(*both)


def uneven_padded_and_empty_shards(rank):
    for turn, case in enumerate(features(40, 601, ALIGNED)):
        check_sharded(case, rank, 200, told=turn % 2)  # in some cases the first rank's rows are all banned
        check_sharded(replace(case, padding=130), rank, 601 + turn)  # the second rank holds nothing but padding
    check_sharded(logprobs(9, 130, 16, outputs=ENTROPY), rank, 0)
    check_sharded(logprobs(0, 130, 16, rank=4), rank, 64)


def bits_do_not_follow_the_batch(rank):
    case = logprobs(150, 601, ALIGNED, outputs=ENTROPY, temperature="each", batch_invariant=True)
    operands = shard(make(case, "cpu"), rows_of(rank, 200))
    whole = forward(case, operands, group=dist.group.WORLD)
    for tokens in (slice(0, 1), slice(149, 150), slice(7, 40)):
        alone = forward(case, some_tokens(operands, tokens), group=dist.group.WORLD)
        assert_same_bits(alone, {name: output[tokens] for name, output in whole.items()})


def only_statistics_and_the_states_gradient_are_exchanged(rank):
    case = logprobs(50, 4000, 16, outputs=ENTROPY)
    operands = shard(make(case, "cpu"), rows_of(rank, 1500))
    with TorchCalls() as seen:
        run(case, operands, group=dist.group.WORLD, shard_sizes=[1500, 2500])
    messages = [tree_leaves(args) for func, args, _ in seen.calls if "c10d" in func.namespace]
    sizes = [max(leaf.numel() for leaf in leaves if torch.is_tensor(leaf)) for leaves in messages]
    assert len(sizes) == 2
    assert max(sizes) <= 16 * case.tokens


def mistakes_raise_on_every_rank(rank):
    case = logprobs(9, 130, 16)
    operands = shard(make(case, "cpu"), rows_of(rank, 100))
    with pytest.raises(ValueError, match="shard_sizes must list 2 ranks"):
        forward(case, operands, group=dist.group.WORLD, shard_sizes=[130])
    with pytest.raises(ValueError, match=r"targets must be in \[0, 130\)"):
        forward(case, operands._replace(targets=operands.targets + 1), group=dist.group.WORLD)


class Model(torch.nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embed, self.body, self.head = torch.nn.Embedding(97, 16), torch.nn.Linear(16, 16), hw.nn.LMHead(16, 97)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head.cross_entropy(self.body(self.embed(tokens[:, :-1])), tokens[:, 1:])


def under_fsdp2(rank):
    """trl#4867. Each rank has its own batch. An untied head is a unit of its own."""
    mesh, batches = init_device_mesh("cpu", (2,)), torch.randint(97, (2, 3, 8))
    for tied in (True, False):
        plain = Model(tied).bfloat16()
        sharded = copy.deepcopy(plain)
        if not tied:
            register_fsdp_forward_method(fully_shard(sharded.head, mesh=mesh), "cross_entropy")
        fully_shard(sharded, mesh=mesh)
        with pytest.raises(TypeError, match="weight is a DTensor"):
            hw.logprobs(torch.ones(8, 16).bfloat16(), sharded.head.weight, batches[0, 0])
        with fused_on("torch"):
            loss = sharded(batches[rank])
            loss.backward()
        assert (loss.dtype, loss) == (torch.float32, plain(batches[rank]))
        assert (sharded.head.weight is sharded.embed.weight) == tied
        each = [torch.autograd.grad(plain(batch), plain.parameters()) for batch in batches]
        for parameter, first, second in zip(sharded.parameters(), *each, strict=True):
            assert parameter.dtype == torch.bfloat16
            torch.testing.assert_close(parameter.grad.full_tensor(), (first + second) / 2)


def every_scenario(rank):
    torch.set_num_threads(1)
    bits_do_not_follow_the_batch(rank)
    only_statistics_and_the_states_gradient_are_exchanged(rank)
    mistakes_raise_on_every_rank(rank)
    under_fsdp2(rank)
    uneven_padded_and_empty_shards(rank)


def test_on_two_ranks(tmp_path):
    mp.spawn(worker, (every_scenario, (tmp_path / "store").as_uri()), nprocs=2)
