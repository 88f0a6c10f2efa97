"""Two gloo processes. They take seconds to start, so one pair runs every scenario."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.multiprocessing as mp
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.utils._pytree import tree_leaves

import halfwide as hw
from halfwide.testing.estimates import Estimate
from halfwide.testing.head import sampling
from halfwide.testing.head.cases import (
    ALIGNED,
    ENTROPY,
    SCHEDULED,
    TOP,
    compare,
    features,
    listing,
    logprobs,
    with_top_ids,
)
from halfwide.testing.head.operands import forward, make, run
from halfwide.testing.head.oracle import expected
from halfwide.testing.judging import relative_error
from tests.gemm.test_distributed import worker
from tests.head import dtensors
from tests.support.checks import TorchCalls, rand
from tests.support.logprobs import assert_same_bits, check_gathered_tokens, fused_on, some_tokens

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
    operands, mine = with_top_ids(case, make(case, "cpu")), rows_of(rank, boundary)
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


def listed_ids_and_schedules(rank):
    for turn, case in enumerate([*listing(40, 601, ALIGNED), TOP]):
        check_sharded(case, rank, 300 if turn % 2 else 9)  # the first rank may have fewer classes than the top asks for
        check_sharded(replace(case, padding=130), rank, 601 + turn)
    for case in SCHEDULED:
        check_sharded(case, rank, 100)  # so the ranks take different schedules


def samples_are_those_of_the_whole_head(rank):
    case = sampling.SampleCase(40, 1100, 24, banned=True, padding=7, scratch=600_000, top_logprobs=4)
    operands = hidden, weight, bias, keywords = sampling.make(case, "cpu")
    traced = torch.compile(hw.sample, fullgraph=True, backend="aot_eager")
    for boundary, draw in ((200, hw.sample), (1102, hw.sample), (700, traced)):
        mine = rows_of(rank, boundary)
        sharded = {"group": dist.group.WORLD, "shard_sizes": [boundary, 1107 - boundary], "batch_invariant": True}
        with fused_on("torch") as calls:
            found = draw(hidden, weight[mine], bias[mine], **keywords, **sharded)
        assert sampling.judge(found, operands, calls).fault is None
        temperature = keywords["temperature"].masked_fill(keywords["temperature"] == 0, 1)
        trained = hw.logprobs(
            hidden, weight[mine], found.token, bias[mine], temperature=temperature, vocab_size=1100, **sharded
        )
        assert torch.equal(found.logprob, trained)
        assert torch.equal(found.logprobs[:, 0], trained)
    raw = operands._replace(keywords=keywords | {"logprobs_mode": "raw"})
    found = hw.sample(hidden, weight[mine], bias[mine], **raw.keywords, **sharded)
    assert sampling.judge(found, raw, []).fault is None
    trained = hw.logprobs(hidden, weight[mine], found.token, bias[mine], vocab_size=1100, **sharded)
    assert torch.equal(found.logprobs[:, 0], trained)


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


def the_hidden_gradient_is_summed_once(rank):
    """After a gather whose backward pass sums, and where the caller says who does."""

    def gather(own):
        return torch.cat(differentiable.all_gather(own))

    check_gathered_tokens(rank, gather)
    check_gathered_tokens(rank, gather, reduce_hidden_grad=False)
    hidden, weight, targets = rand(4, 16).requires_grad_(), rand(2, 9, 16)[rank], torch.arange(4)
    whole, part = (
        torch.autograd.grad(hw.cross_entropy(hidden, weight, targets, group=dist.group.WORLD, **told), hidden)[0]
        for told in ({}, {"reduce_hidden_grad": False})
    )
    assert not torch.equal(part, whole)
    assert torch.equal(all_reduce(part.float(), "sum", dist.group.WORLD).bfloat16(), whole)
    with pytest.raises(ValueError, match="_AllGatherBackward sums a part of it; pass reduce_hidden_grad"):
        hw.logprobs(gather(hidden[:2]) * hidden, weight, targets, group=dist.group.WORLD)


def second_derivatives_of_gathered_logits(rank):
    head, hidden = hw.nn.LMHead(4, 6, dtype=torch.float64), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    mine, found = hw.nn.LMHead(4, 3, dtype=torch.float64, group=dist.group.WORLD), []
    mine.weight.detach().copy_(head.weight.detach()[rows_of(rank, 3)])
    for layer in (head, mine):
        (grad,) = torch.autograd.grad(layer(hidden).logsumexp(1).sum(), hidden, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), (hidden, layer.weight)))
    assert relative_error(found[1][0], found[0][0]) < 1e-6  # the group sums in FP32
    assert relative_error(found[1][1], found[0][1][rows_of(rank, 3)]) < 1e-6


def results_of_collectives_that_are_still_running(rank):
    case = logprobs(9, 130, 16, temperature="each", bias=torch.float32, frozen=("bias",), main_grad=True)
    operands = make(case, "cpu")
    wanted = run(case, operands._replace(main_grad=operands.main_grad.clone()))
    given = operands.targets, operands.temperature, operands.inputs["bias"]
    targets, temperature, bias = (all_reduce(tensor * rank, "sum", dist.group.WORLD) for tensor in given)
    assert isinstance(targets, AsyncCollectiveTensor)
    pending = operands._replace(targets=targets, temperature=temperature, inputs=operands.inputs | {"bias": bias})
    assert_same_bits(run(case, pending), wanted)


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
        with pytest.raises(TypeError, match="FSDP2 has not gathered"):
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


def ddp_would_never_average_main_grad(rank):
    head = hw.nn.LMHead(16, 97, dtype=torch.bfloat16)
    head.forward = functools.partial(head.cross_entropy, main_grad=True)
    with pytest.raises(RuntimeError, match="DistributedDataParallel never sees the gradients of main_grad"):
        torch.nn.parallel.DistributedDataParallel(head)(rand(4, 16), torch.arange(4))
    wrapper = torch.nn.parallel.DistributedDataParallel(head)
    for outside_its_forward in (wrapper.module, copy.deepcopy(wrapper)):
        with pytest.raises(RuntimeError, match="DistributedDataParallel never sees"):
            outside_its_forward(rand(4, 16), torch.arange(4))


def every_scenario(rank):
    torch.set_num_threads(1)
    bits_do_not_follow_the_batch(rank)
    only_statistics_and_the_states_gradient_are_exchanged(rank)
    mistakes_raise_on_every_rank(rank)
    the_hidden_gradient_is_summed_once(rank)
    second_derivatives_of_gathered_logits(rank)
    results_of_collectives_that_are_still_running(rank)
    ddp_would_never_average_main_grad(rank)
    dtensors.every_scenario(rank)
    under_fsdp2(rank)
    uneven_padded_and_empty_shards(rank)
    listed_ids_and_schedules(rank)
    samples_are_those_of_the_whole_head(rank)


@pytest.mark.stress
def test_on_two_ranks(tmp_path):
    mp.spawn(worker, (every_scenario, (tmp_path / "store").as_uri()), nprocs=2)
