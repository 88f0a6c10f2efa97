"""Playing a seeded script of calls on a module, to compare it with one whose tables lie elsewhere.

What a script sees is only copied as it goes, and compared at the end: waiting for a GPU would hide its races.
"""

import contextlib
import copy
import io
import random
import warnings
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.judging import bits
from tests.support.checks import runs_on

BATCHES = 8
# The methods of `Player`, with how often a script calls each.
MOVES = {
    **{"prefetch": 10, "train": 8, "forward": 8, "backward": 8, "evaluate": 3, "abandon": 1, "train_on_bad_input": 1},
    **{"flush": 1, "read": 1, "save": 1, "write": 1, "write_to_state_dict": 0.5, "write_to_old_view": 0.5},
    **{"load": 1, "copy": 0.5, "move_nowhere": 0.5},
}


class Move(NamedTuple):
    name: str
    seed: int  # of all its choices


def make_script(seed, length, moves=MOVES):
    chance = random.Random(seed)
    return [Move(name, chance.getrandbits(32)) for name in chance.choices(list(moves), list(moves.values()), k=length)]


def script_of(names):
    return [Move(name, seed) for seed, name in enumerate(names.split())]


def saved_tables(state, name="weights"):
    """Each table's part of an element-wise entry of a state dict, as its `format` describes it."""
    version, _, *numbers = state["format"].tolist()
    tables = [(*numbers[at : at + version + 1], 0)[:3] for at in range(0, len(numbers), version + 1)]
    parts = {}
    for on_host in {place for _, _, place in tables}:
        sizes = [rows * width for rows, width, place in tables if place == on_host]
        parts[on_host] = iter(state["host_" * on_host + name].split(sizes))
    return [next(parts[on_host]).view(rows, width) for rows, width, on_host in tables]


def contents(bags):
    """Copies of all that training changes, in an order that is the same wherever the tables lie."""
    moments = [moment for table in bags.table_states() for moment in table]
    return [tensor.clone() for tensor in (*bags.table_weights(), *moments, bags.steps, bags.faults)]


def same_bits(first, second):
    return all(torch.equal(bits(a).cpu(), bits(b).cpu()) for a, b in zip(first, second, strict=True))


class OneStream:
    def ordered(self, stream=None):
        return contextlib.nullcontext()

    loose = ordered

    def for_prefetch(self):
        return None

    def publish(self):
        pass


