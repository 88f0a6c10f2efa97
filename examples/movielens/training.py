"""Training one model, and measuring it."""

import torch

import halfwide as hw


def auc(scores, labels):
    """The chance that a liked movie scores above a disliked one. A tie counts half."""
    liked, disliked = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(disliked, liked) + torch.searchsorted(disliked, liked, right=True)
    return int(below.sum()) / (2 * len(liked) * len(disliked))


def batches(data, size, epochs, seed, device, rank=0, ranks=1):
    """This rank's share of each training batch, and all held-out ratings. Every run gets these, in this order."""
    generator = torch.Generator().manual_seed(seed)
    count = len(data.training.labels)
    orders = [torch.randperm(count, generator=generator)[: count - count % size] for _ in range(epochs)]
    training = [data.training.batch(chosen[rank::ranks], device) for chosen in torch.cat(orders).split(size)]
    held_out = torch.arange(len(data.held_out.labels)).split(1024)
    return training, [data.held_out.batch(chosen, device) for chosen in held_out]


@torch.no_grad()
def evaluate(model, held_out):
    scores = torch.cat([model(batch.indices, batch.offsets) for batch in held_out])
    return auc(scores, torch.cat([batch.labels for batch in held_out]))


def train(model, training, held_out, points, advance):
    """The held-out AUC along the way, and each op's routes. The tables train themselves, in the backward pass."""
    top = [parameter for name, parameter in model.named_parameters() if "top." in name]
    optimizer = torch.optim.Adam(top, lr=2e-3)
    curve = []
    measured = {len(training) * point // points for point in range(1, points + 1)}
    with hw.trace() as calls:
        for step, (indices, offsets, labels) in enumerate(training, start=1):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(indices, offsets), labels).backward()
            optimizer.step()
            if step in measured:
                curve.append([step, round(evaluate(model, held_out), 6)])
            advance()
    routes = sorted({f"{call.op}: {call.route}" for call in calls})
    _, last_auc = curve[-1]
    return {"auc": last_auc, "curve": curve, "routes": routes}
