"""`generate` with each token drawn by `hw.sample`, inside transformers' own loop.

The first step of a call is transformers' own, and shows what the model does to its logits after the head, such as a
soft cap. In each later step a stand-in for the head draws the tokens, and returns logits with no columns. The loop's
logits processor then hands it those tokens in place of scores.

Pickled models refer to `_decode` by name.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide import _compat
from halfwide.integrations.dependencies import TRANSFORMERS
from halfwide.integrations.transformers.deferred import LogitTransform
from halfwide.integrations.transformers.dependency import Model, language_model
from halfwide.integrations.transformers.head import check_not_rounded, head_of, places_of, use_fp32_head
from halfwide.integrations.transformers.layers import Head, Outputs, is_full_precision, read_head, run_head
from halfwide.integrations.transformers.parallel import is_split_by_features, peek_at_weight
from halfwide.integrations.transformers.watched import Watch, WatchedLogits
from halfwide.integrations.transformers.wrapping import ModuleStandIn, make_wrappable, standing_in, wrap_decoding

log = logging.getLogger("halfwide.integrations.transformers")

# The processors that are served, in transformers' order. Each keeps its value under the name of our keyword.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_SHARDING_LIBRARIES = ("torch.distributed.fsdp.", "deepspeed.")  # whose hooks leave a layer's result as it is


class _Unserved(Exception):
    """Its message says why a call needs transformers' own sampler."""


@functools.cache
def _say_once(reason: str) -> None:
    log.warning("generate draws its tokens without hw.sample, because %s", reason)


def _filters_of(processors: Sequence[Any]) -> dict[str, Any]:
    """The keywords of `hw.sample` that do what these logits processors do."""
    remaining = list(processors)
    filters = {}
    for name, keyword in _WARPERS.items():
        if remaining and type(remaining[0]) is TRANSFORMERS.find("generation.logits_process", name):
            warper = remaining.pop(0)
            if getattr(warper, "min_tokens_to_keep", 1) != 1 or getattr(warper, "filter_value", -math.inf) != -math.inf:
                raise _Unserved(f"its {name} has a min_tokens_to_keep or a filter_value of its own")
            filters[keyword] = TRANSFORMERS.read(warper, keyword)
    if remaining:
        raise _Unserved(f"it has a {type(remaining[0]).__name__} that hw.sample can't apply in that place")
    if "top_p" in filters and filters.get("min_p"):  # min-p and top-k give the same set in either order
        raise _Unserved("it has both top_p and min_p, which hw.sample applies in the other order")
    if filters.get("top_p") == 0:  # transformers keeps the likeliest token
        filters["top_p"] = torch.finfo(torch.float32).tiny
    return filters


def _check_call(model: Any, method: str, arguments: dict[str, Any]) -> None:
    if method != "_sample":
        raise _Unserved("beam search and assisted decoding read the logits")
    config = arguments["generation_config"]
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        raise _Unserved("it is asked for output_scores or output_logits")
    if not type(model)._sample.__qualname__.startswith("GenerationMixin."):
        raise _Unserved(f"{type(model).__name__} has a decoding loop of its own")
    if TRANSFORMERS.read(model, "_valid_auto_compile_criteria")(arguments, config):
        raise _Unserved("it compiles the model for its static cache")


