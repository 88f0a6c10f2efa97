"""Tuning tables: reading them, what they may change, and writing them from many processes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.bench import search
from halfwide.cli.explain import explain_linear
from halfwide.dispatch import races, tables
from halfwide.dispatch.options import Options
from halfwide.dispatch.routes import choose
from halfwide.gemm.records import tuning_key
from tests.support.vendor import as_rocm_build

SAMPLE = (Path(__file__).parents[1] / "data" / "tuning-v1.json").read_text()
CARD = hardware.from_target("gfx1100")
BF16 = torch.bfloat16


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFWIDE_TUNING", str(tmp_path / "table.json"))
    return tmp_path / "table.json"


@pytest.fixture(autouse=True)
def _with_hipblaslt(monkeypatch):
    """The rule then picks `blas`, which no entry of the sample does."""
    as_rocm_build(monkeypatch, "Cublaslt")


def plan(rows, n=4096, k=4096, target="gfx1100", **arguments):
    with hw.options(target=target):
        return explain_linear(rows, n, k, BF16, **arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_version_1_table_is_followed_however_it_was_saved(encoding, newline, table):
    table.write_text(SAMPLE, encoding=encoding, newline=newline)
    assert [plan(rows).route for rows in (256, 257, 384, 385)] == ["blas", "widen", "widen", "blas"]
    assert str(table) in plan(300).why
    config = plan(9, bias=True, out_dtype=BF16, precise=True).config
    assert (config.block_n, config.block_k, config.k_chunk) == (32, 128, 256)


def test_options_outrank_a_table(table):
    table.write_text(SAMPLE)
    with hw.options(avoid="widen"):
        assert plan(300).route == "blas"
    with hw.options(route="triton"):
        assert plan(300).route == "triton"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "can't be read"),
        ("", "not valid JSON"),
        (SAMPLE[:200], "not valid JSON"),
        ("[]", '"format": "halfwide-tuning"'),
        (SAMPLE.replace('"version": 1', '"version": 2'), "has version 2"),
        (SAMPLE.replace("gfx1100", "gfx942"), "another device.*gfx942"),
        (SAMPLE.replace(": 48", ": 42"), "another device.*42"),
        (SAMPLE.replace('"entries"', '"entry"'), "corrupt"),
        (SAMPLE.replace('"widen"', '"cublas"'), "corrupt.*cublas"),
        (SAMPLE.replace('"config": null', '"config": 7'), "corrupt.*384x4096x4096"),
    ],
    ids=lambda value: None if value is None or len(value) < 40 else "sample",
)
def test_an_unusable_table_is_ignored_with_its_name_and_the_cause(text, cause, table):
    if text is not None:
        table.write_text(text)
    with pytest.warns(hw.TuningWarning, match=rf"table\.json.*{cause}"):
        assert plan(300).route == "blas"
    assert plan(301).route == "blas"  # a second warning would be an error here


def install(table, call, entry):
    tables.merge(table, call.problem.hardware, {"mm": {tuning_key(call.problem): entry}}, {})


@pytest.mark.parametrize(
    ("promise", "route"), [("precise", "blas"), ("batch_invariant", "blas"), ("batch_invariant", "widen")]
)
def test_no_table_can_move_a_promise_to_a_route_that_would_break_it(promise, route, tmp_path):
    before = plan(300, **{promise: True})
    install(tables.user_path(CARD), before, {"route": route})
    assert plan(300, **{promise: True}) == before


@pytest.mark.parametrize("change", [{"chunk": 0}, {"split": True}, {"block_k": 512}, {"kernel": "hopper"}])
def test_no_table_can_make_up_a_config(change):
    before = plan(300, precise=True)
    install(tables.user_path(CARD), before, {"route": "triton", "config": before.config.tunable() | change})
    assert plan(300, precise=True).config == before.config


def measured_on(name, sample=SAMPLE):
    return sample.replace("a sample; nothing in it was measured", name)


def test_a_shipped_table_serves_only_its_model_of_card_and_a_users_serves_any(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path)
    (tmp_path / "gfx1100-48.json").write_text(measured_on("RX 7900 XTX"))
    (tmp_path / "gfx1100-48-pro.json").write_text(measured_on("PRO W7900", SAMPLE.replace('"widen"', '"triton"')))
    cards = [replace(CARD, name=name) for name in ("RX 7900 XTX", "PRO W7900", "RX 7900")]

    def routes():
        found = (tables.lookup(card, "mm", "384x4096x4096 bfloat16->float32 rows,columns,rows") for card in cards)
        return [entry and entry.route for entry in found]

    assert routes() == ["widen", "triton", None]
    assert [races.path_for(card) is not None for card in cards] == [False, False, True]  # the last is calibrated
    tables.user_path(CARD).parent.mkdir()
    tables.user_path(CARD).write_text(SAMPLE)
    tables.loaded.cache_clear()
    assert routes() == ["widen"] * 3


def test_the_users_table_outranks_the_shipped_one_and_off_drops_both(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path)
    (tmp_path / "gfx1100-48.json").write_text(measured_on("AMD Radeon RX 7000"))
    shipped = plan(300)
    assert (shipped.route, "shipped" in shipped.why) == ("widen", True)
    with monkeypatch.context() as off:
        off.setenv("HALFWIDE_TUNING", "off")
        tables.loaded.cache_clear()
        assert plan(300).route == "blas"
    install(tables.user_path(CARD), shipped, {"route": None})
    assert plan(300).route == "blas"


@pytest.mark.parametrize("path", sorted(tables.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_every_entry_of_a_shipped_table_takes_effect(path):
    device = json.loads(path.read_text())["device"]
    card = replace(hardware.from_target(device["arch"]), compute_units=device["compute_units"], name=device["name"])
    for op, entries in tables.read(path, card).items():
        part = search.PARTS[op]
        problems = [problem for suite in part.suites.values() for problem in suite(False, card, torch.device("meta"))]
        assert set(entries) <= set(map(part.op.tuning_key, problems))
        for problem in problems:
            if (entry := entries.get(part.op.tuning_key(problem))) and entry["route"]:
                call, _ = choose(part.op, problem, Options())
                config = call.config.tunable() if call.route == "triton" else None
                assert (call.route, config) == (entry["route"], entry["config"])


def test_a_failed_write_leaves_the_old_table(table, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    table.write_text(SAMPLE)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tables.merge(table, CARD, {"mm": {"new": {"route": None}}}, {})
    assert table.read_text() == SAMPLE
    assert {path.name for path in table.parent.iterdir()} <= {"table.json", "table.json.lock"}


RANK = """
import sys
from dataclasses import replace
from pathlib import Path
from halfwide import hardware
from halfwide.dispatch import tables

print("ready", flush=True)
input()
path, card = Path(sys.argv[1]), hardware.from_target("gfx1100")
for index in range(15):
    tables.merge(path, card, {"mm": {f"rank {sys.argv[2]}, {index}": {"route": "blas"}}}, {})
    tables.read(path, card)
"""


@pytest.mark.stress
def test_eight_ranks_write_at_once_and_lose_nothing(table):
    table.write_text(SAMPLE.replace('"mm": {', '"later_op": {"x": {"route": "torch"}}, "mm": {'))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, table, str(rank)], **pipes) for rank in range(8)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    for rank in ranks:
        rank.communicate(timeout=120)
    assert [rank.returncode for rank in ranks] == [0] * 8
    entries = json.loads(table.read_text())["entries"]
    assert (len(entries["mm"]), len(entries["later_op"])) == (3 + 8 * 15, 1)
