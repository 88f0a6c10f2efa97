import os
import subprocess
import sys

import pytest

import halfwide as hw
from halfwide.dispatch.options import Options, active, decode, from_environment

WIDEN = (("mm", "widen"),)
FUSED = ("moe", "triton")


def for_the_others(route):
    embeddings = (f"embedding_{name}" for name in ("flush", "forward", "prefetch", "sample_grad", "update"))
    jagged = (f"jagged_{name}" for name in ("bucketize", "columns", "invert", "offsets", "permute"))
    return tuple((op, route) for op in (*embeddings, "grouped_mm", "grouped_wgrad", *jagged, "logprobs"))


def current():
    return decode(active.key)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, Options()),
        ({"HALFWIDE_ROUTE": "", "HALFWIDE_STRICT": "0"}, Options()),
        ({"HALFWIDE_ROUTE": "widen"}, Options(route=WIDEN)),
        ({"HALFWIDE_ROUTE": " mm = widen , triton,"}, Options(route=(*for_the_others("triton"), *WIDEN, FUSED))),
        ({"HALFWIDE_ROUTE": "torch"}, Options(route=for_the_others("torch"))),
        (
            {"HALFWIDE_AVOID": "triton,mm=widen"},
            Options(avoid=(*for_the_others("triton"), ("mm", "triton"), *WIDEN, FUSED)),
        ),
        ({"HALFWIDE_STRICT": "True", "HALFWIDE_LOG": "1"}, Options(strict=True, log=True)),
    ],
)
def test_environment(environ, expected):
    assert from_environment(environ) == expected


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"HALFWIDE_ROUTE": "cublas"}, "HALFWIDE_ROUTE: no route is named 'cublas'"),
        ({"HALFWIDE_ROUTE": "triton,blas"}, "more than one route"),
        ({"HALFWIDE_AVOID": "gemm=blas"}, "HALFWIDE_AVOID: no op is named 'gemm'"),
        ({"HALFWIDE_ROUTE": "mm=torch"}, "mm has no route 'torch'"),
        ({"HALFWIDE_ROUTE": "blas", "HALFWIDE_AVOID": "blas"}, "both forced and avoided"),
        ({"HALFWIDE_STRICT": "maybe"}, "HALFWIDE_STRICT must be 0 or 1, got 'maybe'"),
    ],
)
def test_bad_environment(environ, message):
    with pytest.raises(ValueError, match=message):
        from_environment(environ)


def test_the_environment_reaches_a_call():
    program = "import torch, halfwide as hw; a = torch.ones(2, 2).bfloat16(); hw.mm(a, a, out_dtype=a.dtype)"
    environ = os.environ | {"HALFWIDE_ROUTE": "mm=blas", "HALFWIDE_LOG": "1"}
    log = subprocess.run([sys.executable, "-c", program], env=environ, capture_output=True, text=True, check=True)
    assert "route   blas" in log.stderr


def test_an_inner_block_wins_and_is_undone():
    with hw.options(route="widen", strict=True):
        with hw.options(avoid=["widen"]):
            assert current() == Options(avoid=WIDEN, strict=True)
            with hw.options(route={"mm": "widen"}, strict=False):
                assert current() == Options(route=WIDEN)
        with pytest.raises(KeyError), hw.options(target="sm_90a"):
            raise KeyError
        assert current() == Options(route=WIDEN, strict=True)
    assert current() == Options()


def test_blocks_that_end_out_of_order_leave_nothing_behind():
    first, second = hw.options(strict=True), hw.options(log=True)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert current() == Options()


@pytest.mark.parametrize(
    ("arguments", "error"), [({"route": 3}, TypeError), ({"target": "h100"}, ValueError), ({"avoid": "x"}, ValueError)]
)
def test_bad_options(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))), hw.options(**arguments):
        pass
