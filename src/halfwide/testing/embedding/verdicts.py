"""Running one training step of an embedding module, and judging it against the oracle.

The oracle starts from the module's own state, so that errors don't build up over steps and bounds stay tight.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import halfwide as hw
from halfwide.testing.embedding import oracle
from halfwide.testing.embedding.oracle import Batch, Lookups, Model
from halfwide.testing.estimates import Estimate
from halfwide.testing.judging import Finding, Verdict, bits, combined, compared

Passes = Sequence[tuple[Batch, Tensor]]  # each batch with the gradient of its output


def train(bags: hw.nn.EmbeddingBags, passes: Passes) -> list[Tensor]:
    """One step, which takes several passes if the module accumulates. Returns each pass's output."""
    outputs = []
    for batch, gradient in passes:
        output = bags(batch.indices, batch.offsets, batch.per_sample_weights, batch_sizes=batch.batch_sizes)
        output.backward(gradient)
        outputs.append(output.detach())
    if len(passes) > 1:
        bags.step()
    return outputs


def _same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, map(bits, first), map(bits, second)))


def _holds(condition: bool, fault: str) -> Finding:
    return Finding(0.0, None if condition else fault)


def _columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor[:, None]


def _parameter(bags: hw.nn.EmbeddingBags) -> Tensor:
    weights: Tensor = getattr(bags, bags.storage_names.weights)
    return weights


def _state(bags: hw.nn.EmbeddingBags, table: int) -> list[Tensor]:
    return [_columns(tensor) for tensor in (bags.table_weights()[table], *bags.table_states()[table])]


def _judge_pass(
    model: Model, found: Lookups, old: Tensor, batch: Batch, gradient: Tensor, output: Tensor
) -> Iterator[Finding]:
    wanted = oracle.forward(found, old).stored(output.dtype)
    yield compared("the output of bag", output.flatten()[found.places], wanted)
    if batch.per_sample_weights is not None and batch.per_sample_weights.requires_grad:
        result = batch.per_sample_weights.grad
        if result is None:
            yield Finding(0.0, "the per-sample weights got no gradient")
            return
        wanted = oracle.sample_gradient(found, old, gradient, model.max_gradient).stored(result.dtype)
        yield compared("the gradient of per-sample weight", result[found.position, None], wanted, found.position)
        yield _holds(bool((result[found.skipped] == 0).all()), "a skipped lookup's weight got a gradient")


def _judge_rows(name: str, old: Tensor, new: Tensor, rows: Tensor, wanted: Estimate) -> Iterator[Finding]:
    yield compared(name, oracle.read_rows(new, rows).value, wanted, rows)
    strays = (bits(old) != bits(new)).any(1).index_fill_(0, rows, False).nonzero()[:4, 0].tolist()
    yield _holds(not strays, f"{name} changed in rows that no bag reads, such as {strays}")


def _judge_update(
    bags: hw.nn.EmbeddingBags, model: Model, table: int, old: list[Tensor], rows: Tensor, summed: Estimate, step: int
) -> Iterator[Finding]:
    assert bags.optimizer is not None
    line_dtype = model.line_dtype(table)
    weights, *moments = old
    before = oracle.read_rows(weights, rows, line_dtype), *(oracle.read_rows(moment, rows) for moment in moments)
    new_weights, *new_moments = oracle.update(bags.optimizer, float(bags.learning_rate), step, summed, *before)
    if line_dtype is not None and line_dtype != weights.dtype:
        new_weights = new_weights.stored(line_dtype, model.stochastic_rounding)
    wanted = [new_weights.stored(weights.dtype, model.stochastic_rounding)]
    # The weights are updated from the moments in FP32, so a moment's rounding adds to its own error only.
    wanted += [new.stored(moment.dtype, stochastic=True) for new, moment in zip(new_moments, moments, strict=True)]
    # Moments first: where they are wrong, so are the weights, and they say more about why.
    names = "the weight", "the first moment", "the second moment"
    for name, was, now, estimate in reversed(list(zip(names, old, _state(bags, table), wanted, strict=False))):
        yield from _judge_rows(name, was, now, rows, estimate)


