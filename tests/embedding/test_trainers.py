"""Fused tables under what trainers do: several optimizers, split passes, checkpoint libraries and threads."""

import copy
import gc
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import halfwide as hw
from tests.embedding.test_table_optimizer import STEPPED, Model, loss_of
from tests.support.bags import one_lookup, ones_table, rows

pytestmark = pytest.mark.usefixtures("stock_torch")

UNTRAINED = [1] * 5


def test_an_optimizer_drops_what_another_one_s_pass_left(routed):
    """As in a GAN, where the generator's pass goes through the discriminator."""
    model = Model(ones_table(routed, accumulate=True))
    own, other = torch.optim.SGD(model.parameters(), 0), torch.optim.SGD([nn.Parameter(torch.ones(()))], 0)
    for _ in range(2):
        own.zero_grad()
        loss_of(model).backward()
        own.step()
        model.bags.step()
        loss_of(model, 100.0).backward()
        other.step()
    assert rows(model.bags) == [1, 0, 1, 1, 1]


@pytest.mark.parametrize("how", ["split", "seed", "late subclass"])
def test_a_scale_that_comes_another_way_is_refused(how, routed):
    class Late(torch.amp.GradScaler):
        def scale(self, outputs):
            return outputs * 1024

    bags = ones_table(routed)
    scaler = Late(routed) if how == "late subclass" else torch.amp.GradScaler(routed)
    out = bags(*one_lookup(routed))
    if how == "split":
        scaler.scale((cut := out.detach().requires_grad_()).sum()).backward()
        seed = cut.grad
    else:
        seed = scaler.scale(torch.ones_like(out))
    with pytest.raises(RuntimeError, match="GradScaler"):
        out.backward(seed)
    assert rows(bags) == UNTRAINED


def test_a_scaler_that_has_stepped_or_is_on_another_thread_leaves_the_tables_alone(routed):
    model, dense = Model(ones_table(routed)), nn.Parameter(torch.ones((), device=routed))
    here, there = torch.amp.GradScaler(routed), torch.amp.GradScaler(routed)
    here.scale(dense * 2).backward()
    here.step(torch.optim.SGD([dense], 0))
    thread = threading.Thread(target=there.scale, args=[dense * 2])
    thread.start()
    thread.join()
    loss_of(model).backward()
    assert rows(model.bags) == STEPPED


def test_gradients_of_different_batches_are_not_mixed(routed):
    model = Model(ones_table(routed))
    tables = hw.optim.TableOptimizer(model)
    loss_of(model).backward()
    stashed = model.bags.anchor.grad.clone() * 0.5
    model.bags.anchor.grad.add_(stashed)
    tables.step()
    assert rows(model.bags) == [1, 0.25, 1, 1, 1]
    model(torch.tensor([2], device=routed), one_lookup(routed)[1]).sum().backward()
    with pytest.raises(RuntimeError, match="different batches"):
        model.bags.anchor.grad.add_(stashed)


def test_a_compiled_clip_counts_the_tables(routed):
    model = Model(ones_table(routed))
    tables = hw.optim.TableOptimizer(model)
    loss_of(model).backward()
    norm = torch.compile(lambda: nn.utils.clip_grad_norm_(model.parameters(), 20**0.5 / 2))()
    tables.step()
    assert norm.item() == pytest.approx(20**0.5)  # four ones, and the gain's 4
    assert rows(model.bags) == pytest.approx([1, 0.75, 1, 1, 1])


@pytest.mark.parametrize("cause", ["nothing calls", "is gone"])
def test_tables_that_nothing_steps_are_an_error(cause, routed):
    model = Model(ones_table(routed, accumulate=cause == "nothing calls"))
    if cause == "is gone":
        hw.optim.TableOptimizer(model)
        gc.collect()
    dense = torch.optim.SGD([model.gain], 0)
    for _ in range(3):
        loss_of(model).backward()
        dense.step()
        model.zero_grad()
    with pytest.raises(RuntimeError, match=cause):
        loss_of(model).backward()


def test_a_step_inside_the_backward_pass_is_refused(routed):
    model = Model(ones_table(routed))
    tables = hw.optim.TableOptimizer(model)
    model.gain.register_post_accumulate_grad_hook(lambda _: tables.step())
    with pytest.raises(RuntimeError, match="pass has ended"):
        loss_of(model).backward()


def test_freezing_after_the_forward_pass_counts(routed):
    model = Model(ones_table(routed))
    loss = loss_of(model)
    model.bags.requires_grad_(False)
    loss.backward()
    assert rows(model.bags) == UNTRAINED


