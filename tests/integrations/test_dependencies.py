"""How an integration fails when its dependency is missing or has changed, and the table of versions that were tried.

The dependencies here are mocks, or the real transformers and PEFT with a part changed. The others' own suites change
a part of those.
"""

import enum
import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from halfwide import torch_check
from halfwide.integrations import HostChangedError, dependencies, fbgemm, megatron, torchrec, trl, verl, vllm
from halfwide.integrations import transformers as ours
from halfwide.integrations.dependencies import (
    ACCELERATE,
    FBGEMM,
    MEGATRON,
    PEFT,
    TORCHREC,
    TRANSFORMERS,
    TRL,
    VERL,
    VLLM,
    Dependency,
)
from tests.support.commands import run, run_json
from tests.support.dependencies import change_message, raises_changed
from tests.support.models import tiny_model

ROOT = Path(__file__).parents[2]
MOCK = Dependency("Mock", "mock_library", in_ci=("1.10.0",), once=("1.9.2",))
LAYERS = """
def project(hidden, weight): ...
class Head:
    def forward(self, hidden): ...
"""


@pytest.fixture
def mock_dependency(tmp_path, monkeypatch):
    """Puts a package of version 99.0, with these modules and no others, in a dependency's place."""
    taken = []

    def loaded():
        return [name for name in sys.modules if name.split(".")[0] in taken]

    def install(dependency, **modules):
        taken.append(dependency.package.split(".")[0])
        for name in [*loaded(), *(name for name in sys.modules if name.startswith(f"{torchrec.__name__}."))]:
            monkeypatch.delitem(sys.modules, name)
        folder = tmp_path.joinpath(*dependency.package.split("."))
        folder.mkdir(parents=True)
        for name, text in ({"__init__": "__version__ = '99.0'"} | modules).items():
            (folder / f"{name}.py").write_text(text, encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for name in loaded():
        del sys.modules[name]


def test_the_message_names_the_change_the_versions_tried_and_the_one_found(mock_dependency):
    mock_dependency(MOCK, layers=LAYERS)
    with pytest.raises(HostChangedError) as raised:
        MOCK.find("layers", "Tail")
    versions = "(halfwide was tried with Mock 1.9.2, 1.10.0; found 99.0)"
    assert str(raised.value) == f"Mock has changed: there is no mock_library.layers.Tail {versions}"


def test_each_check_passes_what_is_there_and_names_what_is_not(mock_dependency):
    mock_dependency(MOCK, layers=LAYERS)
    project = MOCK.find("layers", "project")
    head = MOCK.find("layers", "Head")
    checks = [
        (MOCK.module, "layers", "gone.layers", "there is no mock_library.gone.layers"),
        (lambda name: MOCK.read(head(), name), "forward", "bias", "Head has no bias"),
        (lambda name: MOCK.read(head, name), "forward", "bias", "Head has no bias"),
        (lambda name: MOCK.check_takes(project, name), "weight", "bias", "project takes no bias"),
        (
            lambda names: MOCK.check_signature(project, ("older",), names),
            ("hidden", "weight"),
            ("hidden",),
            r"project takes \(hidden, weight\), not \(hidden\)",
        ),
    ]
    for check, there, absent, what in checks:
        check(there)
        with raises_changed(MOCK, what):
            check(absent)


def test_a_missing_requirement_of_the_dependency_is_no_change(mock_dependency):
    mock_dependency(MOCK, layers="import missing_requirement")
    with pytest.raises(ModuleNotFoundError, match="missing_requirement"):
        MOCK.module("layers")


ENTRIES = [
    pytest.param(TRANSFORMERS, ours.register_experts, id="experts"),
    pytest.param(TRANSFORMERS, lambda: ours.use_fused_loss(torch.nn.Linear(2, 2)), id="loss"),
    pytest.param(TRANSFORMERS, lambda: ours.use_fp32_head(torch.nn.Linear(2, 2)), id="head"),
    pytest.param(TRL, trl.use_fp32_logprobs, id="trl"),
    pytest.param(MEGATRON, megatron.experts_spec, id="megatron"),
    pytest.param(MEGATRON, megatron.loss_processor, id="megatron's loss"),
    pytest.param(VERL, verl.use_fp32_logprobs, id="verl"),
    pytest.param(TORCHREC, lambda: torchrec.EmbeddingBagCollectionSharder, id="torchrec"),
]


@pytest.mark.parametrize(("dependency", "enter"), ENTRIES)
def test_a_dependency_whose_modules_have_moved(dependency, enter, mock_dependency):
    mock_dependency(dependency)
    with pytest.raises(HostChangedError, match=r"found 99\.0") as raised:
        enter()
    raised.match(change_message(dependency, f"there is no {dependency.package}"))


@pytest.mark.parametrize("error", ["ModuleNotFoundError", "OSError"])
@pytest.mark.parametrize(("dependency", "enter"), ENTRIES)
def test_a_dependency_that_cannot_be_imported(dependency, enter, error, mock_dependency):
    mock_dependency(dependency, __init__=f"raise {error}('the cause')")
    with pytest.raises(
        ImportError, match=f"{dependency.name} is needed, and can't be imported: the cause .*{dependency.tried[-1]}"
    ):
        enter()


@pytest.mark.parametrize(
    ("modules", "what"), [({}, "there is no vllm.platforms"), ({"platforms": "1 / 0"}, "raised ZeroDivisionError")]
)
def test_a_changed_vllm_is_a_warning_since_it_loads_the_plugin_for_everyone(
    modules, what, mock_dependency, monkeypatch
):
    mock_dependency(VLLM, **modules)
    warnings = []
    monkeypatch.setattr(vllm.dependency, "_warned", set())
    monkeypatch.setattr(vllm.dependency.log, "warning", lambda text, *values: warnings.append(text % values))
    vllm.register()
    (warning,) = warnings
    assert re.search(change_message(VLLM, what), warning)
    assert "found 99.0" in warning


def test_what_a_newer_fbgemm_hands_over_is_refused_with_its_version(mock_dependency):
    mock_dependency(FBGEMM)
    importlib.import_module(FBGEMM.package)
    specs = [(5, 4, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)]
    versions = re.escape(f"tried with FBGEMM {', '.join(FBGEMM.tried)}; found 99.0")
    with pytest.raises(NotImplementedError, match=f"PoolingMode.MAX .*{versions}"):
        fbgemm.SplitTableBatchedEmbeddingBagsCodegen(specs, pooling_mode=enum.IntEnum("PoolingMode", ["MAX"]).MAX)
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(specs)
    with pytest.raises(RuntimeError, match=rf"unexpected \['momentum3'\].*{versions}"):
        tables.load_state_dict(tables.state_dict() | {"momentum3_host": torch.zeros(20)})


# transformers, PEFT and accelerate


def test_a_model_without_a_method_that_all_of_them_had(monkeypatch):
    model = tiny_model()
    for name, use in {
        "get_output_embeddings": ours.use_fp32_head,
        "set_experts_implementation": ours.use_experts,
    }.items():
        for kind in type(model).__mro__:
            if name in vars(kind):
                monkeypatch.delattr(kind, name)
        with raises_changed(TRANSFORMERS, f"LlamaForCausalLM has no {name}"):
            use(model)


def test_a_loss_that_now_reads_its_logits():
    model = ours.use_fused_loss(tiny_model())
    tokens = torch.ones(1, 4, dtype=torch.long)
    model.loss_function = lambda logits, **_: logits.logsumexp(-1)
    with pytest.raises(TypeError, match=rf"uses logits\.logsumexp.*{re.escape(TRANSFORMERS.versions())}"):
        model(tokens, labels=tokens)


@pytest.fixture
def moe(monkeypatch):
    """transformers' module of experts, whose registry is put back afterwards."""
    from transformers.integrations import moe

    monkeypatch.setattr(moe.ExpertsInterface, "_global_mapping", dict(moe.ExpertsInterface._global_mapping))
    return moe


@pytest.mark.parametrize(
    ("name", "changed", "what"),
    [
        ("grouped_mm_experts_forward", lambda self, hidden_states, routing: None, r"takes \(self, hidden_states, rout"),
        ("use_experts_implementation", lambda experts_class, has_bias: None, "takes no is_transposed"),
    ],
)
def test_experts_with_another_interface(name, changed, what, moe, monkeypatch):
    monkeypatch.setattr(moe, name, changed)
    with raises_changed(TRANSFORMERS, what):
        ours.use_experts(tiny_model("mixtral"))


def test_a_model_that_takes_only_the_built_in_experts(moe, monkeypatch):
    monkeypatch.delitem(moe.ExpertsInterface._global_mapping, "halfwide", raising=False)
    monkeypatch.setattr(moe.ExpertsInterface, "register", lambda name, forward: None)
    with raises_changed(TRANSFORMERS, "MixtralForCausalLM refuses a registered implementation"):
        ours.use_experts(tiny_model("mixtral"))


def test_a_new_option_stops_only_the_experts_that_use_it(moe, monkeypatch):
    model = ours.use_experts(tiny_model("mixtral"))
    tokens = torch.ones(1, 4, dtype=torch.long)
    experts = model.model.layers[0].mlp.experts
    expected = model(tokens).logits
    monkeypatch.setattr(moe, "use_experts_implementation", lambda is_transposed, has_bias, has_shift=False: None)
    ours.register_experts()
    experts.has_shift = False
    assert torch.equal(model(tokens).logits, expected)
    experts.has_shift = True
    with raises_changed(TRANSFORMERS, "MixtralExperts has the new option has_shift=True"):
        model(tokens)


@pytest.mark.parametrize("field", ["scaling", "lora_variant"])
def test_an_adapter_with_a_renamed_field(field):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["lm_head"]))
    delattr(model.get_output_embeddings(), field)
    with raises_changed(PEFT, f"Linear has no {field}"):
        ours.use_fused_loss(model)


