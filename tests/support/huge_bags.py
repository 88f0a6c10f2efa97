"""Tables of over 2^31 elements, of which only a few rows are ever touched. The other pages cost no memory."""

import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import OPTIMIZERS, BagCase
from halfwide.testing.embedding.verdicts import judge_step
from tests.support.checks import runs_on


class SpreadBags(hw.nn.EmbeddingBags):
    """Shows every `stride`th row of its tables, as if there were no others."""

    def __init__(self, tables, stride, *args, **kwargs):
        super().__init__([(rows * stride, width) for rows, width in tables], *args, **kwargs)
        self.stride = stride

    def forward(self, indices, *args, **kwargs):
        return super().forward(indices * self.stride, *args, **kwargs)

    def table_weights(self):
        return [table[:: self.stride] for table in super().table_weights()]

    def table_states(self):
        return [[moment[:: self.stride] for moment in moments] for moments in super().table_states()]


def huge_case(width, optimizer, dtype, repeats=()):
    """It reads each of the first table's first 17 rows."""
    repeats = (*repeats, *[1] * (17 - len(repeats)))
    return BagCase(((18, width), (2, width)), optimizer, 5, 1, dtype=dtype, weighted=True, repeats=repeats)


def check_huge_tables(case, device, route):
    """One step of a `huge_case`, spread so that the first table's row 16 and all after it lie past element 2^31."""
    stride = 2**27 // case.tables[0][1] + 1
    arguments = {"dtype": case.dtype, "out_dtype": case.out_dtype, "locations": case.locations, "cache": case.cache}
    bags = SpreadBags(case.tables, stride, OPTIMIZERS[case.optimizer], **arguments, device="meta")
    for name in ("first_moment", "second_moment"):  # `to_empty` would zero them, and so touch every page
        if (moment := getattr(bags, name)) is not None:
            setattr(bags, name, torch.empty(moment.shape, device=device))
    bags.to_empty(device=device)
    for table, moments in zip(bags.table_weights(), bags.table_states(), strict=True):
        for tensor in (table, *moments):
            tensor.uniform_(0.1, 2)
    assert bags.table_weights()[0][16].storage_offset() > 2**31
    with runs_on(route):
        verdict = judge_step(bags, case.model, cases.make_passes(case, device))
    assert verdict.fault is None, verdict.fault
