"""One small model that has every op, and its twin in plain torch."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import halfwide as hw
from tests.support.layers import plain_moe

ROWS, WIDTH, CLASSES, TOKENS, BAG = 12, 16, 24, 8, 2
SIZES = [5, 0, 3]
TABLE_RULE = hw.optim.Adagrad(lr=1.0, eps=0.1)  # sees a gradient's scale, and two updates in the place of one


def make_batch(seed, device):
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(ROWS, (TOKENS * BAG,), generator=generator)
    return indices.to(device), torch.randint(CLASSES, (TOKENS,), generator=generator).to(device)


def choices_of(indices, gates):
    """Each token's ids, some of them foreign, and their weights."""
    return indices.view(TOKENS, BAG) % (len(SIZES) + 1), gates.view(TOKENS, BAG) + 1


def _keep_gemms(context, op, *arguments, **keywords):
    is_gemm = "halfwide" in str(op) or "mm" in str(op)
    return CheckpointPolicy.PREFER_SAVE if is_gemm else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    None: lambda function, *arguments: function(*arguments),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(
        checkpoint,
        use_reentrant=False,
        context_fn=functools.partial(create_selective_checkpoint_contexts, _keep_gemms),
    ),
}


class Model(nn.Module):
    """FP32 weights. A block that is `shared` runs twice."""

    def __init__(self, loop, device):
        super().__init__()
        self.loop = loop
        self.bags = hw.nn.EmbeddingBags(
            [(ROWS, WIDTH)],
            None if loop.tables == "parameter" else TABLE_RULE,
            accumulate=loop.tables == "accumulate",
            locations="cached" if loop.cached else "device",
            device=device,
        )
        self.experts = hw.nn.GroupedLinear(
            len(SIZES),
            WIDTH,
            WIDTH,
            bias=False,
            init_method=functools.partial(nn.init.normal_, std=0.25),
            fuse_wgrad_accumulation=loop.main_grad,
            single_grouped_weight=True,
            device=device,
        )
        shapes = {"start": (TOKENS, WIDTH), "mix": (WIDTH, WIDTH), "head": (CLASSES, WIDTH), "gates": (TOKENS * BAG,)}
        shapes |= {"gate_up": (len(SIZES), WIDTH, WIDTH), "down": (len(SIZES), WIDTH, WIDTH // 2)}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, device=device) / 4))

    def narrow(self, tensor):
        return tensor if self.loop.autocast else tensor.bfloat16()

    def block(self, x, indices):
        offsets = torch.arange(0, TOKENS * BAG + 1, BAG, device=indices.device)
        x = x + self.bags(indices, offsets, self.gates + 1)
        x = hw.linear(self.narrow(x), self.narrow(self.mix)).tanh()
        ids, weights = choices_of(indices, self.gates)
        matrices = self.gate_up, self.down
        main_grad = self.loop.main_grad and [matrix.main_grad for matrix in matrices]
        routed = hw.moe(*map(self.narrow, (x, *matrices)), ids, weights, main_grad=main_grad)
        return x + self.experts(x, SIZES).float() + routed.float()

    def forward(self, indices, targets):
        x = self.start
        for _ in range(1 + self.loop.shared):
            x = CHECKPOINTS[self.loop.checkpoint](self.block, x, indices)
        main_grad = self.head.main_grad if self.loop.main_grad else None
        loss = hw.cross_entropy(self.narrow(x), self.narrow(self.head), targets, main_grad=main_grad)
        return loss + hw.logits(self.narrow(x), self.narrow(self.mix), softcap=3.0).div_(2).square().mean()

    def weights(self):
        """Copies in float64, by the names that `plain_loss` uses."""
        named = {name: getattr(self, name) for name in ("start", "mix", "head", "gates", "gate_up", "down")}
        named |= {"experts": self.experts.weight}
        named |= {"table": self.bags.weights if self.loop.tables == "parameter" else self.bags.table_weights()[0]}
        whole = {name: own.full_tensor() if hasattr(own, "full_tensor") else own for name, own in named.items()}
        whole["table"] = whole["table"].view(ROWS, WIDTH)
        return {name: own.detach().to("cpu", torch.float64, copy=True) for name, own in whole.items()}


def plain_loss(weights, shared, indices, targets):
    x = weights["start"]
    for _ in range(1 + shared):
        x = x + (weights["table"][indices] * (weights["gates"] + 1)[:, None]).view(TOKENS, BAG, WIDTH).sum(1)
        x = (x @ weights["mix"].t()).tanh()
        routed = plain_moe(x, weights["gate_up"], weights["down"], *choices_of(indices, weights["gates"]))
        x = (
            x
            + routed
            + torch.cat([rows @ expert.t() for rows, expert in zip(x.split(SIZES), weights["experts"], strict=True)])
        )
    logits = 3 * (x @ weights["mix"].t() / 3).tanh()
    return F.cross_entropy(x @ weights["head"].t(), targets) + (logits / 2).square().mean()
