"""A whole layer of experts: `moe` and `grouped_mlp`.

A call goes from `api` through `autograd`, or `main_grad`, to `ops`, which finds its plan. `routes` picks between the
kernels of `launch.route` and `composed`, which is grouped GEMMs and PyTorch.

The attribute `halfwide.moe` is the function. So reach this package by `from halfwide.moe import ops`, which asks
`sys.modules`, and never by `import halfwide.moe.ops`, which follows attributes.
"""
