"""`LMHead`."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.arguments import as_float
from halfwide.gemm.modules import RoutedLinear
from halfwide.head import api, arguments, listed, sampling, sharding
from halfwide.head.api import Keywords, LossKeywords, logits


class LMHead(RoutedLinear):
    """A head with a 16-bit weight and FP32 logits.

    It is a `torch.nn.Linear`, because tying, resizing and LoRA all look for one. With an FP32 or FP64 weight and no
    autocast, torch computes the logits.

    Args:
        in_features: The width of the hidden states.
        out_features: The size of the vocabulary, or with a `group` this rank's number of rows.
        bias, device, dtype: As for `torch.nn.Linear`, but that there is no bias by default.
        scale, softcap, group, precise, batch_invariant, shard_sizes, reduce_hidden_grad: As for `halfwide.logits`.

    Raises:
        TypeError, ValueError: A setting is one that `halfwide.logits` would refuse.
    """

    scale: float = 1.0
    softcap: float | None = None
    group: Any = None
    shard_sizes: Sequence[int] | None = None
    reduce_hidden_grad: bool | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        group: Any = None,
        precise: bool = False,
        batch_invariant: bool = False,
        shard_sizes: Sequence[int] | None = None,
        reduce_hidden_grad: bool | None = None,
    ) -> None:
        scale, softcap = as_float("scale", scale), arguments.as_softcap(softcap)
        shard_sizes = sharding.as_shard_sizes(shard_sizes, group)
        sharding.check_reduce_hidden_grad(reduce_hidden_grad)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scale, self.softcap, self.group, self.shard_sizes = scale, softcap, group, shard_sizes
        self.precise, self.batch_invariant = precise, batch_invariant
        self.reduce_hidden_grad = reduce_hidden_grad

    def forward(self, input: Tensor) -> Tensor:
        """The logits of `input`, from [..., in_features] to [..., vocabulary]. See `halfwide.logits`."""
        weight = self.weight
        if self._is_full_precision(input, weight):
            return self._full_precision_logits(input, weight)
        return logits(
            input,
            weight,
            self.bias,
            scale=self.scale,
            softcap=self.softcap,
            group=self.group,
            precise=self.precise,
            batch_invariant=self.batch_invariant,
            shard_sizes=self.shard_sizes,
            reduce_hidden_grad=self.reduce_hidden_grad,
        )

    def _settings(self) -> dict[str, Any]:
        names = "scale", "softcap", "group", "shard_sizes", "reduce_hidden_grad", "batch_invariant"
        return {name: getattr(self, name) for name in names}

    # fmt: off
    @overload
    def logprobs(self, hidden: Tensor, targets: Tensor, *,
                 return_entropy: Literal[False] = False, **keywords: Unpack[Keywords]) -> Tensor: ...
    @overload
    def logprobs(self, hidden: Tensor, targets: Tensor, *,
                 return_entropy: Literal[True], **keywords: Unpack[Keywords]) -> tuple[Tensor, Tensor]: ...
    @overload
    def logprobs(self, hidden: Tensor, targets: Tensor, *,
                 return_entropy: bool, **keywords: Unpack[Keywords]) -> Tensor | tuple[Tensor, Tensor]: ...
    # fmt: on
    def logprobs(self, hidden: Tensor, targets: Tensor, **keywords: Any) -> Any:
        """`halfwide.logprobs` with this head. Under FSDP2, a head that is its own unit must register the method.

        Args:
            hidden: [..., in_features].
            targets: [...].
            **keywords: Those of `halfwide.logprobs`. They override the head's own settings.

        Returns:
            The log-probs, [...] in FP32. With `return_entropy`, a pair of them and the entropies.
        """
        return api.logprobs(hidden, self.weight, targets, self.bias, **self._settings() | keywords)

    # fmt: off
    @overload
    def cross_entropy(self, hidden: Tensor, targets: Tensor, *,
                      return_entropy: Literal[False] = False, **keywords: Unpack[LossKeywords]) -> Tensor: ...
    @overload
    def cross_entropy(self, hidden: Tensor, targets: Tensor, *,
                      return_entropy: Literal[True], **keywords: Unpack[LossKeywords]) -> tuple[Tensor, Tensor]: ...
    @overload
    def cross_entropy(self, hidden: Tensor, targets: Tensor, *,
                      return_entropy: bool, **keywords: Unpack[LossKeywords]) -> Tensor | tuple[Tensor, Tensor]: ...
    # fmt: on
    def cross_entropy(self, hidden: Tensor, targets: Tensor, **keywords: Any) -> Any:
        """`halfwide.cross_entropy` with this head.

        Args:
            hidden: [..., in_features].
            targets: [...].
            **keywords: Those of `halfwide.cross_entropy`. They override the head's own settings.

        Returns:
            The FP32 loss. With `return_entropy`, a pair of it and each token's entropy.
        """
        return api.cross_entropy(hidden, self.weight, targets, self.bias, **self._settings() | keywords)

    def logprobs_at(self, hidden: Tensor, ids: Tensor, **keywords: Any) -> Tensor:
        """`halfwide.logprobs_at` with this head.

        Args:
            hidden: [..., in_features].
            ids: [..., K].
            **keywords: Those of `halfwide.logprobs_at`. They override the head's own settings.

        Returns:
            [..., K] in FP32.
        """
        return listed.logprobs_at(hidden, self.weight, ids, self.bias, **self._settings() | keywords)

    def top_logprobs(self, hidden: Tensor, k: int, **keywords: Any) -> listed.TopLogprobs:
        """`halfwide.top_logprobs` with this head.

        Args:
            hidden: [..., in_features].
            k: How many for each token.
            **keywords: Those of `halfwide.top_logprobs`. They override the head's own settings.

        Returns:
            The log-probs and their ids, each [..., k].
        """
        return listed.top_logprobs(hidden, self.weight, k, self.bias, **self._settings() | keywords)

    # fmt: off
    @overload
    def sample(self, hidden: Tensor, *, seed: int | Tensor,
               top_logprobs: None = None, **keywords: Unpack[sampling.Keywords]) -> sampling.Sample: ...
    @overload
    def sample(self, hidden: Tensor, *, seed: int | Tensor,
               top_logprobs: int, **keywords: Unpack[sampling.Keywords]) -> sampling.RankedSample: ...
    # fmt: on
    def sample(self, hidden: Tensor, *, seed: int | Tensor, **keywords: Any) -> Any:
        """`halfwide.sample` with this head.

        Args:
            hidden: [..., in_features].
            seed: As for `halfwide.sample`.
            **keywords: Its other keywords. They override the head's own settings.

        Returns:
            A `Sample`, or with `top_logprobs` a `RankedSample`.
        """
        settings = {name: value for name, value in self._settings().items() if name != "reduce_hidden_grad"}
        return sampling.sample(hidden, self.weight, self.bias, seed=seed, **settings | keywords)

    def _full_precision_logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        hidden = hidden if self.group is None else sharding.replicate(hidden, self.group, self.reduce_hidden_grad)
        bias: Tensor | None = self.bias
        masked = None
        if bias is not None and (self.softcap is not None or self.scale <= 0):  # either would unmask a class
            masked = bias.isneginf()
            bias = bias.masked_fill(masked, 0)
        result = F.linear(hidden.to(weight.dtype), weight, bias)
        if self.scale != 1:
            result = result * self.scale
        if self.softcap is not None:
            result = self.softcap * torch.tanh(result / self.softcap)
        if masked is not None:
            result = result.masked_fill(masked, -math.inf)
        return result if self.group is None else sharding.gather_logits(result, self.group, self.shard_sizes)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scale={self.scale}, softcap={self.softcap}"
