"""The provided operators and classes beside FBGEMM's CPU build, bit for bit."""

import importlib
import sys

import pytest
import torch

from halfwide.integrations.fbgemm import SparseType, provide_fbgemm_gpu
from halfwide.integrations.fbgemm.provided import codec, operators, package, pooled
from tests.integrations.without_fbgemm.cases import OURS, WIDTHS, Case, assert_same, variants, with_gradients

pytestmark = pytest.mark.fbgemm

# FBGEMM has these only for GPUs. test_operators.py compares them with loops in Python.
GPU_ONLY = {"jagged_unique_indices", "keyed_jagged_index_select_dim1"}
# FBGEMM's pass no gradient, or for the last read out of bounds in backward.
FORWARD_ONLY = (
    "block_bucketize",
    "jagged_index_select",
    "permute_1D",
    "segment_sum_csr",
    "permute_2D_sparse_data-repeated",
)
VARIANTS = {name: same for name, same in variants().items() if same[0].op not in GPU_ONLY}


@pytest.fixture(scope="module", autouse=True)
def fbgemm():
    pytest.importorskip("fbgemm_gpu", reason="FBGEMM level: run make test-fbgemm")


def real(path, name):
    return getattr(importlib.import_module(f"fbgemm_gpu.{path}"), name)


@pytest.mark.parametrize("name", VARIANTS)
def test_results_and_gradients(name):
    for case in VARIANTS[name]:
        if name.startswith(FORWARD_ONLY):
            assert_same(case.call(OURS), case.call(torch.ops.fbgemm))
        else:
            assert_same(
                *(with_gradients(case, lambda case, ops=ops: case.call(ops)) for ops in (OURS, torch.ops.fbgemm))
            )


def test_the_schemas_are_fbgemms():
    for name in operators.OPERATORS:
        ours, theirs = (str(getattr(ops, name).default._schema).partition("::")[2] for ops in (OURS, torch.ops.fbgemm))
        assert ours == theirs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_provided_name_is_fbgemms():
    unknown = [
        f"{name}.{own}"
        for name, module in package.build().items()
        for own, value in vars(module).items()
        if not (own.startswith("__") or isinstance(value, package.ProvidedModule))
        and not hasattr(importlib.import_module(name), own)
    ]
    assert not unknown
    assert dict(package.BackendType.__members__) == dict(real("tbe.ssd", "BackendType").__members__)
    assert vars(package.RESParams()) == vars(real("split_table_batched_embeddings_ops_training", "RESParams")())


@pytest.mark.parametrize(
    ("path", "ours"),
    [
        ("permute_pooled_embedding_modules", pooled.PermutePooledEmbeddings),
        ("permute_pooled_embedding_modules_split", pooled.PermutePooledEmbeddingsSplit),
    ],
)
def test_the_permuting_classes(path, ours):
    case = Case("", "", (torch.randn(5, sum(WIDTHS)),))
    both = [kind(WIDTHS, [2, 0, 3, 1]) for kind in (ours, real(path, ours.__name__))]
    assert_same(*(with_gradients(case, lambda case, each=each: each(*case.arguments)) for each in both))


@pytest.mark.parametrize("loss_scale", [None, 100.0])
@pytest.mark.parametrize("precision", ["FP32", "FP16", "BF16"])
def test_the_codec(precision, loss_scale):
    ours = codec.QuantizedCommCodec(SparseType[precision], loss_scale)
    theirs = real("quantize_comm", "QuantizedCommCodec")(real("quantize_comm", "SparseType")[precision], loss_scale)
    tensor = torch.cat([torch.randn(99), torch.tensor([1e-7, 1e6, -torch.inf])])
    assert_same(*((sent := each.encode(tensor), each.decode(sent)) for each in (ours, theirs)))
    assert ours.quantized_dtype == theirs.quantized_dtype


def test_it_refuses_to_shadow_the_real_one():
    with pytest.raises(RuntimeError, match=r"would shadow a real FBGEMM: .* is imported"):
        provide_fbgemm_gpu()
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "fbgemm_gpu")
        with pytest.raises(RuntimeError, match=r"it is installed at .*fbgemm_gpu"):
            provide_fbgemm_gpu()
        patch.setitem(sys.modules, "fbgemm_gpu", None)
        with pytest.raises(RuntimeError, match=r"torch\.ops\.fbgemm\.\w+ is registered"):
            provide_fbgemm_gpu()
