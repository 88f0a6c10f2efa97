"""Which columns of a collection's output TorchRec may divide by their bags' lengths.

A table that is sharded by rows gives sums, so TorchRec takes its means afterwards, from the whole output. In that it
also divides the tables that are sharded in any other way, whatever their pooling, and leaves out a feature that a table
of sums shares.
"""

from typing import Any

import torch
from torch import Tensor

from halfwide.integrations.hosts import TORCHREC

_BY_ROWS = ("row_wise", "table_row_wise")


def measure_every_bag(sharded: Any) -> None:
    """Have TorchRec's divisor hold the lengths of all features."""
    TORCHREC.read(sharded, "_pooling_type_to_rs_features").pop("SUM", None)


def columns_to_divide(sharded: Any, device: torch.device) -> Tensor:
    """A mask, in the order of the output."""
    configs, plan = TORCHREC.read(sharded, "_embedding_bag_configs"), sharded.module_sharding_plan
    names_by_table = TORCHREC.find("modules.embedding_modules", "get_embedding_names_by_table")(configs)
    summed = {
        name
        for config, names in zip(configs, names_by_table, strict=True)
        if config.pooling.name == "MEAN" and plan[config.name].sharding_type in _BY_ROWS
        for name in names
    }
    outputs = zip(TORCHREC.read(sharded, "_embedding_names"), TORCHREC.read(sharded, "_embedding_dims"), strict=True)
    return torch.tensor([name in summed for name, width in outputs for _ in range(width)], device=device)