def _judge_gradient(
    bags: hw.nn.EmbeddingBags, model: Model, table: int, old: Tensor, rows: Tensor, summed: Estimate
) -> Iterator[Finding]:
    yield _holds(torch.equal(bits(old), bits(bags.table_weights()[table])), "the weights changed with no optimizer")
    if (gradient := _parameter(bags).grad) is None:
        yield Finding(0.0, "the weights got no gradient")
        return
    start = sum(count * width for count, width in model.tables[:table])
    result = gradient.to_dense().flatten()[start : start + old.numel()].view(old.shape)
    yield compared("the gradient", result[rows], summed.stored(result.dtype), rows)
    yield _holds(not result.index_fill(0, rows, 0).any(), "rows that no bag reads got a gradient")


def _inputs(passes: Passes) -> list[Tensor]:
    return [tensor for batch, gradient in passes for tensor in (*batch, gradient) if isinstance(tensor, Tensor)]


def judge_step(bags: hw.nn.EmbeddingBags, model: Model, passes: Passes, tables: Sequence[int] | None = None) -> Verdict:
    """Train for one step and judge `tables`, or all of them. Each judged table is copied first."""
    old = {table: [tensor.clone() for tensor in _state(bags, table)] for table in tables or range(len(model.tables))}
    inputs = [tensor.detach().clone() for tensor in _inputs(passes)]
    steps = int(bags.steps)
    faults = int(bags.faults) + sum(int((oracle.repaired_offsets(b) != b.offsets).sum()) for b, _ in passes)
    for tensor in (_parameter(bags), *_inputs(passes)):
        tensor.grad = None
    with hw.trace() as calls:
        outputs = train(bags, passes)

    for (_, gradient), output in zip(passes, outputs, strict=True):
        if (output.shape, output.dtype) != (gradient.shape, gradient.dtype):
            return Verdict(calls, torch.nan, f"the output is {tuple(output.shape)} {output.dtype}")
    findings = [_holds(_same_bits(inputs, _inputs(passes)), "it wrote to the caller's tensors")]
    for table, state in old.items():
        found = [(oracle.lookups(model, batch, table), gradient) for batch, gradient in passes]
        faults += sum(lookups.bad_indices for lookups, _ in found)
        own: list[Finding] = []
        for (lookups, gradient), (batch, _), output in zip(found, passes, outputs, strict=True):
            own += _judge_pass(model, lookups, state[0], batch, gradient, output)
        rows, summed = oracle.row_gradients(found, model.max_gradient)
        if bags.optimizer:
            own += _judge_update(bags, model, table, state, rows, summed, steps + 1)
        else:
            own += _judge_gradient(bags, model, table, state[0], rows, summed)
        findings += [Finding(error, fault and f"in table {table}, {fault}") for error, fault in own]
    if bags.optimizer:
        findings.append(_holds(int(bags.steps) == steps + 1, f"steps went from {steps} to {int(bags.steps)}"))
    if len(old) == len(model.tables):
        findings.append(_holds(int(bags.faults) == faults, f"it counted {int(bags.faults)} faults, not {faults}"))
    return Verdict(calls, *combined(findings))


def judge_pipeline(bags: hw.nn.EmbeddingBags, twin: hw.nn.EmbeddingBags, steps: Sequence[Passes]) -> str | None:
    """Train with each step's batches prefetched a step ahead. Say where the bits part from those of `twin`."""
    outputs = []
    for passes, coming in zip([(), *steps], [*steps, ()], strict=True):
        for batch, _ in coming:
            bags.prefetch(batch.indices, batch.offsets, batch_sizes=batch.batch_sizes)
        outputs.append(train(bags, passes))
    for step, (passes, own) in enumerate(zip(steps, outputs[1:], strict=True), 1):
        if not _same_bits(own, train(twin, passes)):
            return f"with prefetching, the output of step {step} is not that of tables on the device"
    for table in range(len(bags.tables)):
        if not _same_bits(_state(bags, table), _state(twin, table)):
            return f"with prefetching, table {table} ends otherwise than it does on the device"
    return None
