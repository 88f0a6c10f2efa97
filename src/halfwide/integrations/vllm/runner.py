"""Putting `sampler.Server` into vLLM's V2 model runner."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from halfwide.integrations.dependencies import VLLM, HostChangedError
from halfwide.integrations.vllm import deferred, dependency
from halfwide.integrations.vllm.deferred import HeadCall, NeedsLogitsError
from halfwide.integrations.vllm.dependency import SamplerParts, Vllm, leave_sampling
from halfwide.integrations.vllm.sampler import Server

_SERVER = "_halfwide_server"  # kept on vLLM's sampler


def _patch(vllm: Vllm, parts: SamplerParts, serves_head: Callable[[Any, Any, Tensor], bool]) -> None:
    stock_forward, stock_call = vllm.processor.forward, parts.sampler.__call__
    stock_add, stock_sample = parts.sampler.add_request, parts.runner.sample

    def server_of(sampler: Any) -> Server:
        if _SERVER not in vars(sampler):
            setattr(sampler, _SERVER, Server(vllm, parts, sampler))
        server: Server = getattr(sampler, _SERVER)
        return server

    @functools.wraps(stock_forward)
    def forward(
        self: Any, lm_head: Any, hidden_states: Tensor, embedding_bias: Any = None, *more: Any, **named: Any
    ) -> Any:
        if (step := deferred.thread.step) is None:
            return stock_forward(self, lm_head, hidden_states, embedding_bias, *more, **named)
        if type(self) is not vllm.processor:
            raise NeedsLogitsError(f"its logits come from a {type(self).__name__}")
        is_plain = not (self.logits_as_input or any(more) or any(named.values())) and hidden_states.dim() == 2
        if not (is_plain and self.scale and serves_head(self, lm_head, hidden_states)):
            raise NeedsLogitsError("its head is no plain GEMM of 16-bit operands")
        step.has_left_head = True
        return HeadCall(self, lm_head, hidden_states, embedding_bias)

    @functools.wraps(stock_call)
    def __call__(self: Any, logits: Any, input_batch: Any) -> Any:
        if (step := deferred.thread.step) is None:
            return stock_call(self, logits, input_batch)
        step.has_reached_sampler = True
        if not isinstance(logits, HeadCall):
            raise NeedsLogitsError("the model makes its logits by itself")
        return step.sample(logits)

    @functools.wraps(stock_add)
    def add_request(self: Any, req_idx: int, *others: Any) -> Any:
        result = stock_add(self, req_idx, *others)
        server_of(self).add_request(req_idx, others[-1])
        return result

    @functools.wraps(stock_sample)
    def sample(self: Any, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if not isinstance(self.sampler, parts.sampler):
            leave_sampling(f"every batch, because its sampler is a {type(self.sampler).__name__}")
            return stock_sample(self, hidden_states, input_batch, grammar_output)
        return server_of(self.sampler).sample(stock_sample, self, hidden_states, input_batch, grammar_output)

    dependency.mark(sample)
    vllm.processor.forward = forward
    parts.sampler.__call__ = __call__
    parts.sampler.add_request = add_request
    parts.runner.sample = sample


def serve_sampler(vllm: Vllm, config: Any, serves_head: Callable[[Any, Any, Tensor], bool]) -> None:
    """Call while a worker builds its model: by then it has imported its runner, which other processes should not."""
    try:
        if not VLLM.read(config, "use_v2_model_runner"):
            leave_sampling("every batch, because this is its V1 model runner; try VLLM_USE_V2_MODEL_RUNNER=1")
        elif not dependency.is_marked(VLLM.read(SamplerParts.find_runner(), "sample")):
            _patch(vllm, SamplerParts(vllm), serves_head)
    except HostChangedError as error:
        leave_sampling(f"every batch, because {error}")
