"""The plugin under the real vLLM at one rank: whom it serves, and whom it leaves alone."""

import gc
import logging
import os
import runpy
import shlex
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import halfwide as hw
from halfwide.integrations.dependencies import VLLM
from halfwide.integrations.vllm import dependency, register, warm_up
from tests.integrations.vllm.scenarios import SCENARIOS, assert_exact, served
from tests.integrations.vllm.support import (
    ENVIRONMENT,
    load_plugins,
    make_head,
    make_processor,
    states,
    tensor_parallel,
)
from tests.support.manual import blocks, run_examples

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("stock_torch", "stock")]


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """vLLM's LogitsProcessor class."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        with tensor_parallel(0, 1, tmp_path_factory.mktemp("gloo") / "store"):
            yield LogitsProcessor


@pytest.fixture
def stock(layer, monkeypatch):
    """vLLM's own method. Each test starts with it, as a new process would."""
    monkeypatch.setattr(layer, "_apply_head", layer._apply_head)
    monkeypatch.setattr(layer, "__init__", layer.__init__)
    monkeypatch.setattr(dependency, "_warned", set())
    monkeypatch.setattr(warm_up, "_warm", set())
    return layer._apply_head


@pytest.fixture
def said(monkeypatch):
    """The plugin's lines in vLLM's log."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    handler.addFilter(logging.Filter(dependency.log.name))
    parent = logging.getLogger("vllm")
    level = dependency.log.level
    monkeypatch.setattr(parent, "handlers", [handler])
    dependency.log.setLevel(logging.INFO)
    yield lines
    dependency.log.setLevel(level)


def assert_left_to_vllm(stock, processor, head, hidden):
    with hw.trace() as calls:
        found = processor(head, hidden, skip_gather=True)
    expected = stock(processor, head, hidden, None)
    assert not calls
    assert found.dtype == expected.dtype
    assert torch.equal(found, expected)


def assert_one_warning(said, *words):
    (line,) = said
    assert line.startswith("WARNING halfwide leaves head_dtype=float32 to vLLM")
    assert all(word in line for word in words), line


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_scenario(scenario, monkeypatch):
    load_plugins(monkeypatch)
    scenario()


def test_the_manuals_examples_ask_for_a_head_that_is_served(tmp_path, monkeypatch):
    """As far as the engine's arguments. The model is a folder of the same name, which holds only a config."""
    from transformers import Qwen3Config
    from vllm import EngineArgs, LLMEngine
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # made absolute, for the process that vLLM starts
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    Qwen3Config(architectures=["Qwen3ForCausalLM"], dtype="bfloat16").save_pretrained("Qwen/Qwen3-8B")
    monkeypatch.setattr(LLMEngine, "from_engine_args", start := Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        run_examples("docs/vllm.md")
    given = start.call_args.kwargs["engine_args"]

    (command,) = blocks("docs/vllm.md", "sh")
    switch, setting, _, _, *arguments = shlex.split(command.content)
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", *arguments])
    assert (parsed.model, switch) == (given.model, f"{dependency.SAMPLER_SWITCH}=1")

    head_dtype = given.create_model_config().head_dtype
    monkeypatch.setenv(*setting.split("="))
    load_plugins(monkeypatch)
    head, weight, _ = make_head()
    hidden = states(3)
    with served(head, 3, batch_invariant=True):
        assert_exact(make_processor(head_dtype)(head, hidden), hidden.double() @ weight.T)


def test_loading_twice_wraps_once(layer, stock, said, monkeypatch):
    load_plugins(monkeypatch)
    load_plugins(monkeypatch)
    assert layer._apply_head.__wrapped__ is stock
    assert not said


@pytest.mark.parametrize("words", ["V1 model runner", "new options ['mask']"])
def test_the_switch_gives_an_fp32_head_even_where_the_sampler_is_left_to_vllm(words, said, monkeypatch):
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    monkeypatch.setenv(dependency.SAMPLER_SWITCH, "1")
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", str(int("V1" not in words)))
    monkeypatch.setattr(Sampler, "__init__", lambda self, vocab_size, mask: None)
    stock_call = Sampler.__call__
    load_plugins(monkeypatch)
    head, weight, _ = make_head()
    hidden = states(3)
    with served(head, 3):
        assert_exact(make_processor(torch.bfloat16)(head, hidden), hidden.double() @ weight.T)
    assert Sampler.__call__ is stock_call
    assert said[0].startswith("WARNING halfwide leaves to vLLM's own sampler every batch")
    assert words in said[0]


def test_only_the_first_call_warms_up_and_no_weight_is_kept(said, monkeypatch):
    load_plugins(monkeypatch)
    head = make_head()[0]
    processor = make_processor()
    with hw.trace() as calls:
        for rows in (5, 9, 0):
            processor(head, states(rows))
    assert [call.problem.m for call in calls] == [1, 5, 9, 0]
    (line,) = said
    assert line.startswith("INFO halfwide serves the FP32 head (256 x 96, batch_invariant=False)")
    weight = weakref.ref(head.weight)
    del head
    gc.collect()
    assert weight() is None


def test_a_models_own_subclass_is_served(layer, monkeypatch):
    load_plugins(monkeypatch)
    head, weight, _ = make_head()
    hidden = states(3)
    with served(head, 3):
        assert_exact(make_processor(kind=type("Special", (layer,), {}))(head, hidden), hidden.double() @ weight.T)


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_inkling_is_served(vendor, monkeypatch):
    """Its file is run alone, since its package needs vLLM's binaries."""
    folder = Path(sys.modules["vllm"].__file__).parent / "models" / "inkling" / vendor
    kind = runpy.run_path(str(folder / "logits_processor.py"))["InklingLogitsProcessor"]
    load_plugins(monkeypatch)
    head, weight, _ = make_head()
    hidden = states(3)
    with served(head, 3):
        found = make_processor(kind=kind, logits_mup_width_multiplier=3.0)(head, hidden)
    assert_exact(found, hidden.double() @ weight.T / 3)


def test_a_subclass_that_ignores_an_fp32_head_dtype_is_an_error(layer, monkeypatch):
    load_plugins(monkeypatch)
    kind = type("Narrow", (layer,), {"forward": lambda self, head, hidden: hidden @ head.weight.T})
    head, _, _ = make_head()
    hidden = states(3)
    assert make_processor(torch.bfloat16, kind)(head, hidden).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match=r"Narrow computes torch\.bfloat16 logits by itself"):
        make_processor(kind=kind)(head, hidden)


