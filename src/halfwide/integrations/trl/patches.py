"""The names of TRL's that `use_fp32_logprobs` replaces, and putting them back."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from halfwide.integrations.dependencies import TRANSFORMERS, TRL
from halfwide.integrations.transformers.head import is_fp32, promises_of, score_of, use_fp32_head, why_not_fp32
from halfwide.integrations.trl.head import KERNEL, Kernel, Settings, add_head, log
from halfwide.integrations.trl.statistics import OUTPUTS, KernelCall

_ADD = "add_fused_lm_head"
_ADD_TAKES = ("model", "temperature", "cast_lm_head_to_fp32", "outputs")
_TRAINERS = ("sft", "dpo", "kto", "grpo", "rloo")
_COMPARED = ("model", "teacher_model", "ref_model")  # the attributes in which a trainer keeps its models
_REWARDING = ("model", "reward_funcs")  # those in which it may keep one reward model, or a list with some
_LAST_OF_KERNEL = ("outputs", "score_ids", "vocab_size")  # its last argument in 1.16, from 1.17, and from 1.21

_replaced: list[tuple[Any, str, Any]] = []  # owner, name, TRL's own value


class _NoLayer:
    """Takes the place of the class by which the trainers refuse an adapter on the head."""


def _hash_module(stock: Callable[..., str], module: torch.nn.Module) -> str:
    """Keys the cache of precomputed reference log-probs, which must not serve those from rounded logits."""
    return f"{stock(module)}-fp32-logits"


def _fp32_engine(stock: Callable[..., Any], *args: Any, hf_overrides: Any = None, **kwargs: Any) -> Any:
    return stock(*args, hf_overrides={"head_dtype": "float32", **(hf_overrides or {})}, **kwargs)


def _model_in(value: Any) -> Any:
    """The transformers model itself, inside any wrappers of PEFT's, DeepSpeed's or torch's, or None."""
    kind = TRANSFORMERS.find("modeling_utils", "PreTrainedModel")
    modules = value.modules() if isinstance(value, torch.nn.Module) else ()
    return next((module for module in modules if isinstance(module, kind)), None)


@functools.cache
def _say_once(model_name: str, reason: str) -> None:
    log.warning("%s keeps its own logits, because %s", model_name, reason)


def _widen(model: Any, head: torch.nn.Module, promises: set[str]) -> None:
    """A head that `use_fp32_head` would refuse works in TRL, so it is left as it is."""
    if reason := why_not_fp32(head):
        _say_once(type(model).__name__, reason)
    else:
        use_fp32_head(model, **dict.fromkeys(promises, True))


def _widen_rewards(value: Any) -> None:
    """Give FP32 scores to a reward model, or to each one in a list of reward functions."""
    for model in map(_model_in, value if isinstance(value, list) else [value]):
        if model is None or model.get_output_embeddings() is not None:
            continue
        if (head := score_of(model)) is None:
            _say_once(type(model).__name__, "it has no linear layer named score or classifier")
        elif not is_fp32(head):
            _widen(model, head, set())


def _match_heads(trainer: Any) -> None:
    """Give all the models that a trainer compares an FP32 head, once one of them has it.

    GKD and its like call the student and the teacher for their logits. Were only one head FP32, the other's rounding
    would be a difference to learn.
    """
    stored = [value for name in _COMPARED if isinstance(value := vars(trainer).get(name), torch.nn.Module)]
    if len(stored) < 2:
        return
    models = [_model_in(value) for value in stored]
    heads = [None if model is None else model.get_output_embeddings() for model in models]
    fp32_head = next((head for head in heads if head is not None and is_fp32(head)), None)
    for model, head in zip(models, heads, strict=True):
        if fp32_head is not None and head is not None and not is_fp32(head):
            # An adapter's logits can't be batch-invariant, and only a bare head is sure to have none.
            promises = promises_of(fp32_head) if isinstance(head, torch.nn.Linear) else set()
            _widen(model, head, promises)


