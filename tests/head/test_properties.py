"""Random calls against float64. The examples are the same on every run."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from halfwide.head.problem import DEFAULT_SCRATCH
from halfwide.testing.head.cases import ENTROPY, EVERY, LITTLE
from halfwide.testing.head.operands import LogprobCase
from tests.embedding.test_properties import seeded
from tests.grouped.test_properties import LAYOUTS
from tests.support.logprobs import check_logprob_case


@st.composite
def cases(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    function = one_of("logprobs", "cross_entropy", "token_statistics", "logprobs_at", "top_logprobs")
    is_top, is_listed = function == "top_logprobs", function in ("logprobs_at", "top_logprobs")
    dtype = one_of(torch.bfloat16, torch.float16)
    tokens = draw(st.integers(0, 20) | st.integers(0, 300) | st.sampled_from([64, 128, 129, 256]))
    vocabulary = draw(st.integers(1, 600) | st.sampled_from([127, 128, 129, 256, 257, 512]))
    names = EVERY if function == "token_statistics" else ENTROPY
    outputs = tuple(name for name in names if draw(st.booleans()) and not is_listed)
    smoothing, scale, bias = one_of(0.0, 0.2), one_of(1.0, 0.3, -2.0), one_of(None, dtype, torch.float32)
    frozen = one_of((), ("weight",), ("hidden",), ("hidden", "weight"), ("bias", "a"), ("b", "input"))
    # A logit of -inf makes the mean infinite, and a negative scale would turn it into +inf.
    may_ban = bias and vocabulary > 258 and scale > 0 and not smoothing and "mean_logprob" not in outputs
    return LogprobCase(
        function,
        min(tokens, 9) if is_top else tokens,  # the interpreter takes long over each row's search
        vocabulary,
        draw(st.integers(1, 70) | st.integers(1, 17).map(lambda vectors: 8 * vectors)),
        dtype,
        outputs,
        listed=is_listed and draw(st.integers(1, min(vocabulary, 40))),
        support=0 if is_top else one_of(0, 0, 0, 1, 12),
        reduction=one_of("mean", "sum", "none"),
        label_smoothing=smoothing,
        z_loss=one_of(0.0, 1e-3),
        scale=scale,
        softcap=one_of(None, None, 3.0, 30.0),
        temperature=one_of(1.0, 0.6, "each", "0-d"),
        bias=bias,
        banned=bool(may_ban) and not is_top and draw(st.booleans()),
        ignored=None if is_top else one_of(None, "scattered", "runs"),
        frozen=frozen,
        rank=one_of(0, 0, 1, 8, 20),
        fp32_lora=draw(st.booleans()),
        dropout=draw(st.booleans()),
        main_grad="weight" not in frozen and draw(st.booleans()),
        recompute=one_of(None, True, False),
        batch_invariant=draw(st.booleans()),
        offset=one_of(0.0, 0.0, 100.0),
        confident=draw(st.booleans()),
        upstream=one_of(1.0, 2.0**-12),
        padding=one_of(0, 1, 200),
        hidden=draw(LAYOUTS),
        weight=draw(LAYOUTS),
        int32=draw(st.booleans()),
        scratch=one_of(DEFAULT_SCRATCH, 2 * LITTLE, 4 * LITTLE),
    )


def test_any_call_is_right(head_runner):
    @seeded(head_runner, on_torch=100, on_triton=3 if head_runner.device == "cuda" else 4)
    @given(cases(), st.integers(0, 1000))
    def check(case, seed):
        check_logprob_case(case, head_runner.device, head_runner.route, seed)

    check()
