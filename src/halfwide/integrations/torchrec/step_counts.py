"""Adam's and LAMB's count of steps, in the state of TorchRec's optimizers, which have no entry for it.

The bias correction depends on it. TorchRec's loader and torch's distributed one both refuse a checkpoint that lacks an
entry, and neither has a hook. So both are wrapped, once there is such an entry, to let this one alone be absent.
"""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed._shard.sharded_tensor.metadata import ShardedTensorMetadata, TensorProperties
from torch.distributed._shard.sharded_tensor.shard import Shard

from halfwide.integrations.hosts import TORCH, TORCHREC

_SUFFIX = ".halfwide_steps"
_SECOND_MOMENT = ".exp_avg_sq"


def _is_count(key: object) -> bool:
    return isinstance(key, str) and key.endswith(_SUFFIX)


def _like(moment: Any, count: Tensor, group: Any) -> Any:
    """A ShardedTensor beside ShardedTensors. Each rank has the whole of it, so that it fits any other plan."""
    if not isinstance(moment, ShardedTensor):
        return count
    placement: Any = moment.local_shards()[0].metadata.placement
    whole = ShardMetadata(shard_offsets=[0], shard_sizes=[1], placement=f"rank:{placement.rank()}/{count.device}")
    metadata = ShardedTensorMetadata([whole], count.shape, TensorProperties(count.dtype))
    return ShardedTensor._init_from_local_shards_and_global_metadata([Shard(count, whole)], metadata, group)


def add(optimizer: Any, count: Tensor) -> None:
    """Give each table that has a second moment an entry that is a view of `count`."""
    for state in optimizer.state.values():
        for key in [key for key in state if key.endswith(_SECOND_MOMENT)]:
            _wrap_loaders()
            state[key.removesuffix(_SECOND_MOMENT) + _SUFFIX] = _like(
                state[key], count, TORCHREC.read(optimizer, "_pg")
            )


def _warn_of_absence() -> None:
    warnings.warn(
        "the checkpoint has no count of steps, which Adam's and LAMB's bias correction needs: TorchRec's own sharders "
        "don't save it. Call model.fused_optimizer.set_optimizer_step(steps) after loading.",
        stacklevel=3,
    )


def _with_own_counts(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """One table's saved state, with a count just if the loader has one. An absent one keeps its value."""
    counts = {key: value for key, value in own.items() if _is_count(key)}
    if counts.keys() == set(filter(_is_count, saved)):
        return saved
    if counts:
        _warn_of_absence()
    return {key: value for key, value in saved.items() if not _is_count(key)} | counts


@functools.cache
def _wrap_loaders() -> None:
    keyed = TORCHREC.find("optim.keyed", "KeyedOptimizer")
    stock_load = keyed.load_state_dict
    planner = "distributed.checkpoint.default_planner"
    stock_plan = TORCH.find(planner, "create_default_local_load_plan")

    @functools.wraps(stock_load)
    def load_state_dict(self: Any, state_dict: Mapping[str, Any]) -> None:
        saved, own = dict(state_dict["state"]), self.state
        for name, parameter in self.params.items():
            if name in saved and parameter in own:
                saved[name] = _with_own_counts(saved[name], own[parameter])
        stock_load(self, {**state_dict, "state": saved})

    @functools.wraps(stock_plan)
    def create_plan(state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if absent := set(filter(_is_count, state_dict)) - metadata.state_dict_metadata.keys():
            _warn_of_absence()
            state_dict = {key: value for key, value in state_dict.items() if key not in absent}
        return stock_plan(state_dict, metadata, *args, **kwargs)

    keyed.load_state_dict = load_state_dict
    TORCH.module(planner).create_default_local_load_plan = create_plan
