"""The language-model head, with FP32 logits.

A loss goes from `api` through `autograd` and `ops`, which finds its plan, to `schedule`. That is the algorithm. It
calls the `steps.Steps` of a route: `launch.route` starts the kernels, and `reference` does the same in plain PyTorch.
`statistics` has the formulas.
"""
