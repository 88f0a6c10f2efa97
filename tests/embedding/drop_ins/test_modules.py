"""The drop-ins as modules: building, the `weight` attribute, saving, copying, moving and torch's training tools."""

import copy
import inspect
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import halfwide as hw
from tests.support.bags import changed, state_bits
from tests.support.checks import runs_on
from tests.support.ranks import joined

SAMPLE = Path(__file__).parents[2] / "data" / "drop-in-v1.pt"
ADAM = hw.optim.Adam(0.25)
INDICES = torch.tensor([[0, 4, 4], [2, 1, 0]])

each_class = pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
each_optimizer = pytest.mark.parametrize("optimizer", [None, ADAM], ids=["ordinary", "fused"])


class Doubled(hw.nn.Embedding):
    def forward(self, indices):
        return 2 * super().forward(indices)


def train(module):
    module(INDICES.to(module.weight.device)).float().square().sum().backward()


@each_class
@each_optimizer
def test_it_is_built_as_torchs_module_is(name, optimizer):
    built = []
    for library, more in ((nn, {}), (hw.nn, {"optimizer": optimizer})):
        torch.manual_seed(1)
        module = getattr(library, name)(50, 4, padding_idx=-1, dtype=torch.bfloat16, **more)
        built.append((module.weight.detach(), module.padding_idx, torch.get_rng_state()))
    torch.testing.assert_close(*built, rtol=0, atol=0)
    assert isinstance(module, getattr(nn, name))
    assert repr(module).startswith(f"{name}(50, 4, ")

    table, before = torch.ones(5, 4), torch.get_rng_state()
    frozen = type(module).from_pretrained(table, padding_idx=0, optimizer=optimizer)
    assert torch.equal(torch.get_rng_state(), before)
    assert frozen.weight.data_ptr() == table.data_ptr()
    assert table.all()
    assert not frozen(INDICES).requires_grad


@each_class
@pytest.mark.parametrize("method", ["__init__", "from_pretrained", "forward"])
def test_the_arguments_are_torchs(name, method):
    ours, theirs = (inspect.signature(getattr(getattr(own, name), method)).parameters.values() for own in (hw.nn, nn))
    positional = [(own.name, own.default) for own in ours if own.kind != own.KEYWORD_ONLY]
    assert positional == [(own.name, own.default) for own in theirs]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hw.nn.Embedding(5, 4, padding_idx=-6), ValueError, "padding_idx"),
        (lambda: hw.nn.Embedding(5, 4, _weight=torch.ones(4, 5)), ValueError, "_weight"),
        (lambda: hw.nn.Embedding(5, 4, optimizer=torch.optim.SGD), TypeError, "optimizer must be"),
        (lambda: hw.nn.Embedding(5, 4097, optimizer=ADAM), ValueError, "fused optimizer: embedding_dim is 4097"),
        (lambda: hw.nn.Embedding(5, 4, optimizer=ADAM).double()(INDICES), TypeError, "fused optimizer: .*float64"),
        (lambda: setattr(hw.nn.Embedding(5, 4), "optimizer", ADAM), ValueError, "constructor"),
        (lambda: hw.nn.Embedding(5, 4)(INDICES.float()), TypeError, "input must be int32"),
        (lambda: hw.nn.Embedding(5, 4)(INDICES.to("meta")), ValueError, "input is on meta"),
        (lambda: hw.nn.Embedding(5, 4).__prepare_scriptable__(), NotImplementedError, "torch.jit.script"),
        (lambda: hw.nn.EmbeddingBag(5, 4, mode="min"), ValueError, "mode"),
        (lambda: hw.nn.EmbeddingBag(5, 4, mode="max", sparse=True), ValueError, "max.*sparse"),
        (lambda: hw.nn.EmbeddingBag(5, 4)(INDICES, INDICES[0]), ValueError, "offsets must be None"),
        (lambda: hw.nn.EmbeddingBag(5, 4)(INDICES[0]), ValueError, "offsets must be given"),
        (lambda: hw.nn.EmbeddingBag(5, 4)(INDICES[0], INDICES[0, :0]), ValueError, "no bag"),
        (lambda: hw.nn.EmbeddingBag(5, 4)(INDICES, None, INDICES.float()), NotImplementedError, "mode='sum'"),
        (lambda: hw.nn.EmbeddingBag(5, 4, mode="sum")(INDICES, None, torch.ones(3, 2)), ValueError, "input's shape"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_ordinary_weight_may_be_tied_replaced_and_transformed():
    gradients = []
    for library in (nn, hw.nn):
        torch.manual_seed(0)
        embedding, head = library.Embedding(2, 3), nn.Linear(4, 5, bias=False)
        embedding.weight = head.weight
        head(embedding(INDICES)).sum().backward()

        def loss(weight, embedding=embedding):
            return torch.func.functional_call(embedding, {"weight": weight}, INDICES).square().sum()

        with hw.trace() as calls:
            gradients.append((head.weight.grad, torch.func.grad(loss)(torch.randn(5, 4))))
    torch.testing.assert_close(*gradients)
    assert "torch.func" in calls[0].refused["triton"]
    assert not list(embedding.buffers())


@pytest.mark.parametrize("sparse", [False, True])
def test_ddp_takes_an_ordinary_weight(sparse, tmp_path):
    ours = hw.nn.EmbeddingBag(5, 4, sparse=sparse)
    theirs = nn.EmbeddingBag.from_pretrained(ours.weight.detach().double(), freeze=False)
    with joined(tmp_path), runs_on("torch"):
        for module in (nn.parallel.DistributedDataParallel(ours), theirs):
            module(INDICES).sum().backward()
    torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.float())


