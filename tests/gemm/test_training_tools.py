"""GEMMs under what trainers do to autograd. Each result is held to the same steps in plain torch and float64."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.support.checks import rand, runs_on

BF16, FP16 = torch.bfloat16, torch.float16
MASKED = 5  # classes, of 8

pytestmark = pytest.mark.usefixtures("stock_torch")


def ours(x, weight, bias):
    return hw.logits(x, weight, bias, scale=0.5, softcap=3.0)


def plain(x, weight, bias):
    return 3 * torch.tanh((x @ weight.T + bias) * 0.5 / 3)


def operands(dtype, device="cpu"):
    x, weight, bias = (rand(*shape, dtype=dtype, device=device) for shape in ((2, 3, 16), (8, 16), (8,)))
    return x, weight / 4, bias


def check_like_torch(steps, dtype=BF16, device="cpu"):
    """`steps` takes a head and its operands, and gives a tensor or several."""
    given = operands(dtype, device)
    found, exact = steps(ours, *given), steps(plain, *(tensor.double() for tensor in given))
    for got, want in [(found, exact)] if isinstance(found, torch.Tensor) else zip(found, exact, strict=True):
        assert relative_error(got, want) < torch.finfo(dtype).eps


def loss_of(head):
    return lambda *given: head(*given).square().sum()


def trained(wrap):
    """The steps that give the gradients of a wrapped head, whose result is changed in place."""

    def steps(head, *given):
        leaves = [tensor.clone().requires_grad_() for tensor in given]
        wrapped = wrap(head, leaves) if head is ours else head
        wrapped(*leaves).div_(0.7).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    return steps


def forward_over_reverse(head, x, weight, bias):
    weight = weight.clone().requires_grad_()
    with forward_ad.dual_level():
        (slope,) = torch.autograd.grad(loss_of(head)(forward_ad.make_dual(x, x), weight, bias), weight)
        return forward_ad.unpack_dual(slope).tangent


def dual_bias(head, x, weight, bias):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(head(x, weight, forward_ad.make_dual(bias, bias))).tangent


TRANSFORMS = {
    "jvp": lambda head, *given: jvp(head, given, given),
    "forward_ad": dual_bias,
    "forward over reverse": forward_over_reverse,
    "jacrev": lambda head, *given: jacrev(head, (0, 1, 2))(*given),
    "jacfwd": lambda head, *given: jacfwd(head, (0, 1))(*given),
    "hessian": lambda head, *given: hessian(loss_of(head))(*given),
    "forward over forward": lambda head, *given: jacfwd(jacfwd(loss_of(head)))(*given),
    "gradient for each sample": lambda head, *given: vmap(grad(loss_of(head), (0, 1, 2)), (0, None, None))(*given),
    "backward after vmap": trained(lambda head, leaves: vmap(head, (0, None, None))),
    "functionalize": lambda head, *given: torch.func.functionalize(head)(*given),
    "in place": trained(lambda head, leaves: head),
}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, dtype, device):
    check_like_torch(TRANSFORMS[name], dtype, device)


class Wrapped(torch.nn.Module):
    def forward(self, x, weight, bias):
        return ours(x, weight, bias)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_gemm_trains(strict):
    check_like_torch(trained(lambda head, leaves: torch.export.export(Wrapped(), (*leaves,), strict=strict).module()))


def test_a_compiled_capped_result_may_be_changed_in_place(device):
    torch.compiler.reset()
    check_like_torch(trained(lambda head, leaves: torch.compile(head, fullgraph=True)), device=device)


def selective(policy):
    def choose(context, op, *args, **kwargs):
        return policy if op.namespace == "halfwide" else CheckpointPolicy.PREFER_RECOMPUTE

    return {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, choose)}


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "saving ours": selective(CheckpointPolicy.MUST_SAVE),
    "recomputing ours": selective(CheckpointPolicy.MUST_RECOMPUTE),
}


@pytest.mark.parametrize(("name", "compiled"), [*((name, False) for name in CHECKPOINTS), ("saving ours", True)])
def test_checkpoints(name, compiled, device):
    def wrap(head, leaves):
        def layer(*given):
            return checkpoint(lambda *inner: head(*inner) * 1, *given, **CHECKPOINTS[name])

        return torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer

    torch.compiler.reset()
    check_like_torch(trained(wrap), device=device)


def test_saved_tensors_on_the_cpu(device):
    with torch.autograd.graph.save_on_cpu():
        check_like_torch(TRANSFORMS["in place"], device=device)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.float64])
def test_a_wide_grad_dtype_gets_sums_that_were_never_narrowed(grad_dtype, dtype, runner):
    leaves = [tensor.requires_grad_() for tensor in operands(dtype, runner.device)]
    x, weight, bias = leaves
    weight.grad_dtype = bias.grad_dtype = grad_dtype
    upstream = rand(2, 3, 8, dtype=dtype, device=runner.device)
    with runs_on(runner.route):
        hw.linear(*leaves).backward(upstream.float())
    assert [leaf.grad.dtype for leaf in leaves] == [dtype, grad_dtype, grad_dtype]
    assert relative_error(weight.grad, upstream.flatten(0, 1).double().T @ x.flatten(0, 1).double()) < 1e-6
    assert relative_error(bias.grad, upstream.double().sum((0, 1))) < 1e-6


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("autocast_dtype", [BF16, FP16])
@pytest.mark.parametrize("dtypes", [(BF16, FP16, BF16), (FP16, BF16, FP16), (FP16, FP16, BF16), (BF16, BF16, FP16)])
def test_mixed_types_under_autocast(dtypes, autocast_dtype, inside, device):
    leaves = [tensor.to(dtype).requires_grad_() for tensor, dtype in zip(operands(BF16, device), dtypes, strict=True)]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    with torch.autocast(device, autocast_dtype):
        loss = loss_of(ours)(*leaves)
    with torch.autocast(device, autocast_dtype) if inside else contextlib.nullcontext():
        loss.backward()
    loss_of(plain)(*exact).backward()
    for got, want in zip(leaves, exact, strict=True):
        assert relative_error(got.grad, want.grad) < torch.finfo(BF16).eps


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_fp16_weights_under_bf16_autocast_keep_bf16s_range(dtype, device):
    layer = torch.nn.Linear(16, 8, device=device, dtype=FP16)
    results = []
    for convert in (lambda model: model, hw.nn.convert):
        x = torch.full((4, 16), 1e5, dtype=dtype, device=device, requires_grad=True)
        with torch.autocast(device, BF16):
            y = convert(layer)(x)
        results.append((y, *torch.autograd.grad(y, x, torch.full_like(y, 1e-12))))
    for want, got in zip(*results, strict=True):
        assert got.dtype == want.dtype
        assert relative_error(got, want.double()) < torch.finfo(BF16).eps


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, in the interpreter
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, 2.0), (-0.5, 2.0), (-0.5, None), (1.0, None)])
@pytest.mark.parametrize(("rows", "k"), [(3, 16), (70, 64), (3, 2200)])  # each kernel that has an epilogue
def test_a_bias_of_minus_infinity_masks(rows, k, scale, softcap, runner):
    x, weight, bias = (rand(*shape, device=runner.device) for shape in ((rows, k), (8, k), (8,)))
    bias[:MASKED] = -torch.inf
    leaves = [tensor.requires_grad_() for tensor in (x, weight * k**-0.5, bias)]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    with runs_on(runner.route):
        logits = hw.logits(*leaves, scale=scale, softcap=softcap)
        logits.log_softmax(1)[:, -1].sum().backward()
    wanted = scale * (exact[0] @ exact[1][MASKED:].T + exact[2][MASKED:])
    wanted = wanted if softcap is None else softcap * torch.tanh(wanted / softcap)
    wanted.log_softmax(1)[:, -1].sum().backward()
    assert logits[:, :MASKED].isneginf().all()
    assert relative_error(logits[:, MASKED:], wanted) < 1e-5
    for got, want in zip(leaves, exact, strict=True):
        assert relative_error(got.grad, want.grad) < torch.finfo(BF16).eps


def test_a_masked_class_has_a_finite_second_derivative():
    x, weight, bias = (tensor.requires_grad_() for tensor in operands(BF16))
    logits = ours(x, weight, bias.masked_fill(torch.arange(8) < MASKED, -torch.inf))
    (slope,) = torch.autograd.grad(logits.logsumexp(-1).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.square().sum(), weight)
    assert (curvature[:MASKED] == 0).all()
    assert (curvature[MASKED:].abs() > 0).all()
