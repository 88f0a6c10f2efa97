"""Sending embeddings and their gradients between ranks in 16 bits, for TorchRec's `QCommsConfig`."""

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.enums import SparseType

_PRECISIONS = SparseType.FP32, SparseType.FP16, SparseType.BF16


class QuantizedCommCodec:
    """FBGEMM's codec, for the formats that are plain casts. Those need no context, and no padding.

    Args:
        comm_precision: The type in which tensors travel: FP32, FP16 or BF16.
        loss_scale: A 16-bit tensor travels multiplied by this.
        row_dim: As in FBGEMM, this and the arguments after it concern only the other formats.

    Raises:
        NotImplementedError: `comm_precision` is another format.
    """

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: object = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        if comm_precision not in _PRECISIONS:
            raise NotImplementedError(
                f"halfwide's provide_fbgemm_gpu() does not supply a QuantizedCommCodec for {comm_precision}; "
                "choose FP16 or BF16, or install a real FBGEMM"
            )
        self.quantized_dtype = comm_precision.as_dtype()
        self._loss_scale = loss_scale

    def encode(self, input_tensor: Tensor, ctx: None = None) -> Tensor:
        """Narrow a tensor. What is too large for the type becomes its largest finite number."""
        if self.quantized_dtype == torch.float32:
            return input_tensor
        if self._loss_scale is not None:
            input_tensor = input_tensor * self._loss_scale
        largest = torch.finfo(self.quantized_dtype).max
        return input_tensor.float().clamp(-largest, largest).to(self.quantized_dtype)

    def decode(self, input_tensor: Tensor, ctx: None = None) -> Tensor:
        """Undo `encode`, into FP32."""
        if self.quantized_dtype != torch.float32 and self._loss_scale is not None:
            input_tensor = input_tensor / self._loss_scale
        return input_tensor.float()

    def calc_quantized_size(self, input_len: int, ctx: None = None) -> int:
        return input_len

    def create_context(self) -> None:
        return None

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: None
    ) -> tuple[int, int]:
        """The width with its padding, and the padding."""
        return input_tensor.size(-1), 0
