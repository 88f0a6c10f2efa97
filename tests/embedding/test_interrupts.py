"""Wherever a signal falls, the tables are as before or as after."""

import itertools
import signal
import sys

import pytest
import torch

import halfwide as hw
from halfwide.embedding.interrupts import uninterrupted


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell's background job starts with SIGINT ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def batch(first, device):
    return torch.arange(first, first + 32, device=device), torch.arange(33, device=device)


def trained(device):
    """The cache's one set is full of dirty lines."""
    settings = {"locations": "cached", "cache": hw.Cache(sets=1), "accumulate": True, "device": device}
    bags = hw.nn.EmbeddingBags([(200, 4)], hw.optim.Adagrad(1.0), **settings)
    bags.table_weights()[0].copy_(torch.arange(800.0).view(200, 4))
    bags(*batch(0, device)).sum().backward()
    bags.step()
    bags(*batch(16, device)).sum().backward()
    return bags


def contents(bags):
    saved = bags.state_dict()
    return [saved[name].tolist() for name in ("host_weights", "host_first_moment", "steps")]


def signalled_at(place, action):
    """Send Ctrl-C as the `place`-th of halfwide's functions is entered or left. Says whether there were so many."""
    events = itertools.count()

    def profile(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("halfwide.") and event in ("call", "return")
        if is_ours and "kernels" not in frame.f_globals["__name__"] and next(events) == place:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


ACTIONS = {
    "prefetch": lambda bags, device: bags.prefetch(*batch(100, device)),
    "forward": lambda bags, device: bags(*batch(100, device)),
    "step": lambda bags, device: bags.step(),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_ctrl_c_leaves_every_row_whole(name, routed):
    before, done = contents(trained(routed)), trained(routed)
    ACTIONS[name](done, routed)
    after = contents(done)
    done.step()
    for place in itertools.count(step=5 if routed == "cuda" else 17):
        bags = trained(routed)
        if not signalled_at(place, lambda bags=bags: ACTIONS[name](bags, routed)):
            break
        assert contents(bags) in (before, after), place
        bags.step()  # and the gradient was used once or not at all
        assert contents(bags) == contents(done), place
    assert place > 50


def test_every_held_signal_reaches_its_own_handler_afterwards():
    seen = []
    earlier = signal.signal(signal.SIGTERM, handler := lambda number, frame: seen.append("saved"))

    def write():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            seen.append("written")

    with pytest.raises(KeyboardInterrupt):
        write()
    assert signal.signal(signal.SIGTERM, earlier) is handler
    assert seen == ["written", "saved"]