def test_it_compiles_as_one_graph(monkeypatch):
    load_plugins(monkeypatch)
    head, weight, _ = make_head()
    hidden = states(3)
    with served(head, 3):
        found = torch.compile(make_processor(), fullgraph=True, backend="aot_eager")(head, hidden)
    assert_exact(found, hidden.double() @ weight.T)


@pytest.mark.parametrize(
    ("head_dtype", "dtype"),
    [
        (None, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float32),
    ],
    ids=str,
)
def test_other_dtypes_are_untouched(head_dtype, dtype, stock, said, monkeypatch):
    load_plugins(monkeypatch)
    assert_left_to_vllm(stock, make_processor(head_dtype), make_head(dtype)[0], states(3, dtype=dtype))
    assert not said


def test_a_weight_of_another_dtype_is_untouched(stock, said, monkeypatch):
    load_plugins(monkeypatch)
    assert_left_to_vllm(stock, make_processor(), make_head(torch.float32)[0], states(3))
    assert_one_warning(said, "weight is torch.float32")


def test_a_quantised_head_is_untouched(stock, monkeypatch):
    class Quantised:
        def apply(self, layer, hidden, bias):
            return hidden * 2

    load_plugins(monkeypatch)
    head = make_head()[0]
    head.quant_method = Quantised()
    assert_left_to_vllm(stock, make_processor(torch.bfloat16), head, states(3))
    with pytest.raises(ValueError, match="unquantized lm_head"):  # vLLM's own words
        make_processor()(head, states(3))


