"""Which plans halfwide serves. Every rank sees the whole plan, so all refuse together and none is left waiting."""

from typing import Any

from halfwide.integrations.hosts import TORCHREC
from halfwide.integrations.torchrec.building import Plan

COMPUTE_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")


def check(plan: Plan, env: Any) -> None:
    replicated = isinstance(env, TORCHREC.find("distributed.types", "ShardingEnv2D"))
    if replicated and TORCHREC.read(env, "sharding_strategy").name == "FULLY_SHARDED":
        raise NotImplementedError("halfwide does not serve ShardingStrategy.FULLY_SHARDED; use TorchRec's own sharder")
    for table, sharding in plan.items():
        if TORCHREC.read(sharding, "compute_kernel") not in COMPUTE_KERNELS:
            raise NotImplementedError(
                f"table {table!r}: halfwide does not serve the compute kernel {sharding.compute_kernel!r}; "
                f"choose one of {COMPUTE_KERNELS}, or give its collection TorchRec's own sharder"
            )
        if replicated and sharding.compute_kernel == "fused_uvm_caching":
            raise NotImplementedError(
                f"table {table!r}: DMPCollection.sync() averages host memory without flushing, and would miss "
                "every row in the cache of 'fused_uvm_caching'; choose 'fused_uvm' or 'fused'"
            )
