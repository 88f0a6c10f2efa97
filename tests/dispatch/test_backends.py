"""Which backend of the `triton` route runs, how one is forced, and what the caller is told. Shown on `mm`."""

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch import tables, toolchain
from halfwide.dispatch.options import BACKENDS_OF_OP, decode, encode, from_environment
from halfwide.embedding import routes as embedding
from halfwide.gemm import records
from halfwide.gemm.routes import MM
from halfwide.grouped.routes import GROUPED_MM, GROUPED_WGRAD
from halfwide.head.routes import LOGPROBS
from halfwide.jagged import routes as jagged
from halfwide.moe.routes import MOE
from tests.support.checks import rand

PROMPT, DECODE = 2048, 8


@pytest.fixture(autouse=True)
def _known_triton(monkeypatch):
    monkeypatch.setattr(toolchain, "triton_version", lambda: "3.6.0")


def plan(tokens, features=4096, target="sm_90", **options):
    x, weight = (torch.empty(rows, features, dtype=torch.bfloat16, device="meta") for rows in (tokens, 4096))
    with hw.options(target=target, **options):
        return hw.explain(hw.linear, x, weight, batch_invariant=True)


@pytest.mark.parametrize(
    ("arguments", "chosen", "other", "reason"),
    [
        ((PROMPT,), "sm90", "portable", "sm90 is written for this GPU"),
        ((DECODE,), "portable", "sm90", "beat TMA at decode size"),
        ((PROMPT, 4095), "portable", "sm90", "16-byte boundaries"),
        ((PROMPT, 4096, "gfx942"), "portable", "sm90", "which gfx942 lacks"),
        ((PROMPT, 4096, "sm_100"), "portable", "sm90", "which sm_100 lacks"),
    ],
)
def test_the_record_names_the_backend_and_why_not_the_other(arguments, chosen, other, reason, monkeypatch):
    monkeypatch.setenv("HALFWIDE_TUNING", "off")
    call = plan(*arguments)
    assert (call.route, call.backend, call.config.backend) == ("triton", chosen, chosen)
    assert list(call.other_backends) == [other]
    assert reason in call.other_backends[other]
    assert f"backend {chosen}" in str(call)
    assert reason in str(call)


@pytest.mark.parametrize("tokens", [PROMPT, DECODE])
@pytest.mark.parametrize("forced", ["sm90", "portable"])
def test_forcing_overrules_speed(tokens, forced):
    call = plan(tokens, backend=forced)
    assert call.backend == forced
    assert all("is forced by the backend option" in reason for reason in call.other_backends.values())


def test_a_forced_backend_that_refuses_raises():
    with pytest.raises(hw.RouteError, match=r"forced to the sm90 backend.*16-byte boundaries"):
        plan(PROMPT, 4095, backend="sm90")


def test_forcing_a_backend_leaves_other_routes_alone():
    with hw.options(backend="sm90"), hw.trace() as calls:
        hw.mm(rand(4, 8), rand(8, 4))
    assert [(call.route, call.backend) for call in calls] == [("widen", None)]


def test_a_tuning_table_picks_a_backend_unless_one_is_forced():
    card = hardware.from_target("sm_90")
    tuned = plan(PROMPT, backend="portable")
    entry = {"route": "triton", "config": tuned.config.tunable()}
    tables.merge(tables.user_path(card), card, {"mm": {records.tuning_key(tuned.problem): entry}}, {})
    call = plan(PROMPT)
    assert call.config == tuned.config
    assert "says a tuning table" in call.other_backends["sm90"]
    assert plan(PROMPT, backend="sm90").backend == "sm90"


def test_the_variable_and_nested_blocks():
    forced = dict(decode(encode(from_environment({"HALFWIDE_BACKEND": "portable,mm=sm90"}))).backend)
    assert forced == dict.fromkeys(BACKENDS_OF_OP, "portable") | {"mm": "sm90"}
    with hw.options(backend="portable"):
        assert plan(PROMPT, backend={"logprobs": "sm90"}).backend == "portable"
        assert plan(PROMPT, backend={"mm": "sm90"}).backend == "sm90"


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ("hopper", "no backend is named 'hopper'"),
        ({"mm": "nvidia"}, "mm has no backend 'nvidia'"),
        ("sm90,portable", "more than one backend"),
    ],
)
def test_a_bad_name_is_refused(selection, message):
    with pytest.raises(ValueError, match=message), hw.options(backend=selection):
        pass


def test_the_options_know_every_backend_of_every_op():
    bags = embedding.FORWARD, embedding.UPDATE, embedding.SAMPLE_GRAD, embedding.PREFETCH, embedding.FLUSH
    ops = MM, LOGPROBS, GROUPED_MM, GROUPED_WGRAD, MOE, *bags
    ops += tuple(own.op for own in (jagged.OFFSETS, jagged.PERMUTE, jagged.BUCKETIZE, jagged.INVERT, jagged.COLUMNS))
    assert {op.name: tuple(op.routes["triton"].backends) for op in ops} == BACKENDS_OF_OP
