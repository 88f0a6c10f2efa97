"""No way of building, moving, copying or loading a module leaves its state unwritten or stale."""

import copy
import gc
import io
import pickle
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import halfwide as hw
from tests.support.bags import changed, column, one_lookup, ones_table, rows, state_bits
from tests.support.checks import runs_on

ADAM = hw.optim.Adam(0.5, eps=0)
LOCATIONS = pytest.mark.parametrize("locations", ["device", "cached"])


def step(bags, device):
    bags(*one_lookup(device)).sum().backward()


def took_a_first_step(bags, device):
    step(bags, device)
    return rows(bags) == pytest.approx([1, 0.5, 1, 1, 1]) and bags.steps == 1 and bags.faults == 0


@pytest.fixture
def garbage(monkeypatch):
    """What `to_empty` makes is not zero by luck."""
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **arguments: torch.full_like(tensor, 77, **arguments))


def unwritten(way, device, **arguments):
    if way == "init_empty_weights":
        with pytest.importorskip("accelerate").init_empty_weights():
            return hw.nn.EmbeddingBags([(5, 4)], ADAM, **arguments)
    return hw.nn.EmbeddingBags([(5, 4)], ADAM, device="meta" if way == "meta" else device, **arguments)


@LOCATIONS
@pytest.mark.usefixtures("garbage")
@pytest.mark.parametrize("load", ["copy", "assign"])
@pytest.mark.parametrize("way", ["meta", "init_empty_weights", "real"])
def test_loading_only_the_weights_into_an_empty_module(way, load, locations, device):
    bags, saved = unwritten(way, device, locations=locations), ones_table(device, locations=locations).state_dict()
    if load == "copy":
        bags.to_empty(device=device)
    weights = {name: tensor for name, tensor in saved.items() if name.endswith("weights")}
    bags.load_state_dict(weights, strict=False, assign=load == "assign")
    with runs_on("triton" if device == "cuda" else "torch"):  # accelerate's module began on the CPU
        assert took_a_first_step(bags, device)


@pytest.mark.usefixtures("garbage")
@pytest.mark.parametrize("whole", [False, True])
def test_a_loader_that_sets_each_tensor_by_itself(whole, routed):
    bags, trained = unwritten("meta", routed), ones_table(routed, ADAM)
    step(trained, routed)
    saved = copy.deepcopy(trained.state_dict()) if whole else {"weights": torch.ones(20, device=routed)}
    for name, tensor in list(bags.named_buffers()):
        setattr(bags, name, saved[name] if name in saved else torch.empty_like(tensor, device=routed))
    if whole:
        for own in (bags, trained):
            step(own, routed)
        assert not changed(state_bits(bags), state_bits(trained))
    else:
        assert took_a_first_step(bags, routed)


def test_a_learning_rate_outlives_the_meta_device(routed):
    bags = ones_table(routed, hw.optim.SGD(9))
    bags.set_learning_rate(torch.tensor(0.5, device=routed))
    bags.to("meta").to_empty(device=routed).weights.fill_(1)
    assert took_a_first_step(bags, routed)


@LOCATIONS
@pytest.mark.parametrize("way", ["built", "loaded", "assigned", "copied", "cast"])
def test_what_inference_mode_made_trains_outside_it(way, locations, routed):
    bags = ones_table(routed, ADAM, locations=locations)
    with torch.inference_mode():
        if way == "built":
            bags = ones_table(routed, ADAM, locations=locations)
        elif way in ("loaded", "assigned"):
            bags.load_state_dict(copy.deepcopy(bags.state_dict()), assign=way == "assigned")
        else:
            bags = copy.deepcopy(bags) if way == "copied" else bags.half().float()
    bags.set_learning_rate(0.5)
    assert took_a_first_step(bags, routed)


def test_an_assigned_optimizer_brings_its_rate_and_shows_the_present_one(routed):
    bags = ones_table(routed, hw.optim.Adam(9))
    bags.optimizer = hw.optim.Adam(0.1)
    assert "lr=0.1," in repr(bags)
    bags.set_learning_rate(0.5)
    bags.optimizer = replace(bags.optimizer, eps=0)
    assert bags.optimizer == ADAM
    assert took_a_first_step(bags, routed)


