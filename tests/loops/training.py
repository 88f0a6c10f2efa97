"""Training the model in one combination of what trainers do, and judging it against its twin."""

import copy
import io
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import halfwide as hw
from tests.loops.models import TABLE_RULE, Model, make_batch, plain_loss

STEPS, RATE, MAX_NORM = 2, 0.1, 0.5
TOLERANCE = 0.05  # of a weight's movement, through four layers of BF16; a lost or doubled gradient is near 0.5


class Loop(NamedTuple):
    tables: str = "fused"  # or "accumulate", "TableOptimizer", or "parameter"
    cached: bool = False
    autocast: torch.dtype | None = None
    scaler: bool = False
    microbatches: int = 1
    checkpoint: str | None = None
    compiled: bool = False
    shared: bool = False
    partial: bool = False  # two backward passes, each for some of the weights
    main_grad: bool = False
    restart: str | None = None  # after each step: "copy" or "resume"
    ranks: str | None = None  # "DDP" or "FSDP2"

    @property
    def clips(self):
        return self.tables != "fused"

    @property
    def refusal(self):
        """The one error that this loop may meet, and then must."""
        if self.ranks and self.tables != "parameter":
            return "can't train inside"
        return "GradScaler" if self.scaler and self.tables in ("fused", "accumulate") else None

    def __str__(self):
        return ",".join(f"{name}={own}" for name, own in self._asdict().items() if own != self._field_defaults[name])


class Trainer:
    def __init__(self, loop, device):
        self.loop, self.device, self.model = loop, device, Model(loop, device)
        if loop.ranks == "FSDP2":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        self.scaler = torch.amp.GradScaler(device, init_scale=256, enabled=loop.scaler)
        dense = [own for name, own in self.model.named_parameters() if name != "bags.weights"]  # with the anchor
        self.optimizers = [torch.optim.SGD(dense, RATE, momentum=0.5)]
        if loop.tables == "TableOptimizer":
            self.optimizers.append(hw.optim.TableOptimizer(self.model))
        elif loop.tables == "parameter":
            self.optimizers.append(torch.optim.Adagrad([self.model.bags.weights], TABLE_RULE.lr, eps=TABLE_RULE.eps))

    def backward(self, loss):
        if not self.loop.partial:
            return loss.backward()
        first = [self.model.start, self.model.gates, self.model.head, self.model.down]
        loss.backward(inputs=first, retain_graph=True)
        loss.backward(inputs=[own for own in self.model.parameters() if not any(own is done for done in first)])

    def step(self, batches):
        model, loop = self.model, self.loop
        fused = (model.head, model.experts.weight, model.gate_up, model.down) if loop.main_grad else ()
        for weight in fused:
            weight.main_grad = torch.zeros_like(weight)
        run = DistributedDataParallel(model) if loop.ranks == "DDP" else model
        run = torch.compile(run, backend="aot_eager") if loop.compiled else run
        for batch in batches:
            with torch.autocast(self.device, loop.autocast, enabled=bool(loop.autocast)):
                loss = run(*batch)
            self.backward(self.scaler.scale(loss))
        for weight in fused:
            assert weight.grad is None or not weight.grad.any()
            weight.grad = vars(weight).pop("main_grad")
        if loop.clips:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        if loop.tables == "accumulate":
            model.bags.step()
        self.scaler.update()

    def restarted(self):
        if self.loop.restart != "resume":
            return copy.deepcopy(self) if self.loop.restart else self
        torch.save([own.state_dict() for own in self.parts()], file := io.BytesIO())
        file.seek(0)
        fresh = Trainer(self.loop, self.device)
        for own, state in zip(fresh.parts(), torch.load(file), strict=True):
            own.load_state_dict(state)
        return fresh

    def parts(self):
        return self.model, self.scaler, *self.optimizers


def seeds_of(step, loop, rank):
    return [100 * step + 10 * rank + number for number in range(loop.microbatches)]


def plain_training(start, loop):
    weights = {name: own.clone().requires_grad_() for name, own in start.items()}
    dense = torch.optim.SGD([own for name, own in weights.items() if name != "table"], RATE, momentum=0.5)
    tables, ranks = torch.optim.Adagrad([weights["table"]], TABLE_RULE.lr, eps=TABLE_RULE.eps), 2 if loop.ranks else 1
    for step in range(STEPS):
        for seed in (seed for rank in range(ranks) for seed in seeds_of(step, loop, rank)):
            (plain_loss(weights, loop.shared, *make_batch(seed, "cpu")) / ranks).backward()
            if loop.tables == "fused":
                tables.step()
                tables.zero_grad()
        if loop.clips:
            torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM)
        for optimizer in (dense, tables):
            optimizer.step()
            optimizer.zero_grad()
    return weights


def check_loop(loop, device):
    torch._dynamo.reset()
    torch.manual_seed(0)
    trainer, rank = Trainer(loop, device), dist.get_rank() if loop.ranks else 0
    start = trainer.model.weights()

    def train(trainer):
        for step in range(STEPS):
            trainer.step([make_batch(seed, device) for seed in seeds_of(step, loop, rank)])
            trainer = trainer.restarted()
        return trainer.model

    if loop.refusal:
        with pytest.raises(RuntimeError, match=loop.refusal):
            train(trainer)
        assert torch.equal(trainer.model.bags.table_weights()[0].cpu().double(), start["table"])
        assert trainer.model.bags.steps == 0
        return
    # A compiled backward can run twice only if it keeps its buffers.
    with hw.trace() as calls, torch._functorch.config.patch(donated_buffer=not loop.partial):
        model = train(trainer)
    assert {call.op for call in calls} >= {"mm", "logprobs", "moe", "embedding_forward", "embedding_update"}
    assert not loop.autocast or "grouped_wgrad" in {call.op for call in calls}
    found, wanted = model.weights(), plain_training(start, loop)
    errors = {name: ((found[name] - own).norm() / (own - start[name]).norm()).item() for name, own in wanted.items()}
    assert all(error < TOLERANCE for error in errors.values()), errors
    assert model.bags.steps == {"fused": STEPS * loop.microbatches, "parameter": 0}.get(loop.tables, STEPS)
