"""Gradients that wait for a step: `TableOptimizer` beside torch's own tools, and `accumulate`."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfwide as hw
from tests.support.bags import changed, one_lookup, ones_table, rows, state_bits
from tests.support.checks import no_waiting

pytestmark = pytest.mark.usefixtures("stock_torch")

TABLES = [(9, 8), (0, 4), (6, 4), (7, 8)]
STEPPED = [1, 0.5, 1, 1, 1]


class Model(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags, self.gain = bags, nn.Parameter(torch.ones((), device=bags.weights.device))

    def forward(self, *batch):
        return self.bags(*batch) * self.gain


def loss_of(model, factor=1.0):
    return model(*one_lookup(model.gain.device)).sum() * factor


def mixed_batch(device):
    parts = [torch.randint(count, (6,)) if count else torch.full((6,), -1) for count, _ in TABLES]
    return torch.cat(parts).to(device), torch.arange(0, 25, 2, device=device)


def plain_loss(tables, indices, gain):
    pooled = [
        F.embedding_bag(own.view(3, 2), table, mode="sum")
        for own, table in zip(indices.cpu().view(4, 6), tables, strict=True)
        if len(table)
    ]
    return (torch.cat(pooled, 1) * gain).square().sum()


CLIPS = {
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.7),
    "norm, one by one": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.7, foreach=False),
    "largest": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.7, torch.inf, foreach=True),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.7),
    "by hand": lambda parameters: sum(own.grad.data.div_(9).pow(2).sum() for own in parameters),
}


@pytest.mark.parametrize("locations", ["device", ["cached", "host", "device", "host"]], ids=["device", "mixed"])
@pytest.mark.parametrize("clip", CLIPS)
def test_scaling_accumulating_clipping_and_scheduling_are_as_for_torch_s_own(clip, locations, routed):
    """The other optimizer holds the anchor too, as it does when it is given `model.parameters()`."""
    model = Model(hw.nn.EmbeddingBags(TABLES, hw.optim.Adagrad(0.3, eps=1), locations=locations, device=routed))
    plain = [nn.Parameter(own.detach().cpu().double()) for own in (*model.bags.table_weights(), model.gain)]
    used = [own for own in plain if own.numel()]
    ours = torch.optim.Adagrad(model.parameters(), 0.3, eps=1), hw.optim.TableOptimizer(model)
    theirs, scaler = torch.optim.Adagrad(used, 0.3, eps=1), torch.amp.GradScaler(routed)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(own, 0.5) for own in (*ours, theirs)]
    for _ in range(3):
        for _ in range(2):
            batch = mixed_batch(routed)
            scaler.scale(model(*batch).square().sum()).backward()
            plain_loss(plain[:-1], batch[0], plain[-1]).backward()
        for own in ours:
            scaler.unscale_(own)
        found, wanted = CLIPS[clip](list(model.parameters())), CLIPS[clip](used)
        assert found is wanted is None or found.item() == pytest.approx(wanted.item(), rel=1e-5)
        for own in ours:
            scaler.step(own)
            own.zero_grad()
        scaler.update()
        theirs.step()
        theirs.zero_grad()
        for schedule in schedules:
            schedule.step()
    for found, wanted in zip((*model.bags.table_weights(), model.gain), plain, strict=True):
        torch.testing.assert_close(found.detach().cpu(), wanted.detach().float())
    assert model.bags.steps == 3


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float16], ids=str)
def test_a_scaler_unscales_the_step_and_skips_an_overflow(out_dtype, fused, routed):
    model = Model(ones_table(routed, out_dtype=out_dtype, max_gradient=2))
    optimizers = torch.optim.Adam(model.parameters(), 0, fused=fused), hw.optim.TableOptimizer(model)
    scaler = torch.amp.GradScaler(routed, init_scale=1024)
    for factor, wanted in ((torch.inf, [1] * 5), (1.0, STEPPED)):
        with torch.autocast(routed, torch.float16):
            scaler.scale(loss_of(model, factor).float()).backward()
        for own in optimizers:
            scaler.step(own)
        scaler.update()
        model.zero_grad()
        assert rows(model.bags) == wanted
    assert (model.bags.steps, scaler.get_scale()) == (1, 512)


@pytest.mark.parametrize("how", ["fused", "accumulate", "compiled", "checkpointed"])
def test_a_scaler_with_no_table_optimizer_is_refused(how, routed):
    model = Model(ones_table(routed, accumulate=how == "accumulate"))
    before, batch = state_bits(model.bags), one_lookup(routed)
    if how == "checkpointed":
        out = torch.utils.checkpoint.checkpoint(lambda gain: model(*batch), model.gain, use_reentrant=True)
    else:
        out = (torch.compile(model, backend="aot_eager") if how == "compiled" else model)(*batch)
    with pytest.raises(RuntimeError, match=r"GradScaler.*TableOptimizer"):
        torch.amp.GradScaler(routed).scale(out.sum()).backward()
    assert not changed(before, state_bits(model.bags))
    torch.amp.GradScaler(routed, enabled=False).scale(loss_of(model)).backward()  # the refusal doesn't linger


def test_a_scaled_gradient_is_neither_stepped_nor_clamped(routed):
    model = Model(ones_table(routed, max_gradient=2))
    tables = hw.optim.TableOptimizer(model)
    torch.amp.GradScaler(routed).scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match="still scaled"):
        tables.step()
    with pytest.raises(RuntimeError, match="unscale_"):
        model.bags.anchor.grad.norm()


def test_max_gradient_clamps_each_pass_once_though_the_sum_is_read(routed):
    model = Model(ones_table(routed, max_gradient=1))
    tables = hw.optim.TableOptimizer(model)
    for passes in (1, 2, 3):
        loss_of(model, 5.0).backward()
        assert model.bags.anchor.grad.max() == passes
    loss_of(model, 5.0).backward()
    tables.step()
    assert rows(model.bags) == [1, -1, 1, 1, 1]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["bags", "model", "dense", "tables"])
def test_zero_grad_drops_a_nan_batch(owner, set_to_none, routed):
    model = Model(ones_table(routed, accumulate=True))
    dense = torch.optim.SGD(model.parameters(), 0)
    stepper = hw.optim.TableOptimizer(model) if owner == "tables" else model.bags
    for wanted in (STEPPED, [1, 0, 1, 1, 1]):
        loss_of(model, torch.nan).backward()
        {"bags": model.bags, "model": model, "dense": dense, "tables": stepper}[owner].zero_grad(set_to_none)
        model.gain.grad = None
        loss_of(model).backward()
        dense.step()
        stepper.step()
        assert rows(model.bags) == wanted


@pytest.mark.parametrize("closure", [False, True])
def test_another_optimizer_s_step_and_its_tidying_up_leave_the_gradient(closure, routed):
    model = Model(ones_table(routed, accumulate=True))
    dense = torch.optim.SGD(model.parameters(), 0, momentum=0.9, nesterov=True, weight_decay=1, foreach=True)
    for _ in range(2):
        dense.step(lambda: loss_of(model).backward()) if closure else (loss_of(model).backward(), dense.step())
        dense.zero_grad()
    model.bags.step()
    assert rows(model.bags) == [1, 0, 1, 1, 1]
    assert model.bags.anchor not in dense.state


def test_a_gradient_that_the_model_drops_between_two_steps_is_missed(routed):
    model = Model(ones_table(routed, accumulate=True))
    loss_of(model).backward()
    torch.optim.SGD([model.gain], 0).step()
    model.zero_grad()
    with pytest.raises(RuntimeError, match="zero_grad"):
        model.bags.step()


def test_gradients_wait_only_up_to_a_limit(routed):
    model = Model(ones_table(routed, accumulate=True, max_accumulated=2))
    for _ in range(2):
        (loss_of(model) + loss_of(model)).backward()
    with pytest.raises(RuntimeError, match=r"2 backward passes.*max_accumulated"):
        loss_of(model).backward()
    model.bags.step()
    assert rows(model.bags) == [1, -1, 1, 1, 1]


def test_a_step_under_autocast_of_the_other_16_bit_type(routed):
    bags = ones_table(routed, accumulate=True, dtype=torch.float16, out_dtype=torch.float16)
    with torch.autocast(routed, torch.bfloat16):
        for _ in range(2):
            bags(*one_lookup(routed)).sum().backward()
        bags.step()
    assert rows(bags) == [1, 0, 1, 1, 1]


def test_a_model_that_is_compiled_while_a_gradient_waits_adds_to_it(routed):
    model = Model(ones_table(routed))
    tables = hw.optim.TableOptimizer(model)
    loss_of(model).backward()
    torch.compile(model, backend="aot_eager", fullgraph=True)(*one_lookup(routed)).sum().backward()
    assert rows(model.bags) == [1] * 5
    torch.compile(tables.step, backend="aot_eager")()
    assert (rows(model.bags), model.bags.steps) == ([1, 0, 1, 1, 1], 1)


def test_the_optimizer_follows_its_modules(routed):
    with torch.device("meta"):
        model = Model(hw.nn.EmbeddingBags([(5, 4)], hw.optim.SGD(9)))
    tables, scaler = hw.optim.TableOptimizer(model), torch.amp.GradScaler(routed, init_scale=4)
    model.load_state_dict(Model(ones_table(routed)).state_dict(), assign=True)
    model.bags.set_learning_rate(0.5)
    scaler.scale(loss_of(model)).backward()
    model.half()
    scaler.step(tables)
    assert rows(model.bags) == STEPPED


def test_a_copy_waits_for_a_step_only_if_its_optimizer_was_copied_too(routed):
    model = Model(ones_table(routed))
    tables = hw.optim.TableOptimizer(model)
    alone, (twin, its_own) = copy.deepcopy(model), copy.deepcopy((model, tables))
    for own in (alone, twin):
        loss_of(own).backward()
    assert (rows(alone.bags), rows(twin.bags)) == (STEPPED, [1] * 5)
    its_own.step()
    assert (rows(twin.bags), rows(model.bags)) == (STEPPED, [1] * 5)


def test_a_copy_of_an_accumulating_module_has_its_gradient(routed):
    bags = ones_table(routed, accumulate=True)
    bags(*one_lookup(routed)).sum().backward()
    for own in (copy.deepcopy(bags), bags):
        own.step()
        assert rows(own) == STEPPED


def test_format_1_loads_and_another_optimizer_s_state_does_not(routed):
    model = Model(ones_table(routed, hw.optim.SGD(9)))
    tables = hw.optim.TableOptimizer(model)
    with pytest.raises(ValueError, match="format 1"):
        tables.load_state_dict(torch.optim.SGD([model.gain]).state_dict())
    tables.load_state_dict(torch.load(Path(__file__).parents[1] / "data" / "table-optimizer-v1.pt"))
    loss_of(model).backward()
    tables.step()
    assert rows(model.bags) == STEPPED


def test_what_it_can_t_step_is_refused():
    with pytest.raises(TypeError, match="model must be"):
        hw.optim.TableOptimizer(ones_table("cpu").parameters())
    with pytest.raises(ValueError, match="no tables with a fused optimizer"):
        hw.optim.TableOptimizer(hw.nn.EmbeddingBags([(5, 4)], None))
    tables = hw.optim.TableOptimizer(bags := ones_table("cpu", accumulate=True))
    with pytest.raises(TypeError, match="only its model's tables"):
        tables.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(RuntimeError, match="taken over"):
        bags.step()


@pytest.mark.gpu
def test_a_scaled_and_clipped_step_never_waits_for_the_device():
    model, batch, scaler = Model(ones_table("cuda")), one_lookup("cuda"), torch.amp.GradScaler()
    tables = hw.optim.TableOptimizer(model)
    for guard in (contextlib.nullcontext, no_waiting):
        with guard():
            for _ in range(2):
                scaler.scale(model(*batch).sum()).backward()
            scaler.unscale_(tables)
            nn.utils.clip_grad_norm_(model.bags.parameters(), 1.0)
            scaler.step(tables)
            scaler.update()
    assert rows(model.bags) == pytest.approx(STEPPED)