def test_a_hook_that_keeps_the_forward_under_another_name():
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = tiny_model()
    del add_hook_to_module(model.lm_head, ModelHook())._old_forward
    with raises_changed(ACCELERATE, "has no _old_forward"):
        ours.use_fused_loss(model)


# The table


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_table_has_the_versions_that_ci_installs():
    variables = re.findall(r"\b(?:NEWEST_|ROCM_)?([A-Z]+) ?[:?]?= ?(\d[\d.]*\d)\s", read("Makefile") + read(".ci/run"))
    pins = re.findall(r'"(\w+)==([\d.]+)"', read("pyproject.toml") + read("scripts/make_venv.py"))
    installed = {(name.upper(), version) for name, version in variables + pins if name not in ("mypy", "ruff")}
    named = {name: dependency for name, dependency in vars(dependencies).items() if isinstance(dependency, Dependency)}
    assert set(named.values()) == set(dependencies.DEPENDENCIES)
    assert installed == {(name, version) for name, dependency in named.items() for version in dependency.in_ci}


def test_the_manual_has_the_table():
    section = read("docs/install.md").partition("## Versions tried")[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")][2:]
    found = [(name.strip(), *(tuple(re.findall(r"\d+\.\d+\.\d+", cell)) for cell in cells)) for name, *cells in rows]
    assert found == [(dependency.name, dependency.in_ci, dependency.once) for dependency in dependencies.DEPENDENCIES]


def test_no_floor_is_older_than_what_was_tried():
    project = tomllib.loads(read("pyproject.toml"))["project"]
    floors = dict(re.findall(r"(\w+)>=([\d.]+)", str([project["dependencies"], project["optional-dependencies"]])))
    floors["torch"] = ".".join(map(str, torch_check.OLDEST))
    for dependency in (dependencies.TORCH, TRANSFORMERS):
        assert floors[dependency.package].split(".") == dependency.tried[0].split(".")[:2]


def test_doctor_shows_each_version_and_says_which_are_untried(mock_dependency):
    mock_dependency(TRL)
    importlib.import_module("trl")
    report = run_json("doctor")
    found = {row["name"]: row for row in report["hosts"]}
    assert list(found) == [dependency.name for dependency in dependencies.DEPENDENCIES]
    assert found["torch"]["installed"] == torch.__version__
    assert found["TRL"] == {"name": "TRL", "installed": "99.0", "tried": TRL.tried}
    (advice,) = [line for line in report["advice"] if "not been tried" in line]
    assert "TRL 99.0" in advice
    assert ("torch" in advice) == (torch.__version__.partition("+")[0] not in dependencies.TORCH.tried)
    assert re.search(r"TRL +99\.0 +1\.16\.0", run("doctor").stdout)
