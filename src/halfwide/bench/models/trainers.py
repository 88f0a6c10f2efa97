"""`halfwide bench trainers`: steps of TRL's own trainers, with `use_fp32_logprobs` and without.

Each turn builds a trainer on a copy of one model, and calls its `train`. The first step is checked and warms up, and
the others are timed. Every step sees the same rows, so that no later one meets a new shape.
"""

import contextlib
import copy
import functools
import gc
import importlib
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench.models import qwen, rows
from halfwide.bench.progress import Track, measured, skip, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, installed_version
from halfwide.integrations import HostChangedError
from halfwide.integrations.trl import restore_trl, use_fp32_logprobs
from halfwide.testing import judging

STOCK = "TRL"

QWEN3_0_6B = qwen.QWEN3_1_7B | {"hidden_size": 1024, "intermediate_size": 3072}

_PACKAGES = ("transformers", "trl", "peft", "datasets")
_WORDS = ("<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, 256)))  # prompts use only these
_TIMED_STEPS = 4  # in each turn
_CHECKED_TOKENS = 256
# On the largest error of a log-prob, and on the relative L2 error of the gradient, which is rounded to BF16 twice.
_BOUNDS = {"log-probs": 2e-4, "hidden states' gradient": 2**-7}


class Recipe(NamedTuple):
    description: str
    build: Callable[[Any, dict[str, Any]], Any]  # a trainer, from a model and the settings that all trainers share


def _tokenizer() -> Any:
    from transformers import PreTrainedTokenizerFast

    tokenizers = importlib.import_module("tokenizers")
    vocabulary = {word: index for index, word in enumerate(_WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def _random_rows(count: int, longest: int, vocabulary: int) -> list[list[int]]:
    """Rows of ids, whose lengths fall evenly from `longest` towards half of that."""
    generator = torch.Generator().manual_seed(0)
    lengths = [longest - index * longest // (2 * count) for index in range(count)]
    return [torch.randint(3, vocabulary, (length,), generator=generator).tolist() for length in lengths]


def _dataset(**columns: list[Any]) -> Any:
    return importlib.import_module("datasets").Dataset.from_dict(columns)


def _share_of_even_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [statistics.fmean(token % 2 == 0 for token in ids) for ids in completion_ids]


def _grpo(shrunk: bool) -> Recipe:
    prompts = 2 if shrunk else 8
    generations = 8
    prompt_length = 8 if shrunk else 128
    completion_length = 4 if shrunk else 32
    microbatches = 2

    def build(model: Any, shared: dict[str, Any]) -> Any:
        trl = importlib.import_module("trl")
        texts = [" ".join(_WORDS[token] for token in ids) for ids in _random_rows(prompts, prompt_length, len(_WORDS))]
        args = trl.GRPOConfig(
            num_generations=generations,
            max_completion_length=completion_length,
            per_device_train_batch_size=prompts * generations // microbatches,
            gradient_accumulation_steps=microbatches,
            **shared,
        )
        return trl.GRPOTrainer(
            model,
            reward_funcs=_share_of_even_ids,
            args=args,
            train_dataset=_dataset(prompt=texts),
            processing_class=_tokenizer(),
        )

    description = (
        f"`generate` draws {generations} completions of {completion_length} tokens for each of {prompts} prompts of up "
        f"to {prompt_length}. Then all weights train on them in {microbatches} microbatches, checkpointed."
    )
    return Recipe(description, build)


def _sft(shrunk: bool, checkpointed: bool) -> Recipe:
    sequences = 8
    length = 16 if shrunk else 1024
    rank = 16

    def build(model: Any, shared: dict[str, Any]) -> Any:
        trl = importlib.import_module("trl")
        peft = importlib.import_module("peft")
        args = trl.SFTConfig(per_device_train_batch_size=sequences, gradient_checkpointing=checkpointed, **shared)
        return trl.SFTTrainer(
            model,
            args=args,
            train_dataset=_dataset(input_ids=_random_rows(sequences, length, model.config.vocab_size)),
            processing_class=_tokenizer(),
            peft_config=peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"),
        )

    description = (
        f"A LoRA of rank {rank} on each linear layer but the head trains on {sequences} sequences of up to {length} "
        f"tokens, {'checkpointed' if checkpointed else 'with no checkpointing'}."
    )
    return Recipe(description, build)


WORKLOADS: dict[str, Callable[[bool], Recipe]] = {
    "GRPO": _grpo,
    "SFT with a LoRA": functools.partial(_sft, checkpointed=True),
    "SFT with a LoRA, no checkpointing": functools.partial(_sft, checkpointed=False),
}


class _HeadCheck:
    """Compares the head in a trainer's first microbatch with float64, from the hidden states that it was given."""

    def __init__(self, trained: Any, model: Any) -> None:
        """`trained` is what the trainer calls: the model, or PEFT's wrapper around it."""
        self.weight: Tensor = model.lm_head.weight
        self.seen: dict[str, Tensor] = {}
        self.hooks = [
            model.model.norm.register_forward_hook(self._keep_hidden),
            trained.register_forward_pre_hook(self._watch_results, with_kwargs=True),
        ]

    def _watch_results(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Only now, since with a forward hook on the model `generate` would not draw with `hw.sample`."""
        if kwargs.get("fused_lm_head") and torch.is_grad_enabled():
            self.hooks.append(model.register_forward_hook(self._keep_results, with_kwargs=True))

    def _keep_hidden(self, norm: Any, args: Any, hidden: Tensor) -> None:
        self.seen["hidden"] = hidden

    def _keep_results(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        self.seen |= {"targets": kwargs["labels"][:, 1:], "logprobs": output.log_probs}
        self.seen["hidden"].retain_grad()
        output.log_probs.retain_grad()
        for hook in self.hooks:
            hook.remove()

    @torch.no_grad()
    def errors(self) -> rows.Errors:
        """Call it once, after backward and before the weights change."""
        seen, self.seen = self.seen, {}
        scored = (seen["targets"] != -100).nonzero()
        # These positions are valid for the hidden states too, which have one more in each sequence.
        places = scored[:: max(1, len(scored) // _CHECKED_TOKENS)].unbind(1)
        hidden_grad, logprobs_grad = seen["hidden"].grad, seen["logprobs"].grad
        assert hidden_grad is not None
        assert logprobs_grad is not None
        weight = self.weight.double()
        targets = seen["targets"][places]
        all_logprobs = (seen["hidden"][places].double() @ weight.T).log_softmax(1)
        logprobs = all_logprobs.gather(1, targets[:, None])[:, 0]
        gradient = (weight[targets] - all_logprobs.exp() @ weight) * logprobs_grad[places][:, None]
        return {
            "log-probs": float((seen["logprobs"][places] - logprobs).abs().max()),
            "hidden states' gradient": judging.relative_error(hidden_grad[places], gradient),
        }


class _Turn:
    """What is measured in one call of `train`. Its methods are those of a `TrainerCallback`."""

    def __init__(self, check: _HeadCheck, device: torch.device) -> None:
        self.check = check
        self.device = device
        self.tracing = contextlib.ExitStack()
        self.calls: list[hw.Call] = []
        self.errors: rows.Errors = {}
        self.microseconds: list[float] = []
        self.peak_bytes: list[int] = []
        self.started = 0.0
        self.others_bytes = 0  # allocated, but no part of this trainer

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.calls = self.tracing.enter_context(hw.trace())
        if self.device.type == "cuda":
            states = [value for of_weight in optimizer.state.values() for value in of_weight.values()]
            held = rows.bytes_of(model, [value for value in states if isinstance(value, Tensor) and value.is_cuda])
            torch.cuda.synchronize(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
            self.others_bytes = torch.cuda.memory_allocated(self.device) - held
        self.started = time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.tracing.close()
            self.errors = self.check.errors()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            gc.collect()  # or else a full collection of the earlier turns would land in some timed step
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.microseconds.append((time.perf_counter() - self.started) * 1e6)
        if self.device.type == "cuda":
            self.peak_bytes.append(torch.cuda.max_memory_allocated(self.device) - self.others_bytes)


def _take_turn(recipe: Recipe, base: Any, shrunk: bool, folder: str) -> _Turn:
    from transformers import PrinterCallback, TrainerCallback

    device = base.device
    shared = {
        "output_dir": folder,
        "max_steps": 1 + (1 if shrunk else _TIMED_STEPS),
        "use_cpu": device.type != "cuda",
        "bf16": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    model = copy.deepcopy(base)
    trainer = recipe.build(model, shared)
    turn = _Turn(_HeadCheck(trainer.model, model), device)
    callback = TrainerCallback()
    for event in ("on_step_begin", "on_pre_optimizer_step", "on_step_end"):
        setattr(callback, event, getattr(turn, event))
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(callback)
    with turn.tracing:
        trainer.train()
    del turn.check  # it holds the head's weight
    return turn


def _summary(turns: list[_Turn]) -> Row:
    steps = [spent for turn in turns for spent in turn.microseconds]
    return {
        "microseconds": statistics.median(steps),
        "steps_microseconds": steps,
        "peak_bytes": max((peak for turn in turns for peak in turn.peak_bytes), default=None),
        "errors": {of: judging.worst(turn.errors[of] for turn in turns) for of in _BOUNDS},
        "routes": rows.routes_of(turns[0].calls),
        "schedules": sorted({call.schedule for call in turns[0].calls if call.schedule}),
    }


def measure(name: str, device: torch.device, shrunk: bool) -> Row:
    """One workload's row. TRL is its own again afterwards."""
    recipe = WORKLOADS[name](shrunk)
    base = qwen.build(QWEN3_0_6B, shrunk, device)
    for config in (base.config, base.generation_config):
        config.use_cache = True
        config.pad_token_id, config.bos_token_id, config.eos_token_id = range(3)
    turns: dict[str, list[_Turn]] = {OURS: [], STOCK: []}
    for variant in (OURS, STOCK) if shrunk else (OURS, STOCK, STOCK, OURS):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(restore_trl)
            if variant == OURS:
                use_fp32_logprobs()
            turns[variant].append(_take_turn(recipe, base, shrunk, folder))
    description = f"{qwen.describe('Qwen3-0.6B', base, shrunk)}, in BF16. {recipe.description}"
    return rows.make(name, description, {variant: _summary(own) for variant, own in turns.items()}, _BOUNDS)


@contextlib.contextmanager
def _quiet_on_one_device() -> Iterator[None]:
    """A trainer would draw progress bars, report its use to the Hub, and refuse to run where it sees several GPUs."""
    datasets = importlib.import_module("datasets")
    with contextlib.ExitStack() as stack:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True))
        one_gpu = property(lambda args: 0 if args.use_cpu else 1)
        stack.enter_context(mock.patch("transformers.TrainingArguments.n_gpu", one_gpu))
        yield


def _why_not() -> str | None:
    """Why the trainers can't run here, if they can't."""
    if not all(importlib.util.find_spec(package) for package in _PACKAGES):
        return "it needs pip install trl peft"
    try:
        use_fp32_logprobs()
    except (ImportError, HostChangedError) as error:
        return str(error)
    restore_trl()
    return None


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "trainers" section. Workloads that can't run here are added to `skipped`."""
    found: list[Row] = []
    reason = _why_not()
    for name in track(WORKLOADS, "Trainers"):
        if reason is not None:
            skip(name, reason, skipped)
            continue
        with _quiet_on_one_device(), unless_out_of_memory(name, skipped):
            found.append(measured(measure(name, device, small or device.type != "cuda")))
    gc.collect()  # a trainer holds its model in a cycle, and the next suite needs the memory
    torch.cuda.empty_cache()
    return {package: installed_version(package) for package in _PACKAGES} | {"rows": found}
