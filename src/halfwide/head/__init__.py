"""The language-model head, with FP32 logits.

The public functions are in `api`, `listed` and `sampling`. `calls` checks their arguments, and `schedule` picks what
to keep for backward. A call then goes through `autograd` and `ops`, which finds its plan, to its algorithm in `passes`.
That calls the `steps.Steps` of a route: `launch.route` starts the kernels, and `reference` does the same in plain
PyTorch. `statistics` has the formulas.
"""
