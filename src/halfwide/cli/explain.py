"""`halfwide explain`."""

import enum
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer

import halfwide as hw
from halfwide.cli import output


class Operand(enum.StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"


class Result(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def explain_linear(
    tokens: int, out_features: int, in_features: int, dtype: torch.dtype, bias: bool = False, **arguments: Any
) -> hw.Call:
    """The plan of `hw.linear` at this shape. `arguments` are its keywords. Nothing is allocated."""
    x, weight = (torch.empty(rows, in_features, dtype=dtype, device="meta") for rows in (tokens, out_features))
    return hw.explain(hw.linear, x, weight, weight.new_empty(out_features) if bias else None, **arguments)


def _report(call: hw.Call) -> dict[str, Any]:
    return vars(call) | {"problem": str(call.problem), "config": None if call.config is None else asdict(call.config)}


def explain(
    tokens: Annotated[int, typer.Argument(min=0, max=2**31)],
    out_features: Annotated[int, typer.Argument(min=0, max=2**30)],
    in_features: Annotated[int, typer.Argument(min=0, max=2**30)],
    dtype: Annotated[Operand, typer.Option(help="The operands' type.")] = Operand.bfloat16,
    out_dtype: Annotated[Result, typer.Option(help="The result's type.")] = Result.float32,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False,
    precise: Annotated[bool, typer.Option("--precise", help="Hold FP32 accuracy at any K.")] = False,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="Same bits in any batch.")] = False,
    target: Annotated[str | None, typer.Option(help="Plan as this GPU would, such as gfx1030 or sm_90.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """Show which route and backend a linear layer of this shape takes, and why not the others."""
    with output.plain_errors(), hw.options(target=target):
        keywords = {"out_dtype": getattr(torch, out_dtype), "precise": precise, "batch_invariant": batch_invariant}
        call = explain_linear(tokens, out_features, in_features, getattr(torch, dtype), bias, **keywords)
    output.show(_report(call), as_json, lambda report: print(call))
