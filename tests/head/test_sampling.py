"""`sample`: its distribution, what a draw follows, and its log-probs. `test_cases` holds each token to float64's."""

import math

import numpy as np
import pytest
import torch

import halfwide as hw
from halfwide.head.reference_selection import philox
from halfwide.testing.head import sampling
from halfwide.testing.head.cases import ALIGNED, logprobs
from halfwide.testing.head.operands import LORA_SCALING, make
from halfwide.testing.head.sampling import SampleCase, truncate
from tests.head.test_autograd import compiled
from tests.support.logprobs import assert_same_bits, fused_on


def from_logits(logits, rows=1):
    """hidden, weight and bias that give each row these logits."""
    zeros = (torch.zeros(count, 8, dtype=torch.bfloat16, device=logits.device) for count in (rows, len(logits)))
    return *zeros, logits


def test_philox_gives_its_authors_known_answers():
    """The first words of Random123's test vectors."""
    ones, digits = [2**32 - 1] * 4, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    seeds, counters = torch.tensor([0, -1, 0x299F31D0_A4093822]), torch.tensor([[0] * 4, ones, digits])
    assert philox(seeds, *counters.unbind(1)).tolist() == [0x6627E8D5, 0x408F276D, 0xD16CFE09]


def chi_squared_excess(counts, expected):
    """In standard deviations. Classes that expect under 5 draws are pooled."""
    is_rare = expected < 5
    counts, expected = (torch.cat([own[~is_rare], own[is_rare].sum(0, keepdim=True)]) for own in (counts, expected))
    terms = ((counts - expected).square() / expected)[expected > 0]
    return (float(terms.sum()) - (len(terms) - 1)) / math.sqrt(2 * (len(terms) - 1))


@pytest.mark.parametrize(
    ("varied", "settings"),
    [
        ("row", {}),
        ("seed", {"temperature": 1.7, "top_k": 40}),
        ("position", {"temperature": 0.8, "top_p": 0.9}),
        ("row", {"min_p": 0.02, "top_k": 100, "top_p": 0.95}),
    ],
    ids=str,
)
def test_draws_have_the_filtered_distribution(varied, settings, device):
    """The logits span three groups, and have ties and masked classes."""
    draws = 6000 if device == "cpu" else 200_000
    logits = torch.randn(600).mul(4).round().div(2).index_fill(0, torch.arange(0, 600, 7), -math.inf).to(device)
    steps = torch.arange(draws, device=device)
    seeds = {"row": {"seed": 5}, "seed": {"seed": steps}, "position": {"seed": 5 + 0 * steps, "position": steps}}
    with fused_on("torch" if device == "cpu" else "triton"):
        found = hw.sample(*from_logits(logits, draws), **seeds[varied], **settings)
    log_p = (logits.double() / settings.get("temperature", 1)).log_softmax(0)
    filters = {"top_k": 600, "top_p": 1.0, "min_p": 0.0} | settings
    (kept,) = truncate(log_p[None], *(torch.tensor([[filters[name]]], device=device) for name in list(filters)[:3]))
    counts = found.token.bincount(minlength=600)
    assert not counts[kept == 0].any()
    assert chi_squared_excess(counts, draws * kept / kept.sum()) < 4
    assert chi_squared_excess(counts, draws * kept**0.9 / (kept**0.9).sum()) > 4  # so the test has power


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 1}, [1, 300]),
        ({"top_k": 3}, [0, 1, 2, 299, 300]),
        ({"top_p": 0.51}, [0, 1, 2, 299, 300]),
        ({"top_p": 0.49}, [1, 300]),
        ({"top_p": 1e-50}, [1, 300]),
        ({"min_p": 1.0}, [1, 300]),
        ({"top_k": 3, "top_p": 0.55}, [1, 300]),  # of what top-k leaves, these two hold 4/7
        ({"top_k": 7}, [0, 1, 2, 3, 4, 299, 300]),
        ({"top_k": 100}, [0, 1, 2, 3, 4, 299, 300]),
    ],
    ids=str,
)
def test_classes_that_tie_with_a_filters_last_are_kept(settings, kept, head_device):
    mass = torch.zeros(301, device=head_device)
    mass[[1, 300]], mass[[0, 2, 299]], mass[[3, 4]] = 4.0, 2.0, 1.0
    found = hw.sample(*from_logits(mass.log()), seed=3, **settings)
    assert int(found.token) in kept
    torch.testing.assert_close(found.truncated_logprob, (mass[found.token] / mass[kept].sum()).log())


