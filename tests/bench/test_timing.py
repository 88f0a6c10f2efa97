import torch

from halfwide.bench import timing


def test_variants_take_turns_in_both_orders():
    order = []
    timing.device_microseconds({name: lambda name=name: order.append(name) for name in "ab"}, torch.device("cpu"))
    assert "".join(order).endswith("abbaabba")
