"""The recipes of docs/frameworks.md, on plain torch modules in the shape of each framework's, against float64."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.support.checks import rand
from tests.support.manual import run_examples
from tests.support.ranks import run_on_two

PAGE = "docs/frameworks.md"
VOCABULARY, HIDDEN, TOKENS = 24, 16, 6
GRADIENT_BOUND = 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_prime_rl(softcap):
    head = torch.nn.Linear(HIDDEN, VOCABULARY, bias=False, dtype=torch.bfloat16)
    if softcap:
        head.softcap = softcap
    hidden = rand(2, TOKENS, HIDDEN)
    labels = torch.randint(VOCABULARY, (2, TOKENS))
    temperature = torch.rand(2, TOKENS) + 0.5
    with hw.trace() as calls:
        output = run_examples(PAGE)["fused_output_forward"](head, hidden, labels, temperature=temperature)
    output["logprobs"].sum().backward()

    weight = head.weight.detach().double().requires_grad_()
    logits = hidden.double() @ weight.T
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    exact = torch.distributions.Categorical(logits=logits / temperature[..., None])
    exact.log_prob(labels).sum().backward()
    assert "logprobs" in {call.op for call in calls}
    assert relative_error(output["logprobs"], exact.log_prob(labels)) < 1e-5
    assert relative_error(output["entropy"], exact.entropy()) < 1e-5
    assert relative_error(head.weight.grad, weight.grad) < GRADIENT_BOUND


class Decoder(torch.nn.Module):
    """torchtitan's, when it skips its head. The norm changes nothing, so that float64 gets the same hidden states."""

    def __init__(self):
        super().__init__()
        self.tok_embeddings = torch.nn.Embedding(VOCABULARY, HIDDEN)
        self.norm = torch.nn.Identity()
        self.lm_head = torch.nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.norm(self.tok_embeddings(tokens))


def train_as_torchtitan(is_tensor_parallel, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = Decoder().bfloat16()
    exact = {name: value.detach().double().requires_grad_() for name, value in model.named_parameters()}
    mesh = init_device_mesh("cpu", (2,))
    if is_tensor_parallel:
        embedding = RowwiseParallel(input_layouts=Replicate(), use_local_output=False)
        parallelize_module(model, mesh, {"tok_embeddings": embedding})
        sharded = parallelize_module(model.lm_head, mesh, ColwiseParallel())
        model.lm_head = torch.nn.Linear(HIDDEN, VOCABULARY, bias=False)  # torchtitan's has no hooks
        model.lm_head.weight = sharded.weight
    else:
        fully_shard([model.norm, model.lm_head], mesh=mesh, reshard_after_forward=False)
        fully_shard(model, mesh=mesh)
    loss_function = run_examples(PAGE)["FusedLoss"]()
    loss_function.set_lm_head(model.lm_head)

    replicas = 1 if is_tensor_parallel else 2
    mine = dist.get_rank() % replicas
    for _ in range(2):
        tokens, labels = torch.randint(VOCABULARY, (2, replicas, TOKENS))
        with hw.trace() as calls:
            loss, _ = loss_function(model(tokens[mine]), labels[mine], TOKENS)
        loss.backward()
        logits = exact["tok_embeddings.weight"][tokens] @ exact["lm_head.weight"].T
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        losses.mean().backward()
        assert "logprobs" in {call.op for call in calls}
        assert relative_error(loss, losses[mine].mean()) < 1e-5
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad.full_tensor(), exact[name].grad) < GRADIENT_BOUND


def _nothing():
    pass


def test_torchtitan(tmp_path):
    scenarios = {"FSDP2": functools.partial(train_as_torchtitan, False)}
    scenarios["tensor parallel"] = functools.partial(train_as_torchtitan, True)
    check = run_on_two(_nothing, scenarios, tmp_path)
    for name in scenarios:
        check(name)
