"""Looking at a step from inside a vLLM worker, which takes `Probe` as its `worker_extension_cls`."""

import contextlib
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide import _compat
from halfwide.bench.models import rows
from halfwide.bench.reports import Row

_HOLD_CYCLES = 20_000_000  # the host gets this far ahead, so that no wait for a launch is counted
_CHECKED_TOKENS = 128


class _Step(NamedTuple):
    hidden: Tensor
    tokens: Tensor
    logprobs: Tensor
    start: torch.cuda.Event
    end: torch.cuda.Event


class Probe:
    """Between its two calls it watches `GPUModelRunner.sample`, which spans the head and the sampler."""

    model_runner: Any

    def watch_steps(self) -> None:
        stock = self.model_runner.sample
        self.watched_steps: list[_Step] = []
        self.watching = contextlib.ExitStack()
        self.watched_calls = self.watching.enter_context(hw.trace())

        def sample(hidden_states: Tensor, batch: Any, grammar: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            _compat.spin_gpu(_HOLD_CYCLES)
            start.record()
            output, *counts = stock(hidden_states, batch, grammar)
            end.record()
            tokens, logprobs = output.sampled_token_ids[:, 0], output.logprobs_tensors.logprobs[:, 0]
            self.watched_steps.append(_Step(hidden_states[batch.logits_indices], tokens, logprobs, start, end))
            return output, *counts

        self.model_runner.sample = sample

    @torch.inference_mode()
    def report_steps(self) -> Row:
        """The fullest steps' GPU time, and how far the drawn tokens' log-probs are from float64's and a trainer's."""
        del self.model_runner.sample
        self.watching.close()
        torch.cuda.synchronize()
        steps, self.watched_steps = self.watched_steps, []
        fullest = max(len(step.tokens) for step in steps)
        times = [1000 * step.start.elapsed_time(step.end) for step in steps if len(step.tokens) == fullest]
        hidden = torch.cat([step.hidden for step in steps])
        tokens = torch.cat([step.tokens for step in steps])
        logprobs = torch.cat([step.logprobs for step in steps])
        weight = self.model_runner.model.lm_head.weight
        trained = hw.logprobs(hidden, weight, tokens, batch_invariant=True)
        some = slice(0, _CHECKED_TOKENS)
        logits = torch.cat([hidden[some].double() @ part.double().T for part in weight.split(8192)], 1)
        # Under batch invariance vLLM replaces `log_softmax` with a kernel that takes no float64.
        exact = logits.gather(1, tokens[some, None])[:, 0] - logits.logsumexp(1)
        return {
            "head_and_sampler_microseconds": statistics.median(times),
            "error": float((logprobs[some] - exact).abs().max()),
            "gap_to_trainer": float((logprobs - trained).abs().max()),
            "routes": rows.routes_of(self.watched_calls),
        }
