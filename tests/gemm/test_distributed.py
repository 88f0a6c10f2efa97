"""Two gloo processes."""

import copy
import datetime
import gc

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import halfwide as hw
from halfwide.integrations.transformers import use_fp32_head
from halfwide.testing.judging import relative_error
from tests.support.checks import rand, runs_on


def uneven_shards(rank):
    hidden, weight, bias = (rand(*shape).requires_grad_() for shape in ((2, 3, 16), (21, 16), (21,)))
    upstream, mine = torch.randn(2, 3, 21), slice(0, 13) if rank == 0 else slice(13, 21)
    whole = hw.logits(hidden, weight, bias, softcap=5.0, batch_invariant=True)
    wanted = torch.autograd.grad(whole, (hidden, weight, bias), upstream)
    for sizes in (None, [13, 8]):
        shard = [tensor.detach()[mine].requires_grad_() for tensor in (weight, bias)]
        gathered = hw.logits(hidden, *shard, softcap=5.0, group=dist.group.WORLD, shard_sizes=sizes)
        grads = torch.autograd.grad(gathered, (hidden, *shard), upstream)
        torch.testing.assert_close(gathered, whole)
        for got, want in zip(grads, (wanted[0], wanted[1][mine], wanted[2][mine]), strict=True):
            assert relative_error(got, want.double()) < 2**-7
    with pytest.raises(ValueError, match="shard_sizes must list 2 ranks"):
        hw.logits(hidden, weight[mine], group=dist.group.WORLD, shard_sizes=[21])


def tied_model_under_fsdp2(rank):
    from tests.support.models import tiny_model

    plain, tokens = use_fp32_head(tiny_model(tied=True)), torch.randint(96, (2, 8))
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)))
    with runs_on("widen"):
        result = sharded(tokens, labels=tokens)
    result.loss.backward()
    plain(tokens, labels=tokens).loss.backward()
    assert result.logits.dtype == torch.float32
    assert sharded.lm_head.weight is sharded.model.embed_tokens.weight
    for got, want in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert got.dtype == torch.bfloat16
        torch.testing.assert_close(got.grad.full_tensor(), want.grad)


def worker(rank, scenario, store):
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    scenario(rank)
    gc.collect()  # a wrapper that outlives its process group may abort the process
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("scenario", [uneven_shards, tied_model_under_fsdp2])
@pytest.mark.stress
def test_on_two_ranks(scenario, tmp_path):
    mp.spawn(worker, (scenario, (tmp_path / "store").as_uri()), nprocs=2)