class ManyStreams:
    """Callers on several streams, which stall at random. They order only what a module without a cache would need."""

    def __init__(self, seed):
        self.chance, self.last = random.Random(seed), torch.cuda.current_stream()
        self.ordered_streams = [self.last, torch.cuda.Stream()]
        self.loose_streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    def _stalled(self, stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(self.chance.choice([0, 0, 10**6, 10**7]))
        return stream

    @contextlib.contextmanager
    def ordered(self, stream=None):
        stream = stream or self.chance.choice(self.ordered_streams)
        stream.wait_stream(self.last)
        self.last = stream
        with torch.cuda.stream(self._stalled(stream)):
            yield stream

    def loose(self):
        """For calls that only the cache sees, which it must put in order itself."""
        return torch.cuda.stream(self._stalled(self.chance.choice([self.last, *self.loose_streams])))

    def for_prefetch(self):
        return self.chance.choice([None, self._stalled(self.chance.choice(self.loose_streams))])

    def publish(self):
        """The module can't know when a caller's own write ends."""
        for stream in self.loose_streams:
            stream.wait_stream(self.last)


class Player:
    """Makes a script's moves on a module. Each takes a `random.Random`, and returns the tensors that it saw."""

    def __init__(self, bags, case, streams=None):
        self.bags, self.case, self.device, self.streams = bags, case, bags.steps.device, streams or OneStream()
        sized = [replace(case, bags=case.bags // (1 + number % 3)) for number in range(BATCHES)]
        self.passes = [cases.make_passes(own, self.device, step)[0] for step, own in enumerate(sized)]
        self.bad_pass = cases.make_passes(replace(case, faulty=True), self.device)[0]
        self.views, self.checkpoint = bags.table_weights(), copy.deepcopy(bags.state_dict())
        self.prefetched, self.graphs, self.retired, self.counters = [], [], [], []

    def play(self, script):
        """What each move saw, and last what every module that the script used ends with."""
        seen = []
        self.streams.publish()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", hw.BoundsWarning)
            for move in script:
                seen.append(getattr(self, move.name)(random.Random(move.seed)) or [])
        with self.streams.ordered():
            self._keep_counters()
            seen.append([tensor for bags in (*self.retired, self.bags) for tensor in contents(bags)])
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return seen

    def statistics(self):
        """The most that each counter reached."""
        return hw.CacheStatistics(*torch.stack(self.counters).amax(0).tolist()[:8], ())

    def _keep_counters(self):
        if self.bags.cache_shape:
            self.counters.append(self.bags.cache_counters())

    def _look_up(self, batch):
        weights = batch.per_sample_weights
        weights = None if weights is None else weights.detach().requires_grad_(torch.is_grad_enabled())
        return self.bags(batch.indices, batch.offsets, weights, batch_sizes=batch.batch_sizes), weights

    def _next_pass(self, chance):
        """Mostly the one that was prefetched for this forward."""
        other, strays = chance.randrange(BATCHES), chance.random() < 0.2
        planned = self.prefetched.pop(0) if self.prefetched else other
        return self.passes[other if strays else planned]

    def prefetch(self, chance):
        self.prefetched.append(chance.randrange(BATCHES))
        batch, _ = self.passes[self.prefetched[-1]]
        with self.streams.loose():
            copies = chance.random() < 0.4  # a loader may free or refill its buffers as soon as the call returns
            indices, offsets = (tensor.clone() if copies else tensor for tensor in batch[:2])
            self.bags.prefetch(indices, offsets, batch_sizes=batch.batch_sizes, stream=self.streams.for_prefetch())
            if copies and chance.random() < 0.3:
                indices.add_(1)

    def forward(self, chance):
        batch, gradient = self._next_pass(chance)
        with self.streams.ordered() as stream:
            output, weights = self._look_up(batch)
        self.graphs.append((self.bags, stream, output, gradient, weights, self.bags._ledger.writes))
        return [output.detach()]

    def backward(self, chance, which=None):
        """Of any forward so far. Now and then its graph is kept, to be run again."""
        if not self.graphs:
            return []
        which, keeps = chance.randrange(len(self.graphs)) if which is None else which, chance.random() < 0.1
        bags, stream, output, gradient, weights, writes = self.graphs[which] if keeps else self.graphs.pop(which)
        with self.streams.ordered(stream):
            if writes != bags._ledger.writes:  # the rows have changed, so the weights would be refused a gradient
                weights = None
            output.backward(gradient, retain_graph=keeps, inputs=[bags.anchor] if weights is None else None)
            if self.case.accumulate and chance.random() < 0.6:
                bags.step()
            return [] if weights is None else [weights.grad.clone()]

    def train(self, chance):
        return self.forward(chance) + self.backward(chance, which=-1)

    def abandon(self, chance):
        del self.graphs[:1]

    def evaluate(self, chance):
        batch, _ = self._next_pass(chance)
        with self.streams.ordered(), chance.choice([torch.no_grad, torch.inference_mode])():
            return [self._look_up(batch)[0]]

    def train_on_bad_input(self, chance):
        batch, gradient = self.bad_pass
        fatal = pytest.raises(IndexError) if self.case.bounds_mode == "fatal" else contextlib.nullcontext()
        del self.prefetched[:1]
        with self.streams.ordered(), fatal:
            if chance.random() < 0.5:
                self.bags.prefetch(batch.indices, batch.offsets, batch_sizes=batch.batch_sizes)
            self._look_up(batch)[0].backward(gradient)
            if self.case.bounds_mode == "fatal":
                self.bags.check_bounds()

    def flush(self, chance):
        with self.streams.loose():
            self.bags.flush()

    def read(self, chance):
        with self.streams.ordered():
            return contents(self.bags)

    def save(self, chance):
        with self.streams.ordered():
            self.checkpoint = {name: tensor.clone() for name, tensor in self.bags.state_dict().items()}
            return saved_tables(self.checkpoint)

    def _overwrite(self, tables, chance):
        for table in tables:
            table[chance.randrange(3) :: 3].fill_(chance.randrange(-16, 16) / 8)
        self.streams.publish()

    def write(self, chance):
        with self.streams.ordered():
            self._overwrite(self.bags.table_weights(), chance)

    def write_to_state_dict(self, chance):
        with self.streams.ordered():
            self._overwrite(saved_tables(self.bags.state_dict()), chance)

    def write_to_old_view(self, chance):
        with self.streams.ordered():
            self.bags.flush()
            self._overwrite(self.views, chance)
            self.bags.reset_cache_states()
        self.prefetched.clear()

    def load(self, chance):
        """With `assign`, the graphs that wait go on to train tensors that are no longer the module's."""
        with self.streams.ordered():
            self._keep_counters()
            assign = chance.random() < 0.3
            self.bags.load_state_dict(copy.deepcopy(self.checkpoint), assign=assign)
            if assign:
                self.views = self.bags.table_weights()
            self.streams.publish()

    def copy(self, chance):
        """The script goes on with the copy, and the graphs that wait with the original."""
        with self.streams.ordered():
            self._keep_counters()
            self.retired.append(self.bags)
            self.bags = chance.choice([copy.deepcopy, pickled])(self.bags)
            self.views = self.bags.table_weights()
            self.streams.publish()
        self.prefetched.clear()

    def move_nowhere(self, chance):
        """Trainers call `to` on a model that is already there. Views and waiting graphs must outlive that."""
        with self.streams.ordered():
            self._keep_counters()
            self.bags.to(self.device)
            self.streams.publish()


def pickled(bags):
    torch.save(bags, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def assert_same_sights(script, ours, theirs):
    names = [move.name for move in script] + ["the end"]
    for number, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        assert same_bits(own, other), f"they part at move {number}, after: {' '.join(names[: number + 1][-30:])}"
    assert all(tensor.float().isfinite().all() for tensor in ours[-1]), "NaNs are equal whatever was lost"


def check_script(case, script, device, route, streams=None):
    """A case's module must see just what it would with every table on the device. Returns the former's player."""
    with runs_on(route):
        theirs = Player(cases.make_bags(case.on_device, device), case).play(script)
        player = Player(cases.make_bags(case, device), case, streams)
        assert_same_sights(script, player.play(script), theirs)
    return player


def check_pressed(player):
    """A script that never filled the cache would show little."""
    statistics = player.statistics()
    assert 0 < statistics.unplaced_rows < statistics.missed_rows < statistics.rows
    assert statistics.written_rows
    assert statistics.unplaced_lookups


def check_early_writes(case, device):
    """With the plan of large tables, old dirty lines are written before their eviction, and can be trained again."""
    modules = bags, twin = [cases.make_bags(own, device) for own in (replace(case, sets=1), case.on_device)]
    ways, first = bags.cache_shape[1], case.model.features[0]
    table = bags.table_weights()[first]

    def step(rows):
        offsets = torch.tensor([0, *[len(rows)] * len(case.model.features)], device=device)
        for module in modules:
            module(torch.tensor(rows, device=device), offsets).sum().backward()

    with runs_on("triton") as calls:
        for rows in (range(8), range(8, ways), [ways] * ways):
            step(rows)
        assert bags.cache_statistics().written_rows == 8  # of which one was evicted
        assert torch.equal(table[:8], twin.table_weights()[first][:8])
        step(range(8))
        assert same_bits(contents(bags), contents(twin))
    assert all(call.config.writes_early for call in calls if call.op == "embedding_prefetch")
