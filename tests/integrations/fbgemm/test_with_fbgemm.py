"""The adapter's enums and modules in the hands of the real FBGEMM's code."""

import importlib
import inspect
import itertools
import subprocess
import sys

import pytest
import torch

from halfwide.integrations import fbgemm
from tests.integrations.fbgemm.support import CACHED, assert_equal, batch, split

pytestmark = pytest.mark.fbgemm

ENUMS = [name for name in fbgemm.__all__ if hasattr(getattr(fbgemm, name), "__members__") and name != "EmbOptimType"]
DTYPES = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
CONVERTER = "fbgemm_gpu.split_embedding_inference_converter"
TABLES = [(11, 16), (5, 32), (7, 8)]


@pytest.fixture(scope="module")
def real():
    name = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
    return pytest.importorskip(name, reason="FBGEMM level: run make test-fbgemm")


@pytest.mark.parametrize("name", ENUMS)
def test_members_equal_fbgemms_and_hash_alike(real, name):
    ours, theirs = getattr(fbgemm, name), getattr(real, name)
    for mine, other in itertools.product(ours, theirs):
        same = mine.name == other.name
        assert (mine == other, other == mine, mine != other, other != mine) == (same, same, not same, not same)
    assert set(ours) == set(theirs)
    assert [ours(member).name for member in theirs] == [member.name for member in theirs]


def arguments_for(library):
    """For each method of an enum, the arguments of some calls."""
    types = [{}, {"momentum1": library.SparseType.BF16, "momentum2": library.SparseType.FP16}]
    devices = [torch.device("cpu"), torch.device("cuda")]
    return {
        "from_str": [[key] for key in ("device", "managed_caching", "mean", "none", "MEAN", "")],
        "from_device_and_clf": list(itertools.product(devices, [-0.1, 0, 0.2, 1.0, 1.1])),
        "from_int": [[number] for number in range(-1, 11)],
        "from_dtype": list(itertools.product(DTYPES, [False, True])),
        "state_size_table": [[1], [6]],
        "state_size_nbytes": [[6], *itertools.product([1, 7], types)],
        "byte_offsets_along_row": list(
            itertools.product([1, 7], [library.SparseType.FP16, library.SparseType.INT4], types)
        ),
        "empty_states": [[[3, 5], [1, 6], each] for each in types],
        "ssd_state_splits": list(itertools.product([[(3, 1), (5, 6)]], types, [False, True])),
    }


def outcome(member, method, arguments):
    try:
        result = getattr(member, method)(*arguments)
    except ValueError:
        return ValueError
    if method == "default_config":
        return result.config, result.get("max_position")
    if method == "empty_states":
        return [[(state.shape, state.dtype) for state in states] for states in result]
    if method == "ssd_state_splits":
        fields = "dev_size", "host_size", "uvm_size", "placements", "offsets"
        return [([getattr(layout, field) for field in fields], *rest) for layout, *rest in result]
    return result


@pytest.mark.parametrize("name", ["SparseType", "OptimType", "EmbeddingLocation", "PoolingMode", "ComputeDevice"])
def test_every_method_of_an_enum_answers_as_fbgemms(real, name):
    theirs = getattr(real, name)
    methods = [key for key in vars(theirs) if key[0] != "_" and inspect.isroutine(getattr(theirs, key))]
    assert methods
    for member, method in itertools.product(theirs.__members__, methods):
        answers = []
        for library in (fbgemm, real):
            calls = arguments_for(library).get(method, [[]])
            answers.append([outcome(getattr(library, name)[member], method, arguments) for arguments in calls])
        assert answers[0] == answers[1], (member, method)


def test_fbgemms_module_takes_our_enums(real):
    arguments = {"optimizer": fbgemm.OptimType.EXACT_ADAGRAD, "weights_precision": fbgemm.SparseType.FP16}
    module = real.SplitTableBatchedEmbeddingBagsCodegen(split().embedding_specs, **arguments)
    assert module.weights_host.dtype == torch.float16
    assert [len(states) for states in module.split_optimizer_states()] == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("locations", [None, CACHED], ids=["plain", "cached"])
@pytest.mark.parametrize(("precision", "pruning"), [("INT4", None), ("INT8", 0.5), ("FP16", None), ("FP8", None)])
def test_the_inference_converter_converts(real, precision, pruning, locations):
    settings = {"tables": TABLES, "features": [0, 1, 2], "pooling_mode": "MEAN"}
    ours, theirs = split(**settings, locations=locations), split(**settings, library=real)
    given = batch(tables=TABLES, features=[0, 1, 2], dtype=torch.int32)
    ours(*given).sum().backward()  # a cache now has rows that are newer than the table's
    twin = split(**settings)
    twin(*given).sum().backward()
    theirs.load_state_dict(twin.state_dict(), strict=False)

    def converted(module, library):
        kind = library.SparseType[precision]
        make = importlib.import_module(CONVERTER).SplitEmbInferenceConverter
        net = torch.nn.Sequential(torch.nn.Sequential(module))
        return make(kind, pruning, quantization_config=kind.default_config()).convert_model(net)[0][0]

    quantised = converted(ours, fbgemm)
    assert type(quantised).__name__ == "IntNBitTableBatchedEmbeddingBagsCodegen"
    assert_equal(quantised(*given), converted(theirs, real)(*given))


@pytest.mark.parametrize("stored", ["FP16", "BF16", "NFP8"])
def test_narrow_tables_are_converted_by_their_values(real, stored):
    module = split(tables=[(5, 16)], features=[0], weights_precision=stored)
    rows = module.split_embedding_weights()[0].float()
    converter = importlib.import_module(CONVERTER).SplitEmbInferenceConverter(real.SparseType.INT4, None)
    (quantised,) = converter.convert_model(torch.nn.Sequential(module))
    error = quantised(torch.arange(5, dtype=torch.int32), torch.arange(6, dtype=torch.int32)) - rows
    half_a_level = (rows.amax(1) - rows.amin(1)) / 15 / 2
    assert (error.abs().amax(1) <= 1.05 * half_a_level).all()  # the scale and the output are rounded to FP16


def test_shared_tables_are_refused_since_the_converter_would_drop_their_map(real):
    converter = importlib.import_module(CONVERTER).SplitEmbInferenceConverter(real.SparseType.INT4, None)
    with pytest.raises(NotImplementedError, match=r"would drop feature_table_map=\[0, 0, 1"):
        converter.convert_model(torch.nn.Sequential(split(tables=TABLES)))


def test_the_converter_may_be_imported_first(real):
    program = (
        f"import torch, {CONVERTER} as converter, halfwide.integrations.fbgemm as ours\n"
        "net = torch.nn.Sequential(ours.SplitTableBatchedEmbeddingBagsCodegen([(4, 8, 3, 0)]))\n"
        "print(type(converter.SplitEmbInferenceConverter(ours.SparseType.INT4, None).convert_model(net)[0]).__name__)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "IntNBitTableBatchedEmbeddingBagsCodegen\n", done.stderr
