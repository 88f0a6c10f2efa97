"""What each request in a vLLM worker asks of the sampler, and whether `halfwide.sample` can do all of that."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import halfwide as hw

NO_LOGPROBS = -1
_FP32 = torch.finfo(torch.float32)

_SERVED = {"temperature", "top_p", "top_k", "min_p", "seed", "logprobs"}
# The fields of `SamplingParams` that the sampler never reads. Any other, a new one too, must keep its default.
_FOR_OTHERS = {
    *("n", "max_tokens", "ignore_eos", "stop", "stop_token_ids", "include_stop_str_in_output", "repetition_detection"),
    *("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start", "routed_experts_prompt_start"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "output_text_buffer_length"),
    *("flat_logprobs", "output_kind", "stream_interval", "skip_clone", "skip_reading_prefix_cache"),
    *("extra_args", "watermarking"),  # for custom processors and another sampler, which take the whole engine
}
_PRIVATE_BUT_READ = {"_bad_words_token_ids"}  # vLLM derives its other private fields from public ones


class Settings(NamedTuple):
    """Keywords of `halfwide.sample`, with a value for each row."""

    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    top_k: Tensor
    seed: Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """With no wait for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | dict) and not value)


class Requests:
    """By slot, which is vLLM's `req_idx`. A slot that no request has taken is greedy, and is not served."""

    def __init__(self, slots: int, defaults: Any) -> None:
        names = [name for name in defaults.__struct_fields__ if not name.startswith("_") or name in _PRIVATE_BUT_READ]
        unserved = [name for name in names if name not in _SERVED | _FOR_OTHERS]
        self._unserved_fields: dict[str, Any] = {name: getattr(defaults, name) for name in unserved}
        self._reals = np.array([[0], [1], [0]], np.float32).repeat(slots, 1)  # temperature, top_p, min_p
        self._integers = np.ones((2, slots), np.int64)  # top_k, seed
        self.logprobs = np.full(slots, NO_LOGPROBS)  # how many of the likeliest it lists
        self.lacking: dict[int, str | None] = {}  # what it asks for and we lack
        self.is_served = np.zeros(slots, bool)
        self.is_seeded = np.zeros(slots, bool)
        self._uploaded: tuple[bytes, Settings] | None = None  # the latest batch's slots, and their settings

    def _lacking(self, params: Any) -> str | None:
        if params.logprobs is not None and not 0 <= params.logprobs <= hw.MAX_TOP_LOGPROBS:
            return f"over {hw.MAX_TOP_LOGPROBS} logprobs"
        for name, default in self._unserved_fields.items():
            value = getattr(params, name)
            if not (_is_empty(value) if _is_empty(default) else value == default):
                return name
        return None

    def add(self, slot: int, params: Any, seed: int) -> None:
        """`seed` is the request's own, or one that vLLM drew."""
        self._uploaded = None
        self.lacking[slot] = self._lacking(params)
        self.is_served[slot] = self.lacking[slot] is None
        self.is_seeded[slot] = params.seed is not None
        self.logprobs[slot] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        # Rounding to FP32 must not leave a setting's range, which would be a failed assertion on the device.
        self._reals[:, slot] = min(params.temperature, _FP32.max), max(params.top_p, _FP32.tiny), params.min_p
        self._integers[:, slot] = params.top_k if 0 < params.top_k < 2**62 else 2**62, seed

    def settings(self, slots: NDArray[Any], device: torch.device) -> Settings:
        """Most steps have the batch of the step before."""
        batch = slots.astype(np.int64).tobytes()
        if self._uploaded is None or self._uploaded[0] != batch:
            # Copies, since `halfwide.sample` records no call whose tensors share their memory.
            temperature, top_p, min_p = map(torch.clone, upload(self._reals[:, slots], device))
            top_k, seed = map(torch.clone, upload(self._integers[:, slots], device))
            self._uploaded = batch, Settings(temperature, top_p, min_p, top_k, seed)
        _, settings = self._uploaded
        return settings