def _hiding_from_the_sample(logits):
    """The kernel's sample takes every other run of four."""
    return torch.where(torch.arange(len(logits)) // 4 % 2 == 0, logits, logits + 1)


@pytest.mark.parametrize(
    "make_logits",
    [
        pytest.param(lambda normal: 7 * normal, id="peaked"),
        pytest.param(lambda normal: normal.round(), id="too many ties to set aside"),
        pytest.param(lambda normal: _hiding_from_the_sample(normal), id="the edge is over the guess"),
        pytest.param(lambda normal: -_hiding_from_the_sample(normal), id="the edge is under the guess"),
    ],
)
def test_top_p_is_exact_where_a_sample_of_the_row_misleads(make_logits, head_device):
    logits = make_logits(torch.randn(16384)).to(head_device)
    found = hw.sample(*from_logits(logits), seed=3, top_p=0.9)
    settings = (torch.tensor([[value]], device=head_device) for value in (len(logits), 0.9, 0.0))
    (kept,) = truncate(logits.double().log_softmax(0)[None], *settings)
    wanted = (kept[found.token] / kept.sum()).log().float()
    torch.testing.assert_close(found.truncated_logprob, wanted, rtol=0, atol=4e-6)


def test_greedy_takes_the_lowest_id_and_scores_it_at_a_temperature_of_1(head_device):
    logits = torch.zeros(900, device=head_device).index_fill(0, torch.tensor([800, 300, 301], device=head_device), 2)
    found = hw.sample(*from_logits(logits, 2), seed=0, temperature=0, top_p=0.1)
    assert (found.token.tolist(), found.truncated_logprob.tolist()) == ([300, 300], [0, 0])
    torch.testing.assert_close(found.logprob, logits.log_softmax(0)[[300, 300]])


def test_a_request_draws_the_same_in_any_batch_and_place(head_device):
    hidden, weight, bias, keywords = sampling.make(SampleCase(8, 300, 16, own_seeds=True), head_device)

    def draw(rows):
        own = {name: value[rows] if torch.is_tensor(value) else value for name, value in keywords.items()}
        return hw.sample(hidden[rows], weight, bias, batch_invariant=True, **own)._asdict()

    whole = draw(list(range(8)))
    for rows in ([5], [7, 1, 1, 0]):
        assert_same_bits(draw(rows), {name: values[rows] for name, values in whole.items()})


def test_its_logprob_has_the_trainers_bits(head_device):
    case = logprobs(70, 389, ALIGNED, bias=torch.float32, rank=4, temperature="each", padding=3)
    given, targets, temperature, *_ = make(case, head_device)
    hidden, weight, bias = given["hidden"], given["weight"], given["bias"]
    keywords = {"softcap": 30.0, "scale": 0.7, "lora": hw.LoRA(given["a"], given["b"], LORA_SCALING), "vocab_size": 389}
    keywords["batch_invariant"] = True
    found = hw.sample(hidden[:3], weight, bias, seed=1, temperature=temperature[:3], top_p=0.9, **keywords)
    targets[:3] = found.token
    trained, _ = hw.logprobs(hidden, weight, targets, bias, temperature=temperature, return_entropy=True, **keywords)
    assert torch.equal(found.logprob, trained[:3])
    assert not found.logprob.requires_grad


@pytest.mark.parametrize("mode", ["raw", "tempered", "truncated"])
def test_listed_logprobs_have_the_trainers_bits_and_leave_the_draw_alone(mode, head_device):
    hidden, weight = (torch.randn(rows, 16, device=head_device).bfloat16() for rows in (3, 600))
    temperature = torch.tensor([1.0, 0.7, 0.0], device=head_device)
    keywords = {"seed": 1, "temperature": temperature, "top_k": 3, "batch_invariant": True}
    plain = hw.sample(hidden, weight, **keywords)
    found = hw.sample(
        hidden[None], weight, top_logprobs=6, logprobs_mode=mode, **keywords | {"temperature": temperature[None]}
    )
    assert (found.rank.shape, found.ids.shape) == ((1, 3), (1, 3, 7))
    assert torch.equal(found.token[0], plain.token)
    heat = 1.0 if mode == "raw" else temperature.masked_fill(temperature == 0, 1)
    trained = hw.logprobs_at(hidden, weight, found.ids[0], temperature=heat, batch_invariant=True)
    uncut = slice(2, 3) if mode == "truncated" else slice(0, 3)
    assert torch.equal(found.logprobs[0, uncut], trained[uncut])
    if mode == "truncated":
        assert torch.equal(found.logprobs[0, :2, 0], plain.truncated_logprob[:2])
        assert found.logprobs[0, :2, 1:].isfinite().tolist() == [[True] * 3 + [False] * 3] * 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"top_logprobs": -1}, "top_logprobs must be at least 0"),
        ({"top_logprobs": 1025}, "top_logprobs must be at most 1024"),
        ({"top_logprobs": 1, "logprobs_mode": "processed"}, "logprobs_mode must be"),
        ({"logprobs_mode": "raw"}, "needs top_logprobs"),
    ],
    ids=str,
)
def test_a_bad_listing_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        hw.sample(*from_logits(torch.zeros(5)), seed=0, **keywords)