def _check_hooks(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        for hook, _ in _compat.forward_hooks(module, before=False):
            if not str(getattr(hook, "__module__", None)).startswith(_SHARDING_LIBRARIES):
                raise _Unserved(f"a forward hook on its {type(module).__name__} may read or change the logits")


def _served_head(module: torch.nn.Module) -> Head:
    try:
        head = read_head(module)
    except TypeError as error:
        raise _Unserved(error) from error
    _check_hooks(head.layers())
    if is_split_by_features(peek_at_weight(head.base)):
        raise _Unserved("tensor parallelism splits the head by features")
    return head


class _Drawn:
    """Stands for a step's scores, of which the loop takes an argmax, or a softmax and a multinomial draw."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.softmax:
            return args[0]
        if func is torch.multinomial:
            return args[0].tokens[:, None]
        if func is torch.argmax:
            return args[0].tokens
        raise TRANSFORMERS.changed(f"generate passes its scores to {getattr(func, '__name__', func)}")


class _Sampler(ModuleStandIn):
    """Takes the head's place during one call of `generate`."""

    def __init__(self, module: torch.nn.Module, processors: Any, do_sample: bool) -> None:
        super().__init__(module)
        self._head = _served_head(module)
        self._processors = processors
        filters = _filters_of(processors)
        # No filter drops the likeliest token.
        self._options: dict[str, Any] = filters if do_sample else {"temperature": 0.0}
        self._options["batch_invariant"] = getattr(self._head.base, "batch_invariant", False)
        self._do_sample = do_sample
        self._is_first_step = True
        self._is_paused = False
        self._watch: Watch | None = None  # of this step's logits
        self._transform: LogitTransform | None = None  # all that the first step did to its logits, if we can do it
        self._fault = "the model is compiled, or does not call its head"
        self._position: Tensor | None = None  # for each row. As a tensor, it lets `hw.sample` replay its launches.
        self._tokens: Tensor | None = None  # drawn, and not yet handed to the loop

    def __call__(self, hidden: Tensor) -> Any:
        has_declined = not self._is_first_step and self._transform is None
        if torch.compiler.is_compiling() or self._is_paused or has_declined:
            return self._module(hidden)
        if self._is_first_step:
            return self._first_logits(hidden)
        (self._tokens,) = run_head(self._head, self._draw, hidden[:, -1], None)
        return self._watched(hidden.new_empty((*hidden.shape[:-1], 0), dtype=torch.float32))

    def paused(self, call: Callable[[], Any]) -> Any:
        """Run code that is not the loop's, in which the model must give real logits."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            return call()
        finally:
            self._is_paused = was_paused

    def _take_watch(self) -> tuple[Watch | None, Tensor | None]:
        """The watch and its latest result, which no longer refer to each other."""
        watch, self._watch = self._watch, None
        if watch is None:
            return None, None
        latest, watch.latest = watch.latest, None
        return watch, latest

    def _watched(self, logits: Tensor) -> Tensor:
        self._take_watch()  # a prompt that comes in chunks has had one for each
        self._watch = Watch(LogitTransform.of(self._head))
        return WatchedLogits.of(logits, self._watch)

    def _first_logits(self, hidden: Tensor) -> Any:
        logits = self._module(hidden)
        if is_full_precision(peek_at_weight(self._head.base)):
            self._fault = "the head's weight is float32, and autocast is off"
        elif hidden.ndim != 3:
            self._fault = f"the head takes hidden states of {hidden.ndim} dimensions"
        else:
            logits = self._watched(logits)
        return logits

    def _draw(self, hidden: Tensor, weight: Tensor, targets: None, bias: Tensor | None, lora: Any) -> Outputs:
        if self._position is None:
            self._position = torch.zeros(len(hidden), dtype=torch.int64, device=hidden.device)
            # It comes from the generator that transformers' sampler uses, which greedy decoding leaves alone.
            self._options["seed"] = torch.randint_like(self._position, 2**63 - 1) if self._do_sample else 0
        self._position += 1
        return (hw.sample(hidden, weight, bias, lora=lora, position=self._position, **self._options).token,)

    def _end_first_step(self, logits: Tensor) -> None:
        self._is_first_step = False
        watch, latest = self._take_watch()
        if watch is None:
            _say_once(self._fault)
            return
        if watch.fault or latest is not logits:
            _say_once(f"the model applies {watch.fault or 'something of its own'} to its logits")
            return
        self._options |= {"vocab_size": logits.shape[-1], **watch.transform.keywords()}
        self._transform = watch.transform

    def scores(self, input_ids: Tensor, logits: Tensor) -> Any:
        """Takes the place of the loop's logits processors."""
        if self._is_first_step:
            self._end_first_step(logits)
            return self._processors(input_ids, logits.as_subclass(Tensor))
        tokens, self._tokens = self._tokens, None
        if tokens is None:
            return self._processors(input_ids, logits)
        watch, latest = self._take_watch()
        if watch is None or watch.fault or latest is not logits or watch.transform != self._transform:
            raise RuntimeError(
                "this step did something to its logits that the first did not, after hw.sample had drawn its token; "
                "give this model use_fp32_head in place of use_fused_sampling, or in TRL pass fused_sampling=False"
            )
        return _Drawn(tokens.to(input_ids.device))


class _OutsideTheLoop:
    """Stands for the stopping criteria or the streamer, whose code may call the model."""

    def __init__(self, wrapped: Any, sampler: _Sampler) -> None:
        self._wrapped = wrapped
        self._sampler = sampler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._sampler.paused(lambda: self._wrapped(*args, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        yield from self._wrapped

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._wrapped, name)
        return _OutsideTheLoop(value, self._sampler) if callable(value) else value


def _decode(
    method: str, loop: Callable[..., Any], model: Any, parent: Any, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Run one of `generate`'s decoding loops. `parent.<name>` is the model's head."""
    try:
        _check_call(model, method, kwargs)
        _check_hooks([model, parent])
        sampler = _Sampler(parent._modules[name], kwargs["logits_processor"], kwargs["generation_config"].do_sample)
    except _Unserved as reason:
        _say_once(str(reason))
    else:
        check_not_rounded(model)
        kwargs["logits_processor"] = sampler.scores
        for callback in ("stopping_criteria", "streamer"):
            if kwargs.get(callback) is not None:
                kwargs[callback] = _OutsideTheLoop(kwargs[callback], sampler)
        return standing_in(parent, name, sampler, lambda: loop(*args, **kwargs))
    return loop(*args, **kwargs)


def use_fused_sampling(model: Model, *, batch_invariant: bool = False) -> Model:
    """Make a model's `generate` draw with `halfwide.sample`, in place. The model also gets `use_fp32_head`.

    It serves greedy decoding, and sampling with a temperature, top-k, and top-p or min-p. Any other call takes
    transformers' sampler on FP32 logits, and a warning is logged once for each reason. Draws follow
    `torch.manual_seed`. Call it again after loading a checkpoint.

    Args:
        model: A transformers model that can generate, or a PEFT model around one.
        batch_invariant: As for `use_fp32_head`.

    Returns:
        `model`, now an instance of a subclass with the same name.

    Raises:
        TypeError: It is no transformers model, it can't generate, or its head is quantised.
        ValueError: It has no language-model head.
        HostChangedError: transformers, PEFT or accelerate lacks something that this relies on.
    """
    inner = language_model(model)
    parent, name = places_of(head_of(inner), inner)[0]
    if not inner.can_generate():
        raise TypeError(f"{type(inner).__name__} has no generate; load it with AutoModelForCausalLM")
    TRANSFORMERS.check_takes(TRANSFORMERS.read(inner, "_sample"), "logits_processor", "generation_config")
    use_fp32_head(inner, batch_invariant=batch_invariant)
    make_wrappable(parent)
    wrap_decoding(inner, _decode, parent, name)
    return model
