"""One training step of `moe` or `grouped_mlp`, and its tensors, each between guard zones."""

import functools
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.moe.activations import Activation
from halfwide.moe.arguments import members_of
from halfwide.moe.formulas import activate
from halfwide.testing.gemm.cases import Layout, randomise
from halfwide.testing.grouped.operands import Allocator, ExpertCase, Experts, Storage

INPUTS = "x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"  # all that can have a gradient
WEIGHTS = "gate_up", "down"

# "even" draws k distinct experts for each token. "skewed" leaves half of them idle, and gives one most of the tokens.
# "faulty" draws with repeats, and makes a fifth of the ids foreign and their weights NaN.
Routing = Literal["even", "skewed", "faulty"]


@dataclass(frozen=True)
class LayerCase:
    """A call of `moe`, or of `grouped_mlp` if it has `sizes`."""

    tokens: int
    hidden: int
    inner: int
    experts: int = 5
    top_k: int = 2
    routing: Routing = "even"
    sizes: tuple[int, ...] | None = None  # then `experts`, `top_k` and `routing` are not used
    given: Literal["list", "host", "int32", "int64", "strided"] = "int64"  # the ids or sizes
    activation: str = "swiglu"
    interleaved: bool = False
    as_function: bool = False  # the activation is passed as the caller's own
    dtype: torch.dtype = torch.bfloat16
    weights: torch.dtype | None = torch.float32  # the router's
    bias: torch.dtype | None = None
    width: int | None = None  # of the output; `hidden` unless given
    transposed: bool = False
    storage: Storage = "stacked"
    layout: Layout = "rows"  # of x, the gradient of the output, and the experts' matrices
    main_grad: bool = False
    frozen: tuple[str, ...] = ()  # those of `INPUTS` that get no gradient
    infected: tuple[int, ...] = ()  # tokens that are NaN
    batch_invariant: bool = False

    def __str__(self) -> str:
        changed = [field.name for field in fields(self) if field.default not in (MISSING, getattr(self, field.name))]
        shown = {name: getattr(self, name) for name in changed}
        if self.sizes is not None and len(self.sizes) > 6:
            shown["sizes"] = f"{sum(self.sizes)}/{len(self.sizes)}"
        words = [f"{self.tokens}x{self.hidden}x{self.inner}", *(f"{name}={value}" for name, value in shown.items())]
        return " ".join(word.replace(" ", "").replace("'", "") for word in words).replace("torch.", "")

    @property
    def count(self) -> int:
        return self.experts if self.sizes is None else len(self.sizes)

    @property
    def out_features(self) -> int:
        return self.hidden if self.width is None else self.width

    @property
    def record(self) -> Activation:
        """The limit is one that many values pass."""
        if self.activation == "clamped_swiglu":
            return Activation(self.activation, self.interleaved, alpha=1.5, limit=1.25)
        return Activation(self.activation, self.interleaved)

    @property
    def as_grouped(self) -> ExpertCase:
        """What the grouped GEMMs' allocator needs to know."""
        sizes = (0,) * self.experts if self.sizes is None else self.sizes
        layouts = (self.layout,)
        return ExpertCase("forward", sizes, 0, 0, self.tokens, given=self.given, storage=self.storage, layouts=layouts)


class Operands(NamedTuple):
    x: Tensor
    gate_up: Experts
    down: Experts
    choices: Tensor | list[int]  # ids or sizes
    weights: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    upstream: Tensor  # the output's gradient
    owners: Tensor  # [tokens, k]: each slot's expert, or -1. k is 1 for `grouped_mlp`.
    main_grads: dict[str, Experts]  # by the weight's name
    buffers: list[Tensor]  # all of the above, with their padding and guard zones


