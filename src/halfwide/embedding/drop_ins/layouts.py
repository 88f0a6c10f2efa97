"""The layouts of one table. A call picks its own, since `mode` and the weight's type may change under a module."""

import torch

from halfwide.embedding import layout

Layouts = dict[str, dict[torch.dtype, str]]  # encoded, by pooling and then by the output's type


def of_table(rows: int, width: int) -> Layouts:
    """They all have the same table metadata, and an update takes the lookups of any."""
    return {
        pooling: {own: layout.encode(layout.make([(rows, width)], None, pooling, own)) for own in layout.KERNEL_TYPES}
        for pooling in layout.POOLINGS
    }


def refusal(dtype: torch.dtype, width: int) -> str | None:
    """Why the embedding ops can't take such a table."""
    if dtype not in layout.KERNEL_TYPES:
        return f"the weight is {dtype}, and halfwide's lookups take FP32, FP16 and BF16"
    if not 1 <= width <= layout.MAX_WIDTH:
        return f"embedding_dim is {width}, and halfwide's lookups take 1 to {layout.MAX_WIDTH}"
    return None