@pytest.mark.parametrize("optimizer", [ADAM, None])
def test_data_parallel_is_refused(optimizer):
    with pytest.raises(RuntimeError, match="DataParallel can't replicate"):
        hw.nn.EmbeddingBags([(5, 4)], optimizer)._replicate_for_data_parallel()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("locations", ["host", "cached"])
def test_a_state_dict_that_is_held_stays_up_to_date_and_outlives_its_module(locations, routed):
    bags = ones_table(routed, locations=locations)
    held = bags.state_dict()
    step(bags, routed)
    del bags
    gc.collect()
    saved = through_a_file(held)
    assert type(saved["host_weights"]) is torch.Tensor
    assert (column(saved["host_weights"].view(5, 4)), saved["steps"]) == ([1, 0.5, 1, 1, 1], 1)


def test_a_cached_table_s_buffer_is_read_and_written_like_any_other(routed):
    model = nn.Sequential(ones_table(routed, locations="cached"))
    buffer = dict(model.named_buffers())["0.host_weights"].detach()
    step(model[0], routed)
    assert buffer[4].item() == 0.5
    buffer.mul_(4)
    assert column(model[0](*one_lookup(routed)).detach()) == [2]


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_of_cached_tables_is_that_of_device_tables(use_buffers, routed):
    results = []
    for locations in ("device", "cached"):
        bags = ones_table(routed, locations=locations)
        average = AveragedModel(bags, avg_fn=lambda old, new, count: (old + new) / 2, use_buffers=use_buffers)
        for _ in range(3):
            step(bags, routed)
            average.update_parameters(bags)
            results.append(average(*one_lookup(routed))[0, 0].item())
        bags.load_state_dict(average.module.state_dict())
    assert results == 2 * ([0.5, 0.25, -0.125] if use_buffers else [0.5, 0, -0.5])


@pytest.mark.parametrize(
    "share",
    [lambda bags: nn.Sequential(bags).share_memory(), lambda bags: pickle.loads(ForkingPickler.dumps(bags)), copy.copy],
    ids=["share_memory", "multiprocessing", "shallow copy"],
)
def test_only_tables_with_no_cache_can_be_shared(share):
    with pytest.raises(RuntimeError, match="can't share tables that have a cache"):
        share(ones_table("cpu", locations="cached"))
    bags = ones_table("cpu", ADAM, locations="host")
    other = share(bags)
    assert other is not bags
    assert share is copy.copy or all(
        own.is_shared() for own in bags.buffers() if own.numel() and own is not bags.format
    )
    step(other[0] if isinstance(other, nn.Sequential) else other, "cpu")
    assert (rows(bags)[1], bags.steps) == (pytest.approx(0.5), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("other_stream", [False, True])
def test_a_host_table_that_dies_during_a_capture_is_freed_later(other_stream):
    from halfwide.embedding.host import memory

    doomed = [ones_table("cuda", locations="cached")]
    step(doomed[0], "cuda")
    graph, count, elsewhere = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        count += 1
        with torch.cuda.stream(elsewhere if other_stream else None):
            doomed.clear()
            gc.collect()
    graph.replay()
    assert (count, len(memory._unused)) == (1, 1)
    ones_table("cuda", locations="host")
    assert not memory._unused


@pytest.mark.usefixtures("garbage")
@pytest.mark.parametrize("locations", ["device", "host"])
@pytest.mark.parametrize("kind", [hw.optim.Adagrad, hw.optim.RowwiseAdagrad])
@pytest.mark.parametrize("way", ["built", "reset", "meta"])
def test_adagrad_starts_from_its_initial_accumulator(way, kind, locations, device):
    optimizer = kind(1.0, eps=0, initial_accumulator_value=3)
    bags = hw.nn.EmbeddingBags([(5, 4)], optimizer, locations=locations, device="meta" if way == "meta" else device)
    if way == "reset":
        step(bags, device)
        bags.reset_parameters()
    elif way == "meta":
        bags.to_empty(device=device)
    bags.table_weights()[0].fill_(1)
    with runs_on("triton" if device == "cuda" else "torch"):
        step(bags, device)
    assert rows(bags) == pytest.approx([1, 0.5, 1, 1, 1])  # 1 - 1 / sqrt(3 + 1)
