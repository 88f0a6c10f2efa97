"""One step of a real trainer on two gloo ranks, beside an unsharded model with a float64 head."""

import importlib
import os

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

import halfwide as hw
from tests.integrations.transformers.exact import exact_head, last_norm, tasks_of, with_values
from tests.support.fp32_head import gradients


def pass_for_gpus():
    """transformers and accelerate offer DeepSpeed and tensor parallelism only to ranks that have a GPU."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", ACCELERATE_TORCH_DEVICE="cpu")
    importlib.import_module("transformers.training_args").is_torch_bf16_gpu_available = lambda: True
    PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_GPU)


def train_beside(trainer, reference):
    """Train, and check the log-probs of each fused call. Gives the reference's gradients for this rank's batch.

    In the first step, the trainer's own reference model or adapter is a copy of the policy.
    Sharded layers may round otherwise, so the reference's head is given the hidden states that reached ours.
    """
    exact_head(reference)
    temperature = getattr(trainer, "temperature", 1.0)
    hidden = []
    scored = []
    upstream = []

    def repeat(module, args, inputs, output):
        with with_values(reference, hidden[-1]):
            logits = reference(input_ids=inputs["input_ids"], attention_mask=inputs.get("attention_mask")).logits
        labels = inputs["labels"][:, 1:]
        wanted = (logits[:, :-1] / temperature).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        wanted = wanted * (labels != -100)
        torch.testing.assert_close(output.log_probs.double(), wanted, rtol=1e-5, atol=1e-5)
        scored.append(wanted)
        if output.log_probs.requires_grad:
            output.log_probs.register_hook(lambda grad: upstream.append((wanted, grad.double())))

    def repeat_this_call(model, args, kwargs):
        """A forward hook that stayed would keep `generate` from drawing with `hw.sample`."""
        if kwargs.get("fused_lm_head"):
            hook = model.register_forward_hook(lambda *given: hook.remove() or repeat(*given), with_kwargs=True)

    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        model = getattr(model, "module", model)  # inside DeepSpeed's engine
        last_norm(model).register_forward_hook(lambda *given: hidden.append(given[-1].detach()))
        model.register_forward_pre_hook(repeat_this_call, with_kwargs=True)
    with hw.trace() as calls:
        trainer.train()
    generates = hasattr(trainer, "reward_funcs")
    assert tasks_of(calls).count("statistics") == len(scored) == 1 + bool(getattr(trainer, "beta", 0))
    assert ("sample" in tasks_of(calls)) == generates
    ((wanted, grad),) = upstream
    wanted.backward(grad)
    return gradients(reference)