def _bindings_of_add() -> list[tuple[Any, Any]]:
    """Each loaded module of TRL's that has imported `add_fused_lm_head`, with what it holds under that name."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == TRL.package]
    return [(module, vars(module)[_ADD]) for module in modules if _ADD in getattr(module, "__dict__", ())]


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    """The owner, the name and the new value of all that is replaced, but for `add_fused_lm_head` and the kernel."""
    base = TRL.find("trainer.base_trainer", "_BaseTrainer")
    stock_setattr = base.__setattr__

    def __setattr__(trainer: Any, name: str, value: Any) -> None:
        # No function of TRL's sees every teacher, and the student's head may change last: look after each assignment.
        stock_setattr(trainer, name, value)
        if name in _REWARDING:
            _widen_rewards(value)
        _match_heads(trainer)

    yield base, "__setattr__", __setattr__
    for path in (f"trainer.{trainer}_trainer" for trainer in _TRAINERS):
        TRL.find(path, _ADD)
        if hasattr(TRL.module(path), "BaseTunerLayer"):  # only with PEFT installed
            yield TRL.module(path), "BaseTunerLayer", _NoLayer
    for path in ("trainer.dpo_trainer", "trainer.kto_trainer"):
        TRL.check_signature(stock := TRL.find(path, "hash_module"), ("module",))
        yield TRL.module(path), "hash_module", functools.partial(_hash_module, stock)
    path = "generation.vllm_generation"
    if TRL.find(path, "is_vllm_available")():
        yield TRL.module(path), "LLM", functools.partial(_fp32_engine, TRL.find(path, "LLM"))


def _checked_kernel() -> Any:
    """TRL's own kernel, which must have the arguments and the outputs that `Kernel` stands in for."""
    kernel = TRL.find("trainer.utils", KERNEL)
    kernel = kernel.stock if isinstance(kernel, Kernel) else kernel
    takes = ("ctx", *KernelCall._fields)
    TRL.check_signature(TRL.read(kernel, "forward"), *(takes[: takes.index(last) + 1] for last in _LAST_OF_KERNEL))
    outputs = TRL.find("kernels.chunked_logprob", "OPTIONAL_OUTPUTS")
    if tuple(outputs) != tuple(OUTPUTS):
        raise TRL.changed(f"the kernel's optional outputs are {outputs}")
    return kernel


def use_fp32_logprobs(
    *,
    batch_invariant: bool = False,
    recompute: bool | None = None,
    max_scratch: int | None = None,
    fused_sampling: bool = True,
) -> None:
    """Make the SFT, DPO, KTO, GRPO, AsyncGRPO and RLOO trainers that are built from now on use FP32 logits.

    That covers their subclasses, the policy, a reference model or a teacher, and generation inside the trainer.
    Reward models get FP32 scores, in `RewardTrainer` and as reward functions. A later call replaces the settings
    for later trainers.

    Args:
        batch_invariant: Give a log-prob the same bits in any batch. It covers the head, not the layers below it.
        recompute: As for `halfwide.logprobs`. By default the call takes its fastest schedule that fits.
        max_scratch: As for `halfwide.logprobs`. By default it is less than TRL's own head would take for each batch.
        fused_sampling: Whether `generate` draws with `halfwide.sample` where it can, as under `use_fused_sampling`.

    Raises:
        ImportError: TRL can't be imported.
        HostChangedError: Its fused head has other names, arguments or outputs. TRL is then left as it was.
    """
    restore_trl()
    kernel = _checked_kernel()
    stock_add = TRL.find("trainer.utils", _ADD)
    TRL.check_signature(stock_add, _ADD_TAKES)
    for owner, name, value in list(_replacements()):  # every check comes before the first change
        _replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)
    settings = Settings(batch_invariant, recompute, max_scratch=max_scratch, fused_sampling=fused_sampling)
    add = functools.partial(add_head, stock_add, settings)
    for module, _ in _bindings_of_add():
        setattr(module, _ADD, add)
    setattr(TRL.module("trainer.utils"), KERNEL, Kernel(kernel))


def restore_trl() -> None:
    """Give the trainers that are built from now on TRL's own log-probs. Those already built keep what they have."""
    while _replaced:
        setattr(*_replaced.pop())
    for module, add in _bindings_of_add():  # a module that was imported since has ours too
        if isinstance(add, functools.partial) and add.func is add_head:
            setattr(module, _ADD, add.args[0])
    kernel = getattr(sys.modules.get(f"{TRL.package}.trainer.utils"), KERNEL, None)
    if isinstance(kernel, Kernel):
        kernel.refuses_stock = False
