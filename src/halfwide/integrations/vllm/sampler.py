"""Head and sampler together, through `halfwide.sample`.

A batch with a request that we can't serve goes to vLLM's own sampler. Its seeded requests are then drawn again here, or
their tokens would follow their neighbours. Under batch invariance so are all that we can serve, for the sake of
their log-probs' bits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import halfwide as hw
from halfwide.integrations.vllm import deferred, dependency
from halfwide.integrations.vllm.deferred import HeadCall, NeedsLogitsError
from halfwide.integrations.vllm.dependency import SamplerParts, Vllm, leave_sampling, log
from halfwide.integrations.vllm.requests import NO_LOGPROBS, Requests, upload

_MODES: dict[str, Any] = {"raw_logprobs": "raw", "processed_logprobs": "truncated"}
# What a sampler or its runner may have on, each of which needs the logits at every step.
_OF_SAMPLER = {
    "compute_nans": "VLLM_COMPUTE_NANS_IN_LOGITS",
    "use_fp64_gumbel": "use_fp64_gumbel",
    "return_sampling_mask": "return_sampling_mask",
}
_OF_RUNNER = {"rejection_sampler": "speculative decoding", "batch_sharder": "batch-sharded sampling"}


def _is_warm_up(request_id: str) -> bool:
    """vLLM's own requests at start-up. They must reach its sampler, whose kernels they compile."""
    return request_id.startswith("_") and "warmup" in request_id


