"""`optimizer_state_dtypes`."""

import pytest
import torch

from halfwide.integrations.fbgemm import SparseType, arguments
from tests.integrations.fbgemm.support import (
    CACHED,
    MIXED,
    SAME_WIDTH,
    assert_equal,
    default_route,
    split,
    state_of,
    trained,
)

FP32, BF16 = torch.float32, torch.bfloat16
NARROW = {"momentum1": SparseType.BF16, "momentum2": SparseType.BF16}


def types(module):
    (found,) = {tuple(state.dtype for state in table) for table in module.split_optimizer_states()}
    return found


@pytest.mark.parametrize(
    ("optimizer", "given", "wanted"),
    [
        ("PARTIAL_ROWWISE_ADAM", {"momentum1": SparseType.BF16}, (BF16, FP32)),
        ("ADAM", {"momentum1": SparseType.FP32, "momentum2": SparseType.BF16}, (FP32, BF16)),
        ("EXACT_ROWWISE_ADAGRAD", NARROW, (BF16,)),
    ],
)
def test_each_momentum_has_its_own_type(optimizer, given, wanted, device):
    with default_route(device):
        narrow, wide = (
            trained(split(device, locations=MIXED, optimizer=optimizer, optimizer_state_dtypes=own), device, [1])
            for own in (given, None)
        )
    assert types(narrow) == wanted
    assert {narrow.state_dict()[f"momentum1_{place}"].dtype for place in ("dev", "host", "uvm")} == {wanted[0]}
    assert_equal(narrow.split_embedding_weights(), wide.split_embedding_weights())
    torch.testing.assert_close(state_of(narrow), state_of(wide), rtol=torch.finfo(BF16).eps, atol=0)  # one place


def test_it_has_no_effect_without_momenta():
    given, plain = (split(tables=SAME_WIDTH, optimizer="NONE", optimizer_state_dtypes=own) for own in (NARROW, None))
    assert_equal(given.state_dict(), plain.state_dict())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("locations", [None, MIXED, CACHED], ids=["plain", "same", "other"])
@pytest.mark.parametrize(("saved", "own", "dtype"), [(None, NARROW, BF16), (NARROW, None, FP32)], ids=["down", "up"])
def test_a_checkpoint_is_converted_to_the_modules_types(saved, own, dtype, locations, assign, device):
    settings = {"optimizer": "PARTIAL_ROWWISE_ADAM"}
    source = trained(split(device, locations=MIXED, optimizer_state_dtypes=saved, **settings), device)
    module = split(device, locations=locations, optimizer_state_dtypes=own, seed=1, **settings)
    module.load_state_dict(source.state_dict(), assign=assign)
    wanted = [[state.to(dtype) for state in table] for table in source.split_optimizer_states()]
    assert_equal(module.split_optimizer_states(), wanted)


def test_the_room_for_a_cache_counts_two_bytes_for_each(monkeypatch):
    taken = []
    monkeypatch.setattr(arguments, "room_for_cache", lambda device, reserved, tables: taken.append(tables))
    for given in (None, NARROW):
        split(locations=CACHED, optimizer="ADAM", optimizer_state_dtypes=given)
    assert taken == [20 * (4 + 4 + 4), 20 * (4 + 2 + 2)]  # the table at home has 20 elements
