"""Handing trained tables to FBGEMM's quantised inference class. This alone of the adapter needs FBGEMM."""

from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.adapters import lookup_of
from halfwide.integrations.dependencies import FBGEMM
from halfwide.integrations.fbgemm import arguments
from halfwide.integrations.fbgemm.enums import SparseType

_PRECISIONS = SparseType.INT8, SparseType.INT4, SparseType.INT2, SparseType.FP16
_ELEMENTS_AT_ONCE = 2**24
_LARGEST_FP16 = torch.finfo(torch.float16).max


def _fill(number: int, table: Tensor, rows: Tensor, scales: Tensor | None, precision: Any) -> None:
    """Quantise one table on the CPU, a block at a time, into the inference module's views of it."""
    quantize = FBGEMM.find("tbe.utils", "quantize_embs")
    step = max(1, _ELEMENTS_AT_ONCE // table.shape[1])
    for start in range(0, len(table), step):
        block = slice(start, start + step)
        values = table[block].to("cpu", torch.float32)
        # A row's scale and offset are FP16 too. Beyond that range, all of the row would read as NaN.
        if not (values.abs() <= _LARGEST_FP16).all():
            raise ValueError(f"table {number} has a value that is not finite in FP16, and so can't be quantised")
        quantised, scale_and_offset = quantize(values, precision)
        rows[block] = quantised
        if scales is not None:
            scales[block] = scale_and_offset


@torch.no_grad()
def to_inference(
    tables: hw.nn.EmbeddingBags,
    precision: SparseType = SparseType.INT8,
    *,
    device: torch.device | str | None = None,
    **keywords: Any,
) -> Any:
    """Return a quantised copy of trained tables, as FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen`.

    It has their features and pooling, and the rows that are newer in a cache. `tables` stays as it is.

    Args:
        tables: `hw.nn.EmbeddingBags`, or one of this adapter's modules.
        precision: INT8, INT4, INT2 or FP16. The integers get a scale and an offset for each row.
        device: Where all of the copy lies. By default, the device that looks `tables` up.
        keywords: For FBGEMM's constructor, such as `bounds_check_mode`. `output_dtype` is by default that of `tables`.

    Raises:
        ImportError: FBGEMM is not installed.
        TypeError: `tables` is of another kind.
        ValueError: A width does not suit the precision, or a value is not finite in FP16.
    """
    if not isinstance(tables, hw.nn.EmbeddingBags):
        raise TypeError(f"tables must be hw.nn.EmbeddingBags or a module of this adapter, got {type(tables).__name__}")
    if isinstance(tables, torch.nn.Embedding | torch.nn.EmbeddingBag):  # a fused drop-in is an EmbeddingBags too
        raise TypeError(
            f"FBGEMM's class lacks the inputs and settings of a {type(tables).__name__}, such as padding_idx; "
            "copy its weight into hw.nn.EmbeddingBags, and pass that"
        )
    types = FBGEMM.find("split_embedding_configs", "SparseType")
    theirs = types[arguments.implemented(SparseType, precision, "precision", _PRECISIONS).name]
    for number, (_, width) in enumerate(tables.tables):
        if width % (multiple := max(4, theirs.align_size())):
            raise ValueError(
                f"FBGEMM needs {theirs.name} widths to be multiples of {multiple}; table {number} has {width}"
            )
    module = FBGEMM.module("split_table_batched_embeddings_ops_inference")
    place = tables.learning_rate.device if device is None else torch.device(device)
    location = FBGEMM.read(module, "EmbeddingLocation")["HOST" if place.type == "cpu" else "DEVICE"]
    lookup = lookup_of(tables)
    output = keywords.pop("output_dtype", SparseType.from_dtype(lookup.out_dtype))
    quantised = FBGEMM.read(module, "IntNBitTableBatchedEmbeddingBagsCodegen")(
        [("", rows, width, theirs, location) for rows, width in tables.tables],
        feature_table_map=lookup.features,
        pooling_mode=FBGEMM.read(module, "PoolingMode")[lookup.pooling.upper()],
        device=place,
        output_dtype=types[arguments.member_of(SparseType, output, "output_dtype").name],
        **keywords,
    )
    quantised.initialize_weights()
    pairs = zip(tables.table_weights(), quantised.split_embedding_weights(), strict=True)
    for number, (table, (rows, scales)) in enumerate(pairs):
        _fill(number, table, rows, scales, theirs)
    return quantised