def _draw_ids(case: LayerCase, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    shape = case.tokens, case.top_k
    if case.routing == "faulty":
        largest = torch.iinfo(torch.int32 if case.given == "int32" else torch.int64).max
        foreign = torch.tensor([-1, case.experts, largest, -largest - 1, 1 - largest])  # the last one's low half is 2
        ids = torch.randint(case.experts, shape, generator=generator)
        strays = foreign[torch.randint(len(foreign), shape, generator=generator)]
        return torch.where(torch.rand(shape, generator=generator) < 0.2, strays, ids)
    scores = torch.rand(case.tokens, case.experts, generator=generator)
    if case.routing == "skewed":
        scores[:, ::2] -= 1
        scores[:, 1] += 0.8
    return scores.topk(case.top_k).indices


def _choices(case: LayerCase, new: Allocator, seed: int) -> tuple[Tensor | list[int], Tensor]:
    """The ids or sizes, and the `owners` that they mean."""
    if case.sizes is not None:
        owners = torch.full((case.tokens, 1), -1)
        for expert, rows in enumerate(case.as_grouped.groups):
            owners[rows] = expert
        return new.sizes(case.as_grouped), owners.to(new.device)
    ids = _draw_ids(case, seed).to(new.device, torch.int32 if case.given == "int32" else torch.int64)
    owners = ids.long().where((ids >= 0) & (ids < case.experts), -1)
    return ids.t().contiguous().t() if case.given == "strided" else ids, owners


def make(case: LayerCase, device: torch.device | str, seed: int = 0) -> Operands:
    """Random operands with a pre-activation of unit variance. Whatever no expert should read is NaN."""
    new = Allocator(device)
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    choices, owners = _choices(case, new, seed)
    features = case.inner * (2 if case.record.gated else 1)

    def matrix(rows: int, columns: int, dtype: torch.dtype, layout: Layout = "rows") -> Tensor:
        return randomise(new.matrix(rows, columns, layout, dtype), 1.0, generator)

    def experts(out: int, into: int, dtype: torch.dtype, deviation: float) -> Experts:
        matrices = new.experts(case.as_grouped, *((into, out) if case.transposed else (out, into)), dtype)
        for member in members_of(matrices):
            randomise(member, deviation, generator)
        return matrices

    unread = (owners < 0).all(1, keepdim=True)
    x = matrix(case.tokens, case.hidden, case.dtype, case.layout).masked_fill_(unread, torch.nan)
    x[list(case.infected), :1] = torch.nan
    upstream = matrix(case.tokens, case.out_features, case.dtype, case.layout).masked_fill_(unread, torch.nan)
    weights = None
    if case.weights is not None:
        weights = matrix(case.tokens, owners.shape[1], case.weights, case.layout).masked_fill_(owners < 0, torch.nan)
        weights = weights if case.sizes is None else weights[:, 0]
    shapes = {"gate_up": (features, case.hidden), "down": (case.out_features, case.inner)}
    matrices = {name: experts(out, into, case.dtype, max(into, 1) ** -0.5) for name, (out, into) in shapes.items()}
    fused = [name for name in WEIGHTS if case.main_grad and name not in case.frozen]
    operands = Operands(
        x=x,
        gate_up=matrices["gate_up"],
        down=matrices["down"],
        choices=choices,
        weights=weights,
        gate_up_bias=matrix(case.count, features, case.bias, case.layout) if case.bias else None,
        down_bias=matrix(case.count, case.out_features, case.bias, case.layout) if case.bias else None,
        upstream=upstream,
        owners=owners,
        main_grads={name: experts(*shapes[name], torch.float32, 1.0) for name in fused},
        buffers=new.buffers,
    )
    for name, buffers in operands.main_grads.items():
        for weight, buffer in zip(members_of(matrices[name]), members_of(buffers), strict=True):
            vars(weight)["main_grad"] = buffer
    for members in trained(case, operands).values():
        for member in members:
            member.requires_grad_()
    return operands


def trained(case: LayerCase, operands: Operands) -> dict[str, list[Tensor]]:
    """The members of each input that gets a gradient."""
    given = {name: getattr(operands, name) for name in INPUTS if name not in case.frozen}
    return {name: members_of(value) for name, value in given.items() if value is not None}


def forward(case: LayerCase, operands: Operands) -> Tensor:
    function: Any = hw.moe if case.sizes is None else hw.grouped_mlp
    out: Tensor = function(
        operands.x,
        operands.gate_up,
        operands.down,
        operands.choices,
        operands.weights,
        activation=functools.partial(activate, case.record) if case.as_function else case.record,
        gate_up_bias=operands.gate_up_bias,
        down_bias=operands.down_bias,
        transposed=case.transposed,
        batch_invariant=case.batch_invariant,
        main_grad=case.main_grad,
    )
    return out


def step(case: LayerCase, operands: Operands) -> dict[str, Tensor]:
    """The output as "out", and each trained input's gradient. A weight's is stacked, and may be its `main_grad`."""
    out = forward(case, operands)
    leaves = trained(case, operands)
    if not leaves:
        return {"out": out}
    gradients = iter(torch.autograd.grad(out, [leaf for own in leaves.values() for leaf in own], operands.upstream))
    results = {"out": out.detach()}
    for name, own in leaves.items():
        returned = [next(gradients) for _ in own]
        members = members_of(operands.main_grads.get(name, returned))
        results[name] = members[0] if isinstance(getattr(operands, name), Tensor) else torch.stack(members)
    return results