class Server:
    """Serves one of vLLM's samplers."""

    def __init__(self, vllm: Vllm, parts: SamplerParts, sampler: Any) -> None:
        self.vllm, self.parts, self.sampler = vllm, parts, sampler
        self.slots = len(sampler.sampling_states.seeds.np)
        self.requests = Requests(self.slots, parts.params())
        self.is_warm = False
        self.has_declined = False

    def add_request(self, slot: int, params: Any) -> None:
        self.requests.add(slot, params, self.sampler.sampling_states.seeds.np[slot])

    def _check_engine(self, runner: Any) -> None:
        if type(self.sampler) is not self.parts.sampler:
            raise NeedsLogitsError(f"its sampler is a {type(self.sampler).__name__}")
        if self.sampler.logprobs_mode not in _MODES:
            raise NeedsLogitsError(f"logprobs_mode is {self.sampler.logprobs_mode}")
        for owner, features in ((self.sampler, _OF_SAMPLER), (runner, _OF_RUNNER)):
            for name, feature in features.items():
                if getattr(owner, name, None):
                    raise NeedsLogitsError(f"{feature} is on")
        for processor in getattr(self.sampler, "logits_processors", ()):
            if not type(processor).__module__.startswith(f"vllm.{dependency.SAMPLING}."):
                raise NeedsLogitsError(f"it has the custom logits processor {type(processor).__name__}")

    def _draw(self, head: HeadCall, hidden: Tensor, slots: NDArray[Any], position: Tensor, top: int) -> Any:
        processor, weight, ranks = head.processor, head.lm_head.weight, head.lm_head.tp_size
        keywords: dict[str, Any] = self.requests.settings(slots, hidden.device)._asdict()
        if top != NO_LOGPROBS:
            keywords |= {"top_logprobs": top, "logprobs_mode": _MODES[self.sampler.logprobs_mode]}
        if ranks > 1:
            group = getattr(head.lm_head, "parallel_group", None) or self.parts.tp_group()
            keywords |= {"group": group.device_group, "shard_sizes": [len(weight)] * ranks}
        return hw.sample(
            hidden.contiguous(),
            weight,
            head.bias,
            position=position,
            scale=processor.scale,  # vLLM scales after the cap, which is the same as scaling the cap too
            softcap=processor.soft_cap and processor.soft_cap * abs(processor.scale),
            vocab_size=min(processor.org_vocab_size, ranks * len(weight)),
            batch_invariant=bool(self.vllm.envs.VLLM_BATCH_INVARIANT),
            **keywords,
        )

    def _warm_up(self, head: HeadCall) -> None:
        """Run every kernel that a step can need. Batches that round up to one power of two take the same."""
        for rows in sorted({min(2**power, self.slots) for power in range(self.slots.bit_length() + 1)}):
            hidden = head.hidden.new_zeros(rows, head.hidden.shape[1])
            self._draw(head, hidden, np.arange(rows), hidden.new_zeros(rows, dtype=torch.int64), top=1)
        self.is_warm = True
        log.info("halfwide serves the head and the sampler, warmed up for batches of up to %d requests", self.slots)

    def _output(self, head: HeadCall, batch: Any) -> Any:
        """The sampler's output for a batch that is all ours."""
        slots = batch.idx_mapping_np
        top = int(self.requests.logprobs[slots].max())
        drawn = self._draw(head, head.hidden, slots, batch.positions[batch.logits_indices], top)
        # A request that is still in its prompt gets no token.
        num_sampled, num_rejected = self.parts.count_sampled(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self.sampler.req_states.prefill_len.gpu,
        )
        return self.parts.output(
            sampled_token_ids=drawn.token.view(-1, 1),
            logprobs_tensors=None if top == NO_LOGPROBS else self.parts.logprobs(*_listed(drawn, top)),
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
        )

    def _redrawn(self, head: HeadCall, batch: Any, rows: NDArray[Any], output: Any) -> Any:
        """The `output` of vLLM's own sampler, with ours in these rows."""
        if len(rows):
            slots, index = batch.idx_mapping_np[rows], upload(rows, head.hidden.device)
            top = int(self.requests.logprobs[slots].max())
            drawn = self._draw(head, head.hidden[index], slots, batch.positions[batch.logits_indices[index]], top)
            output.sampled_token_ids[index, 0] = drawn.token
            if top != NO_LOGPROBS:
                ids, logprobs, ranks = _listed(drawn, top)
                output.logprobs_tensors.logprob_token_ids[index, : 1 + top] = ids
                output.logprobs_tensors.logprobs[index, : 1 + top] = logprobs
                output.logprobs_tensors.selected_token_ranks[index] = ranks
        return output

    def _served_rows(self, batch: Any, grammar: Any) -> NDArray[np.bool_]:
        slots = batch.idx_mapping_np
        is_served: NDArray[np.bool_] = self.requests.is_served[slots]
        if all(map(_is_warm_up, batch.req_ids)):
            return np.zeros_like(is_served)
        for lacking in {self.requests.lacking.get(slot) for slot in slots[~is_served]} - {None}:
            leave_sampling(f"a batch in which a request asks for {lacking}")
        if grammar is not None:
            is_served &= ~np.isin(batch.req_ids, grammar.structured_output_request_ids)
        return is_served

    def sample(self, stock: Callable[..., Any], runner: Any, hidden_states: Tensor, batch: Any, grammar: Any) -> Any:
        """`GPUModelRunner.sample`."""
        if self.has_declined:
            return stock(runner, hidden_states, batch, grammar)
        is_served = self._served_rows(batch, grammar)
        stock_result, rows = None, np.flatnonzero(is_served)
        if not is_served.all():
            stock_result = stock(runner, hidden_states, batch, grammar)
            if not self.vllm.envs.VLLM_BATCH_INVARIANT:
                rows = rows[self.requests.is_seeded[batch.idx_mapping_np[rows]]]
            if self.is_warm and not len(rows):
                return stock_result

        def draw(head: HeadCall) -> Any:
            if not self.is_warm:
                self._warm_up(head)
            if stock_result is None:
                return self._output(head, batch)
            output, _, _ = stock_result
            return self._redrawn(head, batch, rows, output)

        try:
            if not self.is_warm:
                self._check_engine(runner)
            return deferred.run(lambda: stock(runner, hidden_states, batch, None), draw)
        except NeedsLogitsError as error:
            self.has_declined = True
            leave_sampling(f"every batch, because {error}")
            return stock_result or stock(runner, hidden_states, batch, grammar)


def _listed(drawn: hw.RankedSample, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first fields of vLLM's `LogprobsTensors`. A row of NaNs lists padding, which its tokenizer would refuse."""
    return drawn.ids.clamp_(min=0) if top else drawn.ids, drawn.logprobs, drawn.rank
