"""What a route is, and how one is chosen for a problem."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from halfwide.dispatch.options import Options
from halfwide.dispatch.trace import Call

P = TypeVar("P")


class RouteError(RuntimeError):
    """A forced route refused a call, every route did, or a call would have fallen back under `strict`."""


class FallbackWarning(UserWarning):
    """The fastest route refused a call, and a slower one runs."""


class Preference(NamedTuple):
    """An op's routes from fastest to slowest on one problem, and the reason for the first."""

    order: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class Route(Generic[P]):
    """`refuse` and `probe` say what the route can't do, with the remedy; they never judge speed.

    `probe` may run something on the device, so only the route about to be chosen is asked.
    """

    name: str
    refuse: Callable[[P], str | None]
    configure: Callable[[P], Any]
    build: Callable[[P, Any], Callable[..., Any]]
    probe: Callable[[P], str | None] = lambda problem: None


@dataclass(frozen=True)
class Op(Generic[P]):
    name: str
    routes: Mapping[str, Route[P]]
    prefer: Callable[[P], Preference]


def choose(op: Op[P], problem: P, options: Options, failed: Mapping[str, str] | None = None) -> tuple[Call, str | None]:
    """Pick a route. Return the record and, if a faster route refused, the warning that is due.

    `failed` holds routes that accepted this problem and then could not get their buffers.
    """
    failed = failed or {}
    order, why = op.prefer(problem)
    refused = {name: reason for name in order if (reason := failed.get(name) or op.routes[name].refuse(problem))}
    if failed:  # memory is short, and the vendor's call needs no buffers
        order = tuple(sorted(order, key=lambda name: name != "blas"))
    forced = dict(options.route).get(op.name)
    if forced in failed:
        forced = None
    avoided = {route for name, route in options.avoid if name == op.name}
    if forced:
        candidates, why = [forced], f"{forced} is forced by the route option or HALFWIDE_ROUTE"
    else:
        candidates = [name for name in order if name not in avoided]
    refused = dict.fromkeys(sorted(avoided), "it is avoided by the avoid option or HALFWIDE_AVOID") | refused

    for name in candidates:
        if name not in refused and (reason := op.routes[name].probe(problem)):
            refused[name] = reason
        if name not in refused:
            break
    else:
        if forced:
            raise RouteError(f"{op.name} is forced to the {forced} route, which refuses {problem}: {refused[forced]}")
        reasons = "".join(f"\n  {route}: {reason}" for route, reason in refused.items())
        raise RouteError(f"no route of {op.name} takes {problem}:{reasons}")

    warning = None
    wanted = next(iter(failed), candidates[0])
    if name != wanted:
        if options.strict:
            raise RouteError(f"strict is set, and the {wanted} route of {op.name} refuses {problem}: {refused[wanted]}")
        warning = f"{op.name} runs on {name} because {wanted} refused: {refused[wanted]}"
    if warning or name not in (order[0], forced):
        why = f"{name} is the fastest of the routes that are left"
    others = {other: refused.get(other, f"not chosen: {why}") for other in order if other != name}
    return Call(op.name, name, why, others, op.routes[name].configure(problem), problem), warning


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned.add(message)