def test_only_cuda_and_rocm_are_served(layer, stock, said, monkeypatch):
    from vllm.platforms.interface import Platform, PlatformEnum

    platforms = {kind.name: type("Some", (Platform,), {"_enum": kind})() for kind in PlatformEnum}
    assert {name for name, platform in platforms.items() if dependency.is_served(platform)} == {"CUDA", "ROCM"}
    load_plugins(monkeypatch, on_gpu=False)
    assert layer._apply_head is stock
    assert not said


def test_a_head_off_the_gpu_is_untouched(stock, monkeypatch):
    from vllm.platforms import current_platform

    with monkeypatch.context() as patch:
        patch.setattr(current_platform, "device_type", "cuda")
        load_plugins(monkeypatch)
    assert_left_to_vllm(stock, make_processor(), make_head()[0], states(3))


@pytest.mark.parametrize(("allowed", "wrapped"), [("", False), ("halfwide", True)])
def test_vllm_plugins_switches_it(allowed, wrapped, layer, stock, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    load_plugins(monkeypatch)
    assert (layer._apply_head is not stock) == wrapped


@pytest.mark.parametrize("theirs_first", [True, False])
def test_another_plugins_registration_wins(theirs_first, layer, stock, said, monkeypatch):
    from vllm.model_executor import custom_op

    monkeypatch.setattr(custom_op, "op_registry_oot", {})
    theirs = type("Theirs", (layer,), {})
    steps = [lambda: load_plugins(monkeypatch), lambda: layer.register_oot(theirs, name="LogitsProcessor")]
    for step in reversed(steps) if theirs_first else steps:
        step()
    assert type(make_processor()) is theirs
    for _ in range(2):
        assert_left_to_vllm(stock, make_processor(), make_head()[0], states(3))
    assert_one_warning(said, "Theirs is registered")


def test_another_plugins_patch_wins(layer, stock, said, monkeypatch):
    def theirs(self, lm_head, hidden_states, embedding_bias):
        return stock(self, lm_head, hidden_states, embedding_bias)

    layer._apply_head = theirs
    load_plugins(monkeypatch)
    assert layer._apply_head is theirs
    assert_one_warning(said, f"{__name__} has already replaced")


CHANGES = {
    "has no _apply_head": lambda patch, layer: patch.delattr(layer, "_apply_head"),
    "takes (self, lm_head, hidden)": lambda patch, layer: patch.setattr(
        layer, "_apply_head", lambda self, lm_head, hidden: None
    ),
    "has no _get_logits": lambda patch, layer: patch.delattr(layer, "_get_logits"),
    "VLLM_BATCH_INVARIANT": lambda patch, layer: patch.delitem(
        sys.modules["vllm.envs"].environment_variables, "VLLM_BATCH_INVARIANT"
    ),
    "layers.logits_processor": lambda patch, layer: patch.setitem(sys.modules, layer.__module__, None),
    "op_registry_oot": lambda patch, layer: patch.delattr("vllm.model_executor.custom_op.op_registry_oot"),
    "AttributeError": lambda patch, layer: patch.setattr(sys.modules["vllm.platforms"], "_current_platform", object()),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_changed_vllm_gets_a_warning_and_no_patch(words, layer, said, monkeypatch):
    CHANGES[words](monkeypatch, layer)
    before = dict(vars(layer))
    load_plugins(monkeypatch)
    register()
    assert dict(vars(layer)) == before
    assert_one_warning(said, "vLLM has changed", words, VLLM.versions())


def test_a_renamed_head_dtype_gets_a_warning(layer, stock, said, monkeypatch):
    def renamed(self, lm_head, hidden_states, embedding_bias):
        return hidden_states

    layer._apply_head = type(renamed)(renamed.__code__, stock.__globals__)  # as if vLLM had written it
    load_plugins(monkeypatch)
    processor = make_processor()
    del processor.head_dtype
    assert_left_to_vllm(renamed, processor, make_head()[0], states(3))
    assert_one_warning(said, "has no head_dtype")
