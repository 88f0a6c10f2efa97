"""Small runs of TRL's trainers, and a reference that scores the model's own full logits."""

import contextlib
import importlib
import types
from unittest import mock

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.fp32_head import VOCABULARY, widen_head

WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
TRAINERS = "SFT", "DPO", "KTO", "GRPO", "RLOO"
COMPLETION_LENGTH = 6


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def dataset(name):
    from datasets import Dataset

    generator = torch.Generator().manual_seed(0)

    def texts():
        rows = (torch.randint(3, VOCABULARY, (3 + row % 4,), generator=generator) for row in range(24))
        return ["".join(f" {WORDS[index]}" for index in row) for row in rows]

    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "KTO": ["completion"]}
    columns = columns.get("DPO" if name == "Reward" else name, [])
    labels = {"label": [True, False] * 12} if name == "KTO" else {}
    return Dataset.from_dict({column: texts() for column in ["prompt", *columns]} | labels)


def reward(completion_ids, **_):
    return [sum(ids) / len(ids) / VOCABULARY for ids in completion_ids]


def build(name, model, folder, peft_config=None, data=None, rewards=reward, **settings):
    """SGD, since Adam turns the rounding noise in a small gradient into a full step."""
    import trl

    model.save_pretrained(folder / "model")  # where the trainers load their reference model from
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # only the first rank writes
    model.config._name_or_path = model.name_or_path = str(folder / "model")
    common = {"max_steps": 3, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.02, "bf16": True}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    online = name in ("GRPO", "RLOO")
    sampling = {"num_generations": 4, "max_completion_length": COMPLETION_LENGTH, "temperature": 0.7, "beta": 0.1}
    args = getattr(trl, f"{name}Config")(
        str(folder / "run"), **(common | quiet | (sampling if online else {}) | settings)
    )
    torch.manual_seed(1)
    return getattr(trl, f"{name}Trainer")(
        model,
        args=args,
        train_dataset=dataset(name) if data is None else data,
        processing_class=tokenizer(),
        peft_config=peft_config,
        **({"reward_funcs": rewards} if online else {}),
    )


def add_reference_head(model, temperature=1.0, outputs=(), cast_lm_head_to_fp32=False):
    from trl.trainer.utils import FusedCausalLMOutput

    stock = widen_head(model).forward

    def forward(self, *args, fused_lm_head=False, labels=None, **kwargs):
        if not fused_lm_head:
            return stock(*args, **kwargs)
        z, labels = stock(*args, **kwargs).logits[:, :-1] / temperature, labels[:, 1:]
        logp = z.log_softmax(-1)
        kept = labels != -100
        fields = {
            "log_probs": logp.gather(-1, labels.clamp(min=0)[..., None])[..., 0],
            "entropy": -(logp.exp() * logp).sum(-1),
            "log_sum_sq_probs": (2 * logp).logsumexp(-1).detach(),
            "mean_logits": z.mean(-1).detach(),
            "is_top1": z.argmax(-1) == labels,
        }
        fields = {name: value * kept for name, value in fields.items()}
        return FusedCausalLMOutput(loss=-fields["log_probs"].sum() / kept.sum(), label_mask=kept, **fields)

    forward.__wrapped__ = type(model).forward
    model.forward = types.MethodType(forward, model)


@contextlib.contextmanager
def reference_heads(name):
    module = importlib.import_module(f"trl.trainer.{name.lower()}_trainer")
    with mock.patch.multiple(module, add_fused_lm_head=add_reference_head, BaseTunerLayer=type(None)):
        yield


def train(trainer, samples=()):
    """Each step's metrics, each weight's change, and what was generated.

    The trainer is given `samples` in place of its own, as one draw that falls otherwise would part two runs for good.
    """
    model = trainer.model
    drawn = []
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    stock = model.generate

    def generate(*args, **kwargs):
        drawn.append(stock(*args, **kwargs))
        return samples[len(drawn) - 1] if samples else drawn[-1]

    with mock.patch.object(model, "generate", generate):
        trainer.train()
    after = {name: p.full_tensor() if hasattr(p, "full_tensor") else p for name, p in model.named_parameters()}
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return steps, {name: after[name].detach() - start for name, start in before.items()}, drawn


class Int8Head(torch.nn.Module):
    """Weight-only quantisation, with a scale for each row."""

    def __init__(self, layer):
        super().__init__()
        self.register_buffer("scales", layer.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.register_buffer("weight", (layer.weight.detach().float() / self.scales).round().clamp(-127, 127).char())
        self.bias = layer.bias

    def forward(self, hidden):
        return torch.nn.functional.linear(hidden, self.weight * self.scales, self.bias)


def quantised(model):
    model.lm_head = Int8Head(model.lm_head)
    return model