def test_a_fused_weight_takes_the_idioms_of_a_parameter():
    embedding = hw.nn.Embedding(5, 4, optimizer=hw.optim.SGD(0.25))
    embedding.weight.data = torch.zeros(5, 4)
    assert not embedding(INDICES).any()
    nn.init.ones_(embedding.weight)
    with torch.no_grad():
        embedding.weight *= 2
    embedding.weight.requires_grad = False
    assert not embedding(INDICES).requires_grad
    embedding.weight.requires_grad_()
    train(embedding)
    assert copy.deepcopy(embedding.weight)[:, 0].tolist() == [0, 1, 1, 2, 0]


def test_a_fused_weight_is_not_tied():
    embedding, head = hw.nn.Embedding(5, 4, optimizer=ADAM), nn.Linear(4, 5)
    before = state_bits(embedding)
    with pytest.raises(TypeError, match="can't be tied"):
        embedding.weight = head.weight
    with pytest.raises(TypeError, match="cannot assign"):
        head.weight = embedding.weight
    with pytest.raises(TypeError, match="parametrized"):
        nn.utils.parametrizations.weight_norm(copy.deepcopy(embedding))
    with pytest.raises(RuntimeError, match="only lookups can train"):
        nn.functional.linear(embedding(INDICES), embedding.weight).sum().backward()
    assert not changed(before, state_bits(embedding))


@each_class
@each_optimizer
@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_load_both_ways(name, optimizer, assign):
    theirs, other = (nn.Sequential(getattr(nn, name)(5, 4)) for _ in range(2))
    ours = nn.Sequential(getattr(hw.nn, name)(5, 4, device="meta" if assign else "cpu", optimizer=optimizer))
    ours.load_state_dict(theirs.state_dict(keep_vars=True), assign=assign)
    torch.testing.assert_close(ours(INDICES), theirs(INDICES))
    train(ours[0])
    assert not other.load_state_dict(ours.state_dict(), strict=optimizer is None).missing_keys
    assert torch.equal(other[0].weight, ours[0].weight)


def test_version_1_resumes_and_a_part_of_it_is_refused():
    sample = torch.load(SAMPLE)
    bags = hw.nn.EmbeddingBag(5, 4, padding_idx=1, dtype=torch.float16, optimizer=hw.optim.Adam())
    with pytest.raises(RuntimeError, match=r"Missing key.*second_moment"):
        bags.load_state_dict({name: own for name, own in sample["saved"].items() if name != "second_moment"})
    bags.load_state_dict(sample["saved"])
    train(bags)
    assert torch.equal(bags.weight, sample["a step later"]["weight"])
    torch.testing.assert_close(dict(bags.state_dict()), sample["a step later"])
    bags.reset_parameters()
    assert not any(state.any() for state in (bags.first_moment, bags.second_moment, bags.steps, bags.weight[1]))


@each_optimizer
def test_copies_of_a_subclass_train_alone_and_follow_a_move(optimizer, routed):
    original = Doubled(5, 4, optimizer=optimizer)
    file = io.BytesIO()
    torch.save(original, file)
    copies = copy.deepcopy(original), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for module in (*copies, original):
        assert type(module) is type(original)
        assert module.to(routed, torch.bfloat16)(INDICES.to(routed)).dtype == torch.bfloat16
        assert torch.equal(module(INDICES.to(routed)), 2 * original.weight.to(routed, torch.bfloat16)[INDICES])
        train(module)
        torch.optim.SGD(module.parameters(), 0.5).step()
    assert not any(changed(state_bits(original), state_bits(module)) for module in copies)


def test_a_table_optimizer_with_a_scaler_clipping_and_accumulation(device):
    def make(library, **more):
        torch.manual_seed(0)
        bags = (library.EmbeddingBag(5, 4, mode=mode, padding_idx=1, **more) for mode in ("mean", "max"))
        return nn.ModuleList([library.Embedding(5, 4, padding_idx=1, **more), *bags]).to(device)

    theirs, ours = make(nn).double(), make(hw.nn, optimizer=hw.optim.Adagrad(0.5))
    optimizers = torch.optim.Adagrad(theirs.parameters(), 0.5, eps=1e-8), hw.optim.TableOptimizer(ours)
    with runs_on("triton" if device == "cuda" else "torch"):
        for model, optimizer in zip((theirs, ours), optimizers, strict=True):
            scaler = torch.amp.GradScaler(device)
            for factor in (1.0, torch.inf, 3.0):
                for indices in (INDICES.to(device), INDICES.t().to(device)):
                    scaler.scale(factor * sum(module(indices).sin().sum() for module in model)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                model.zero_grad()
    torch.testing.assert_close([own.weight for own in ours], [own.weight.float() for own in theirs])
    assert [int(own.steps) for own in ours] == [2, 2, 2]


def test_explaining_a_call_renormalizes_nothing():
    embedding = hw.nn.Embedding(5, 4, max_norm=0.1, optimizer=ADAM)
    before = state_bits(embedding)
    with hw.options(target="sm_90"):
        assert hw.explain(embedding, INDICES).route == "triton"
    assert not changed(before, state_bits(embedding))


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_fused_weight_is_refused(method):
    with pytest.raises(RuntimeError, match="this hook would never run"):
        getattr(hw.nn.Embedding(5, 4, optimizer=hw.optim.SGD()).weight, method)(print)


def test_a_fused_adagrad_starts_from_its_initial_accumulator():
    module = hw.nn.Embedding(5, 4, optimizer=hw.optim.Adagrad(initial_accumulator_value=3))
    assert module.first_moment.unique().tolist() == [3]