_RAW = {"temperature": 0.5, "top_logprobs": 2, "logprobs_mode": "raw"}


@pytest.mark.parametrize("settings", [_RAW, {"top_k": 5, "top_p": 0.5}, {"temperature": 0}], ids=str)
def test_a_row_with_no_distribution_shows_it_and_spares_the_others(settings, head_device):
    hidden, weight, _, _ = sampling.make(SampleCase(3, 300, 16), head_device)
    wanted = hw.sample(hidden, weight, seed=1, **settings)
    hidden[1, 2] = torch.nan
    found = hw.sample(hidden, weight, seed=1, **settings)
    assert_same_bits(*({name: own[::2] for name, own in each._asdict().items()} for each in (found, wanted)))
    masked = hw.sample(*from_logits(torch.full((300,), -math.inf, device=head_device)), seed=1, **settings)
    for spoiled, row in ((found, 1), (masked, 0)):
        assert 0 <= spoiled.token[row] < 300
        assert all(own[row].isnan().all() for own in spoiled if own.is_floating_point())


def test_shapes_a_module_and_seeds_of_64_bits():
    head = hw.nn.LMHead(16, 300, dtype=torch.bfloat16, softcap=5.0)
    hidden = torch.randn(2, 3, 16).bfloat16()
    with fused_on("torch"):
        flat = hw.sample(hidden.view(6, 16), head.weight, seed=-1, softcap=5.0)
        for seed in (2**64 - 1, torch.tensor(-1)):
            found = head.sample(hidden, seed=seed)
            assert_same_bits(found._asdict(), {name: own.view(2, 3) for name, own in flat._asdict().items()})
        for seed in (np.uint64(2**64 - 1), torch.tensor(-1)):
            assert head.sample(hidden[0, 0], seed=seed).token == flat.token[0]
        assert head.sample(hidden[:0], seed=0).token.shape == (0, 3)
        assert not torch.equal(head.sample(hidden, seed=2**32 - 1).token, found.token)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("temperature", -1.0, "finite and not negative"),
        ("temperature", math.nan, "finite and not negative"),
        ("top_p", 0.0, "over 0 and at most 1"),
        ("top_p", 1.5, "over 0 and at most 1"),
        ("min_p", -0.5, "between 0 and 1"),
        ("top_k", 0, "at least 1"),
        ("position", -1, "not be negative"),
    ],
)
def test_a_bad_setting_is_named(name, value, message, head_runner):
    operands = from_logits(torch.zeros(5, device=head_runner.device), 2)
    with pytest.raises(ValueError, match=f"{name} must .*{message}, got {value}$"):
        hw.sample(*operands, seed=0, **{name: value})
    if head_runner.device == "cpu":
        with pytest.raises(ValueError, match=f"{name} must .*{message}, got {value} for token 1"):
            hw.sample(*operands, seed=0, **{name: torch.tensor([1, value])})


@pytest.mark.usefixtures("stock_torch")
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_batch_and_position():
    def decode(hidden, weight, top_p, position):
        return hw.sample(hidden, weight, seed=7, position=position, top_k=20, top_p=top_p, **_RAW)._asdict()

    step, weight = compiled(decode, fullgraph=True, dynamic=True), torch.randn(300, 16).bfloat16()
    for rows, position in ((5, 2), (9, 3), (130, 2**40)):
        arguments = torch.randn(rows, 16).bfloat16(), weight, torch.rand(rows) / 2 + 0.5, position
        with fused_on("torch"):
            assert_same_bits(step(*arguments), decode(*arguments))
