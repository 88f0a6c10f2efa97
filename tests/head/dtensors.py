"""A head whose weight is a DTensor, on the two ranks of `test_sharded.py`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import halfwide as hw
from halfwide.adapters import is_dtensor
from halfwide.testing.judging import relative_error
from tests.support.checks import rand
from tests.support.logprobs import fused_on

CLASSES = 97  # so the shards are uneven
SHAPES = {"hidden": (2, 5, 16), "weight": (CLASSES, 16), "bias": (CLASSES,), "a": (2, 16), "b": (CLASSES, 2)}
TARGETS = torch.arange(10).view(2, 5) * 9
IDS = torch.stack([TARGETS, TARGETS + 1, 96 - TARGETS], -1)

# Each op, and the same from float64 log-probs.
OPS = [
    (lambda h, w, **k: hw.logprobs(h, w, TARGETS, **k), lambda p: p.gather(-1, TARGETS[..., None])[..., 0]),
    (lambda h, w, **k: hw.cross_entropy(h, w, TARGETS, **k), lambda p: F.nll_loss(p.flatten(0, 1), TARGETS.flatten())),
    (
        lambda h, w, **k: hw.token_statistics(h, w, TARGETS, outputs=["entropy"], **k).entropy,
        lambda p: -(p.exp() * p).sum(-1),
    ),
    (lambda h, w, **k: hw.logprobs_at(h, w, IDS, **k), lambda p: p.gather(-1, IDS)),
    (lambda h, w, **k: hw.top_logprobs(h, w, 60, **k).logprobs, lambda p: p.topk(60).values),
    (
        lambda h, w, **k: hw.logprobs(h, w, TARGETS, support=IDS, **k),
        lambda p: p.gather(-1, IDS).log_softmax(-1)[..., 0],
    ),
]


def whole(tensor):
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def leaves(values, mesh, placements):
    """Those with no placement stay plain."""
    placed = {name: distribute_tensor(values[name], mesh, place) for name, place in placements.items()}
    return {name: placed.get(name, value).detach().requires_grad_() for name, value in values.items()}


def exact_logits(wide):
    return F.linear(wide["hidden"], wide["weight"] + wide["b"] @ wide["a"], wide["bias"])


def check(found, given, wanted, wide):
    assert type(found) is torch.Tensor
    assert relative_error(found, wanted) < 1e-5
    upstream = torch.randn(wanted.shape)
    ours = torch.autograd.grad(found, list(given.values()), upstream)
    exact = torch.autograd.grad(wanted, [wide[name] for name in given], upstream.double())
    for (name, leaf), grad, exact_grad in zip(given.items(), ours, exact, strict=True):
        assert getattr(grad, "placements", None) == getattr(leaf, "placements", None), name
        assert relative_error(whole(grad), exact_grad) < 2**-7, name


def every_op_in_every_placement(mesh, values, wide):
    rows, same = [Shard(0)], [Replicate()]
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicas", "vocabulary"))
    for own_mesh, placements in [
        (mesh, {"weight": rows}),
        (mesh, {"weight": rows, "bias": rows, "a": same, "b": rows, "hidden": [Shard(1)]}),
        (mesh, {"weight": rows, "bias": same, "hidden": same}),
        (mesh, {"weight": same, "hidden": same}),
        (grid, {"weight": same + rows}),
    ]:
        given = leaves(values, own_mesh, placements)
        head = given["hidden"], given["weight"]
        keywords = {"bias": given["bias"], "lora": hw.LoRA(given["a"], given["b"])}
        for op, exact in OPS:
            with fused_on("torch"):
                check(op(*head, **keywords), given, exact(exact_logits(wide).log_softmax(-1)), wide)
        with fused_on("torch"):
            drawn = hw.sample(*head, seed=1, top_p=0.9, **keywords)
        lora = hw.LoRA(values["a"], values["b"])
        plain = hw.sample(values["hidden"], values["weight"], values["bias"], seed=1, top_p=0.9, lora=lora)
        assert torch.equal(drawn.token, plain.token)

        del given["a"], given["b"]
        logits = hw.logits(*head, given["bias"], softcap=5.0)
        assert is_dtensor(logits) == ("hidden" in placements)
        capped = 5 * (F.linear(wide["hidden"], wide["weight"], wide["bias"]) / 5).tanh()
        check(whole(logits) + 0, given, capped, wide)


def compiled_and_into_main_grad(mesh, values, wide):
    op, exact = OPS[1]
    given = leaves({name: values[name] for name in ("hidden", "weight")}, mesh, {"weight": [Shard(0)]})

    def wanted():
        return exact(F.linear(wide["hidden"], wide["weight"]).log_softmax(-1))

    with fused_on("torch"):
        check(torch.compile(op, fullgraph=True, backend="aot_eager")(*given.values()), given, wanted(), wide)
    main_grad = torch.ones_like(given["weight"], dtype=torch.float32)
    op(*given.values(), main_grad=main_grad).backward()
    assert relative_error(main_grad.full_tensor() - 1, torch.autograd.grad(wanted(), wide["weight"])[0]) < 2**-7
    assert given["weight"].grad is None or not given["weight"].grad.full_tensor().any()


def after_collectives_that_are_still_running(mesh, values, wide):
    rows = [Shard(0)]
    given = leaves(values, mesh, {"hidden": [Shard(1)], "weight": rows, "bias": rows, "a": [Shard(1)], "b": rows})
    pending = {name: given[name].redistribute(mesh, [Replicate()], async_op=True) for name in given if name != "weight"}
    op, exact = OPS[0]
    found = op(pending["hidden"], given["weight"], bias=pending["bias"], lora=hw.LoRA(pending["a"], pending["b"]))
    check(found, given, exact(exact_logits(wide).log_softmax(-1)), wide)


def a_module_under_tensor_parallelism(mesh, values, wide):
    head = hw.nn.LMHead(16, CLASSES, dtype=torch.bfloat16, scale=0.5)
    head.weight.detach().copy_(values["weight"])
    parallelize_module(head, mesh, ColwiseParallel(output_layouts=Replicate()))
    given = {"hidden": values["hidden"].clone().requires_grad_(), "weight": head.weight}
    check(head(given["hidden"]) + 0, given, F.linear(wide["hidden"], wide["weight"]) / 2, wide)
    wanted = OPS[0][1]((F.linear(wide["hidden"], wide["weight"]) / 2).log_softmax(-1))
    check(head.logprobs(given["hidden"], TARGETS), given, wanted, wide)


def what_is_not_served_raises(mesh, values):
    hidden, weight = values["hidden"], distribute_tensor(values["weight"], mesh, [Shard(0)])
    by_features, replicated = (distribute_tensor(values["weight"], mesh, [place]) for place in (Shard(1), Replicate()))
    by_tokens = distribute_tensor(hidden, mesh, [Shard(1)]).requires_grad_()
    for operands, keywords, error, message in [
        ((hidden, by_features, TARGETS), {}, TypeError, r"must be Shard\(0\)"),
        ((by_tokens, replicated, TARGETS), {}, TypeError, "may be split only over the ranks that split the vocabulary"),
        ((by_tokens, values["weight"], TARGETS), {}, TypeError, "hidden is a DTensor"),
        ((hidden, weight, distribute_tensor(TARGETS, mesh)), {}, TypeError, r"pass targets.full_tensor\(\)"),
        ((hidden, weight, TARGETS, values["bias"][:49]), {}, ValueError, "bias must have a row for each"),
        ((hidden, weight, TARGETS), {"group": dist.group.WORLD}, ValueError, "leave out group"),
        ((hidden, weight, TARGETS), {"main_grad": True}, ValueError, "pass the FP32 buffer itself"),
        ((hidden, weight, TARGETS), {"main_grad": replicated.float()}, ValueError, "must be placed as weight is"),
        ((by_tokens, weight, TARGETS), {"reduce_hidden_grad": False}, ValueError, "always summed"),
    ]:
        with pytest.raises(error, match=message):
            hw.logprobs(*operands, **keywords)
    with pytest.raises(TypeError, match="must be split by its vocabulary"):
        hw.logits(by_tokens, by_features, scale=2.0)


def every_scenario(rank):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("vocabulary",))
    values = {name: rand(*shape) / 2 for name, shape in SHAPES.items()}
    wide = {name: value.double().requires_grad_() for name, value in values.items()}
    every_op_in_every_placement(mesh, values, wide)
    compiled_and_into_main_grad(mesh, values, wide)
    after_collectives_that_are_still_running(mesh, values, wide)
    a_module_under_tensor_parallelism(mesh, values, wide)
    what_is_not_served_raises(mesh, values)
