"""`to_inference`, with the real FBGEMM's inference class on the CPU."""

import pytest
import torch

import halfwide as hw
from halfwide.integrations.fbgemm import SparseType, inference, to_inference
from tests.integrations.fbgemm.support import CACHED, SHARED, batch, dense, split, trained

pytestmark = [pytest.mark.fbgemm, pytest.mark.filterwarnings("ignore:To copy construct")]  # in FBGEMM's quantiser

TABLES = [(11, 16), (5, 32), (7, 16)]
LEVELS = {"INT8": 255, "INT4": 15, "INT2": 3, "FP16": 2**11}
MODULES = {
    "cached": lambda: trained(split(tables=TABLES, locations=CACHED, pooling_mode="MEAN"), tables=TABLES),
    "dense": lambda: dense(tables=TABLES, pooling_mode="MEAN"),
    "native": lambda: hw.nn.EmbeddingBags(TABLES, features=SHARED, pooling="mean", dtype=torch.bfloat16),
}


@pytest.fixture(autouse=True)
def real():
    pytest.importorskip("fbgemm_gpu", reason="FBGEMM level: run make test-fbgemm")


@pytest.mark.parametrize("precision", LEVELS)
@pytest.mark.parametrize("kind", MODULES)
def test_the_copy_pools_to_within_half_a_level(kind, precision, monkeypatch):
    monkeypatch.setattr(inference, "_ELEMENTS_AT_ONCE", 64)
    tables, given = MODULES[kind](), batch(tables=TABLES, dtype=torch.int32)
    found = to_inference(tables, SparseType[precision])(*given)
    with torch.no_grad():
        widest = max(float(2 * table.abs().max()) for table in tables.table_weights())
        # FP16's rounding of a row's scale and offset adds up to 2^-10 of its range.
        torch.testing.assert_close(found, tables(*given), rtol=0, atol=widest * (0.5 / LEVELS[precision] + 2**-10))


def test_unpooled_rows_come_in_the_type_asked_for():
    tables = hw.nn.EmbeddingBags([(5, 8)], pooling="none")
    given = torch.arange(5, dtype=torch.int32), torch.tensor([0, 5], dtype=torch.int32)
    found = to_inference(tables, SparseType.FP16, output_dtype=SparseType.FP16)(*given)
    assert torch.equal(found, tables.table_weights()[0].half())


@pytest.mark.parametrize("value", [1e5, torch.nan])
def test_a_value_beyond_fp16_is_refused(value):
    tables = hw.nn.EmbeddingBags(TABLES)
    tables.table_weights()[1][4, 3] = value
    with pytest.raises(ValueError, match="table 1 has a value that is not finite in FP16"):
        to_inference(tables)


def test_other_widths_types_and_modules_are_refused():
    with pytest.raises(ValueError, match="INT4 widths to be multiples of 8; table 0 has 12"):
        to_inference(hw.nn.EmbeddingBags([(5, 12)]), SparseType.INT4)
    with pytest.raises(NotImplementedError, match=r"precision=SparseType\.BF16"):
        to_inference(hw.nn.EmbeddingBags(TABLES), SparseType.BF16)
    with pytest.raises(TypeError, match="got Linear"):
        to_inference(torch.nn.Linear(4, 4))
    with pytest.raises(TypeError, match="such as padding_idx"):
        to_inference(hw.nn.EmbeddingBag(5, 8, padding_idx=0, optimizer=hw.optim.SGD()))
