"""In this process: what TorchRec can import and trace once `fbgemm_gpu` is provided, and what is refused."""

import ast
import contextlib
import importlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

import halfwide.integrations.torchrec
from halfwide.integrations.fbgemm import provide_fbgemm_gpu
from halfwide.integrations.fbgemm.provided import operators
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import Setup, Table
from tests.integrations.without_fbgemm.cases import OURS, assert_same, cases
from tests.support.manual import run_examples
from tests.support.ranks import joined

pytestmark = [pytest.mark.without_fbgemm, pytest.mark.usefixtures("stock_torch")]

SETUP = Setup((Table("a", 50, 16),))


@pytest.fixture(scope="module", autouse=True)
def torchrec(tmp_path_factory):
    if "REAL_FBGEMM" not in os.environ:
        pytest.skip("run make test-without-fbgemm")
    with pytest.raises(ImportError, match=r"(?s)No module named 'fbgemm_gpu'.*provide_fbgemm_gpu"):
        _ = halfwide.integrations.torchrec.EmbeddingBagCollectionSharder
    provide_fbgemm_gpu()
    with joined(tmp_path_factory.mktemp("rank")):
        yield importlib.import_module("torchrec")


def test_the_pages_examples():
    names = run_examples("docs/without-fbgemm.md")
    assert names["swapped"].values().tolist() == [3, 4, 3, 7, 99]


def test_a_second_call_changes_nothing():
    first = sys.modules["fbgemm_gpu"]
    provide_fbgemm_gpu()
    assert sys.modules["fbgemm_gpu"] is first


def test_all_that_torchrec_names_is_there(torchrec):
    texts = [path.read_text(encoding="utf-8") for path in Path(torchrec.__file__).parent.rglob("*.py")]
    assert set(re.findall(r"ops\.fbgemm\.(\w+)", "".join(texts))) <= {*operators.OPERATORS, *operators.ABSENT}
    nodes = (node for text in texts if "from fbgemm_gpu" in text for node in ast.walk(ast.parse(text)))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and f"{node.module}".startswith("fbgemm_gpu")]
    assert imports
    for node in imports:
        assert {alias.name for alias in node.names} <= set(vars(importlib.import_module(node.module)))


def test_what_is_absent_raises_by_name():
    from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
    from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs

    for name in operators.ABSENT:
        with pytest.raises(NotImplementedError, match=rf"torch\.ops\.fbgemm\.{name};"):
            getattr(torch.ops.fbgemm, name)(torch.zeros(1))
    with pytest.raises(NotImplementedError, match="SSDTableBatchedEmbeddingBags"):
        SSDTableBatchedEmbeddingBags([(4, 4)])
    with pytest.raises(NotImplementedError, match="QuantizedCommCodec for fp8"):
        get_qcomm_codecs(QCommsConfig(CommType.FP8))
    with pytest.raises(ModuleNotFoundError, match=r"fbgemm_gpu\.uvm"):
        importlib.import_module("fbgemm_gpu.uvm")


@pytest.mark.parametrize(("place", "tables"), [(0, "Split"), ("everywhere", "Dense")])
def test_torchrecs_own_sharders_point_to_ours(place, tables):
    with pytest.raises(NotImplementedError, match=rf"{tables}TableBatched.*halfwide\.integrations\.torchrec"):
        models.build(SETUP.each(place=place), ours=False)


def test_a_misspelt_setting_is_not_blamed_on_fbgemm():
    with pytest.raises(TypeError, match=r"learning_rat.*check fused_params"):
        models.build(SETUP.given(learning_rat=0.1))


def test_meta_and_fake_tensors_get_the_shapes_and_types():
    """Neither can be read, so none of these calls reads a value either."""

    def described(case):
        return tree_map_only(torch.Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype), case.call(OURS))

    for case in cases(dtype=torch.int32):
        if not case.waits:
            assert described(case.to("meta")) == described(case), case
            with FakeTensorMode(shape_env=ShapeEnv()) as mode:
                fake = described(tree_map_only(torch.Tensor, mode.from_tensor, case))
            assert fake == described(case), case


def test_one_compiled_graph_serves_batches_of_any_size():
    ops = torch.ops.fbgemm
    order, block_sizes = torch.tensor([1, 0]), torch.tensor([4, 5])

    def step(lengths, ids, weights):
        lengths, ids, weights = ops.permute_2D_sparse_data(order, lengths, ids, weights, ids.numel())
        lengths, ids, weights, *_ = ops.block_bucketize_sparse_features(
            lengths, ids, False, False, block_sizes, 2, weights
        )
        return ops.jagged_to_padded_dense(weights * ids, [ops.asynchronous_complete_cumsum(lengths)], [3])

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for samples, stance in (5, contextlib.nullcontext), (7, lambda: torch.compiler.set_stance("fail_on_recompile")):
        lengths = torch.randint(1, 4, (2, samples))
        ids = torch.randint(8, (int(lengths.sum()),))
        weights = torch.rand(len(ids), requires_grad=True)
        with stance():
            both = [each(lengths, ids, weights) for each in (compiled, step)]
        assert_same(*((dense, torch.autograd.grad(dense.square().sum(), weights)) for dense in both))
