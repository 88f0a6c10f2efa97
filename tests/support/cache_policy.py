"""Random calls on a module and on the model of its cache, which must agree after each.

Rows and gradients are small integers, so every type holds them and the numbers must be exact too.
"""

import itertools
import random

import torch

import halfwide as hw
from tests.support.cache_model import CacheModel, lines_of
from tests.support.checks import runs_on

ROWS = 9, 150, 7, 110
LOCATIONS = "device", "cached", "host", "cached"
FEATURES = 3, 0, 1, 2, 1
_FIRST_KEYS = [0, *itertools.accumulate(ROWS)]
_MOVES = {"prefetch": 3, "forward": 4, "evaluate": 3, "backward": 5, "drop": 0.5, "flush": 0.5, "forget": 0.1}
# It has hits, evictions of clean and dirty lines, and rows that find every line held.
OPENING = "forward", "backward", "prefetch", "prefetch", "forward", "evaluate", "backward", "flush", "evaluate"


def _draw_batch(chance, length, device):
    """One bag for each feature, and its keys. Small rows are the likelier, so that counts differ."""
    bags = [[int(ROWS[table] * chance.random() ** 1.5) for _ in range(length)] for table in FEATURES]
    keys = [_FIRST_KEYS[table] + row for table, bag in zip(FEATURES, bags, strict=True) for row in bag]
    return (torch.tensor(bags, device=device).flatten(), torch.arange(len(FEATURES) + 1, device=device) * length), keys


class _Pair:
    def __init__(self, bags, model, chance):
        self.bags, self.model, self.chance, self.waiting, self.graphs = bags, model, chance, [], []
        self.lengths = itertools.cycle([30, 15, 70, 4, 15, 4, 30])
        self.rows = torch.randint(-20, 21, (sum(ROWS), bags.tables[0][1])).float()
        for table, rows in zip(bags.table_weights(), self.rows.split(ROWS), strict=True):
            table.copy_(rows)

    def _planned(self):
        inputs, keys = _draw_batch(self.chance, next(self.lengths), self.bags.steps.device)
        return inputs, keys, self.model.prefetch(keys)

    def _look_up(self):
        inputs, keys, number = self.waiting.pop(0) if self.waiting else self._planned()
        self.model.forward(keys)
        output = self.bags(*inputs)
        assert torch.equal(output.detach().cpu(), self.rows[keys].unflatten(0, (len(FEATURES), -1)).sum(1).view(1, -1))
        return output, keys, number

    def prefetch(self):
        self.waiting.append(self._planned())
        self.bags.prefetch(*self.waiting[-1][0])

    def forward(self):
        self.graphs.append(self._look_up())

    def evaluate(self):
        with torch.no_grad():
            self.model.release(self._look_up()[2])

    def backward(self):
        if self.graphs:
            output, keys, number = self.graphs.pop(self.chance.randrange(len(self.graphs)))
            gradient = torch.randint(-1, 2, (len(FEATURES), self.rows.shape[1])).float()
            output.backward(gradient.view(1, -1).to(output.device))
            self.rows.index_add_(0, torch.tensor(keys), -gradient.repeat_interleave(len(keys) // len(FEATURES), 0))
            self.model.update(keys)
            self.model.release(number)

    def drop(self):
        if self.graphs:
            self.model.release(self.graphs.pop()[2])

    def flush(self):
        self.bags.flush()
        self.model.flush()

    def forget(self):
        self.flush()
        self.bags.reset_cache_states()
        self.model.forget()
        self.waiting.clear()


def check_policy(device, route, cache, moves=0, dtype=torch.float32, width=8, built_for=None):
    """The opening, and then this many random moves. The cache has the ways of `built_for`."""
    chance, arguments = random.Random(0), {"features": FEATURES, "locations": LOCATIONS, "dtype": dtype}
    with hw.options(target=built_for):
        bags = hw.nn.EmbeddingBags(
            [(rows, width) for rows in ROWS], hw.optim.SGD(1), cache=cache, device=device, **arguments
        )
    pair = _Pair(bags, CacheModel(bags.tables, LOCATIONS, bags.cache_shape, cache.algorithm), chance)
    names = [*OPENING, *chance.choices(list(_MOVES), list(_MOVES.values()), k=moves)]
    with runs_on(route):
        for done, name in enumerate(names, 1):
            getattr(pair, name)()
            assert lines_of(bags) == pair.model.lines(), f"after {' '.join(names[:done][-30:])}"
            assert bags.cache_statistics() == pair.model.statistics(), f"after {' '.join(names[:done][-30:])}"
        assert torch.equal(torch.cat(bags.table_weights()).float().cpu(), pair.rows)
    assert all(pair.model.statistics()[:8]), "something never happened"
    return bags
