"""`hw.nn.Embedding` and `hw.nn.EmbeddingBag`: their arguments, and which way each call takes."""

import functools
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from halfwide.embedding.drop_ins import composed, inputs, ordinary
from halfwide.embedding.drop_ins.base import DropIn, padding_row, shape_of_pretrained
from halfwide.embedding.drop_ins.fused import FusedTable
from halfwide.embedding.optimizers import Optimizer, StateDtype

MODES = ("sum", "mean", "max")


def _check_mode(mode: str, by_frequency: bool, has_sparse_gradient: bool) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}")
    if mode == "max" and (by_frequency or has_sparse_gradient):
        raise ValueError(f"as in torch, mode='max' can't go with {'scale_grad_by_freq' if by_frequency else 'sparse'}")


class Embedding(DropIn, nn.Embedding):
    """`torch.nn.Embedding`, with its arguments and state dict, and optionally with a fused optimizer.

    Args:
        num_embeddings: The table's rows.
        embedding_dim: Their width. With a fused optimizer it is 1 to 4096.
        padding_idx: A row that starts as zeros, and that no lookup trains.
        max_norm: A call first scales each row that it looks up down to this norm, in place.
        norm_type: The p of that norm.
        scale_grad_by_freq: Divide each row's gradient by the times that the call looks it up.
        sparse: Make the gradient a sparse tensor. A fused optimizer leaves no gradient, and ignores this.
        _weight: The table to use, in place of one that is drawn from N(0, 1). Its memory is shared.
        _freeze: Don't train the table.
        device, dtype: Of a table that is drawn. With a fused optimizer it is FP32, FP16 or BF16.
        optimizer: One of `hw.optim`'s, which then updates the rows as in `EmbeddingBags`. With None, `weight` is an
            ordinary parameter.
        state_dtype: Of a fused optimizer's moments: FP32 or BF16, or a pair of them for the first and the second.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind or out of range, or doesn't suit a fused optimizer.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        optimizer: Optimizer | None = None,
        state_dtype: StateDtype = torch.float32,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            given_weight=_weight,
            is_frozen=_freeze,
            device=device,
            dtype=dtype,
            optimizer=optimizer,
            state_dtype=state_dtype,
            pooling="none",
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        optimizer: Optimizer | None = None,
        state_dtype: StateDtype = torch.float32,
    ) -> Self:
        """A module around `embeddings`, [rows, width]. Even with an `optimizer`, it trains only if not `freeze`."""
        return cls(
            *shape_of_pretrained(embeddings),
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            _weight=embeddings,
            _freeze=freeze,
            optimizer=optimizer,
            state_dtype=state_dtype,
        )

    def forward(self, input: Tensor) -> Tensor:
        """Look up a row for each index.

        Args:
            input: int32 or int64, of any shape. It may be nested.

        Returns:
            [*input.shape, embedding_dim], of the weight's type.

        Raises:
            TypeError, ValueError: The input's type or device doesn't suit the module.
            IndexError: An index was negative or too large: in this batch on a CPU, or in an earlier one on a GPU.
        """
        if isinstance(self, FusedTable):
            weight = self._checked_weight()
        elif reason := ordinary.refusal(self, weight := self.weight):
            ordinary.note_left_to_torch(weight, reason)
            settings = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
            return functional.embedding(input, weight, *settings)
        if isinstance(input, Tensor) and input.is_nested:
            return inputs.map_nested(functools.partial(self._rows_at, weight), input)
        return self._rows_at(weight, input)

    def _rows_at(self, weight: Tensor, indices: Tensor) -> Tensor:
        rows, width = weight.shape
        bags = inputs.single_rows(indices, weight.device)
        padding_idx = padding_row(self.padding_idx, rows)
        look_up = self._prepare(weight, bags)
        try:
            if padding_idx is None:
                out = look_up(bags.indices, bags.offsets, None, "none", weight.dtype)
            else:
                out = composed.rows_with_padding(look_up, bags, weight, padding_idx)
        except IndexError as error:
            raise inputs.reworded(error, rows) from None
        return out if indices.dim() == 1 else out.view(*indices.shape, width)


class EmbeddingBag(DropIn, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with its arguments and state dict, and optionally with a fused optimizer.

    Args:
        num_embeddings, embedding_dim, max_norm, norm_type, scale_grad_by_freq: As for `Embedding`.
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        sparse, _weight: As for `Embedding`.
        include_last_offset: `offsets` has one more entry, which is the count of indices.
        padding_idx: A row that starts as zeros. It is left out of every bag and of a mean's count, and never trained.
        device, dtype, _freeze, optimizer, state_dtype: As for `Embedding`.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind or out of range, or doesn't suit another.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
        optimizer: Optimizer | None = None,
        state_dtype: StateDtype = torch.float32,
    ) -> None:
        _check_mode(mode, scale_grad_by_freq, sparse and optimizer is None)
        pooling = mode if padding_idx is None else "sum"
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            given_weight=_weight,
            is_frozen=_freeze,
            device=device,
            dtype=dtype,
            optimizer=optimizer,
            state_dtype=state_dtype,
            pooling="none" if mode == "max" or scale_grad_by_freq else pooling,
        )
        self.mode = mode
        self.include_last_offset = bool(include_last_offset)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        *,
        optimizer: Optimizer | None = None,
        state_dtype: StateDtype = torch.float32,
    ) -> Self:
        """A module around `embeddings`, [rows, width]. Even with an `optimizer`, it trains only if not `freeze`."""
        return cls(
            *shape_of_pretrained(embeddings),
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            mode=mode,
            sparse=sparse,
            _weight=embeddings,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
            _freeze=freeze,
            optimizer=optimizer,
            state_dtype=state_dtype,
        )

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Look up and pool a batch of bags.

        Args:
            input: int32 or int64: [bags, length], a jagged tensor of that shape, or [lookups] with `offsets`.
            offsets: [bags]: where each bag starts, from 0. With `include_last_offset` it is [bags + 1].
            per_sample_weights: Of the input's shape. With `mode="sum"` they scale the rows.

        Returns:
            [bags, embedding_dim], of the weight's type. An empty bag gives zeros.

        Raises:
            TypeError, ValueError: A type, shape or device doesn't suit the module.
            NotImplementedError: There are `per_sample_weights`, and the mode is not "sum".
            IndexError: An index or offset was out of bounds: in this batch on a CPU, or in an earlier one on a GPU.
        """
        if isinstance(self, FusedTable):
            weight = self._checked_weight()
        elif reason := ordinary.refusal(self, weight := self.weight):
            ordinary.note_left_to_torch(weight, reason)
            return self._pool_in_torch(weight, input, offsets, per_sample_weights)
        mode = self.mode
        _check_mode(mode, self.scale_grad_by_freq, self.sparse and not isinstance(self, FusedTable))
        if per_sample_weights is not None and mode != "sum":
            raise NotImplementedError(f"as in torch, per_sample_weights need mode='sum'; got {mode!r}")
        bags = inputs.bags(input, offsets, per_sample_weights, self.include_last_offset, weight.device)
        padding_idx = padding_row(self.padding_idx, weight.shape[0])
        look_up = self._prepare(weight, bags)
        try:
            if mode == "max":
                return composed.maximum(look_up, bags, weight.dtype, padding_idx)
            if padding_idx is not None:
                return composed.pooled_with_padding(look_up, bags, weight.dtype, mode, padding_idx)
            return look_up(bags.indices, bags.offsets, bags.sample_weights, mode, weight.dtype)
        except IndexError as error:
            raise inputs.reworded(error, weight.shape[0]) from None

    def _pool_in_torch(
        self, weight: Tensor, indices: Tensor, offsets: Tensor | None, sample_weights: Tensor | None
    ) -> Tensor:
        """torch's `forward` would read `self.weight` again, and a parametrization computes that at each read."""
        return functional.embedding_bag(
            indices,
            weight,
            offsets,
            max_norm=self.max_norm,
            norm_type=self.norm_type,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