def test_a_schedule_leaves_the_module_s_own_rate_for_the_next_optimizer(routed):
    model = Model(ones_table(routed))
    first = hw.optim.TableOptimizer(model)
    first.param_groups[0]["lr"] = 0.0
    loss_of(model).backward()
    first.step()
    assert (model.bags.optimizer.lr, model.state_dict()["bags.learning_rate"]) == (0, 0.5)
    second = hw.optim.TableOptimizer(model)
    loss_of(model).backward()
    second.step()
    assert rows(model.bags) == STEPPED


def state_of(model, optimizers):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizers), strict=True))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes(tmp_path):
    def build():
        model = Model(ones_table("cpu"))
        return model, [torch.optim.AdamW([model.gain]), hw.optim.TableOptimizer(model)]

    saved, (model, optimizers) = build(), build()
    saved[1][1].param_groups[0]["lr"] = 0.25
    dcp.save(state_of(*saved), checkpoint_id=tmp_path)
    dcp.load(state := state_of(model, optimizers), checkpoint_id=tmp_path)
    set_state_dict(model, optimizers, **state)
    loss_of(model).backward()
    optimizers[1].step()
    assert (rows(model.bags), model.bags.learning_rate) == ([1, 0.75, 1, 1, 1], 0.5)


def test_groups_that_were_merged_with_another_optimizer_s_are_refused():
    model = Model(ones_table("cpu"))
    optimizers = [torch.optim.SGD(model.parameters(), 9, momentum=0.9), hw.optim.TableOptimizer(model)]
    state = state_of(model, optimizers)
    with pytest.raises(ValueError, match="one optimizer at a time"):
        set_state_dict(model, optimizers, **state)


@pytest.mark.parametrize("locations", ["device", "cached"])
def test_a_state_dict_without_its_empty_entries_loads(locations):
    """accelerate saves such."""
    saved, bags = (hw.nn.EmbeddingBags([(5, 4)], hw.optim.Adam(), locations=locations) for _ in range(2))
    bags.load_state_dict({name: value for name, value in saved.state_dict().items() if value.numel()})
    assert torch.equal(bags.table_weights()[0], saved.table_weights()[0])


@pytest.mark.parametrize("locations", ["device", "cached"])
def test_from_pretrained_draws_only_the_tables_that_the_checkpoint_lacks(locations, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Recommender(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            tables = {name: hw.nn.EmbeddingBags([(500, 8)], hw.optim.Adam(), locations=locations) for name in "abc"}
            self.tables = nn.ModuleDict(tables)
            self.post_init()

    model = Recommender(transformers.PretrainedConfig())
    whole = model.state_dict()
    part = {name: value for name, value in whole.items() if ".a." in name or (".b." in name and "weights" in name)}
    model.save_pretrained(tmp_path, state_dict=part)
    loaded = Recommender.from_pretrained(tmp_path).bfloat16().tables
    for name in "ab":
        assert torch.equal(loaded[name].table_weights()[0], model.tables[name].table_weights()[0].bfloat16())
    assert loaded["c"].table_weights()[0].float().std().item() == pytest.approx(1, abs=0.1)
    assert (loaded["c"].steps, loaded["c"].table_states()[0][1].count_nonzero()) == (0, 0)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_second_order_term_over_all_parameters_leaves_a_waiting_gradient_as_it_is(is_dropped, routed):
    model = Model(ones_table(routed))
    tables = hw.optim.TableOptimizer(model)
    loss_of(model).backward()
    if is_dropped:
        model.bags.anchor.grad = None
    sum(parameter.square().sum() for parameter in model.parameters()).backward(create_graph=True)
    tables.step()
    assert rows(model.bags) == (UNTRAINED if is_dropped else STEPPED)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("between", [lambda bags: bags.to(bags.anchor.device), copy.copy], ids=["swap", "shallow copy"])
def test_second_order_passes_add_up_after_a_swap_or_a_copy(between, routed):
    bags = ones_table(routed, accumulate=True)

    def backward(scale):
        penalty = bags.anchor.square().sum()
        (bags(*one_lookup(routed)).sum() * scale + penalty).backward(create_graph=True)

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        backward(0.0)
        bags.step()
        backward(0.25)
        between(bags)
        gc.collect()
        backward(0.25)
        backward(0.5)
        bags.step()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    plain = ones_table(routed)
    plain(*one_lookup(routed)).sum().backward()
    assert rows(bags) == rows(plain) != UNTRAINED
