"""Routing options: one process-wide value, set from the environment and by `options`."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace

from halfwide import hardware

ROUTE_NAMES = ("triton", "blas", "widen", "torch")
ROUTES_OF_OP = {
    "mm": ("triton", "blas", "widen"),
    "logprobs": ("triton", "torch"),
    "grouped_mm": ("triton", "blas", "torch"),
    "grouped_wgrad": ("triton", "blas", "torch"),
    "embedding_forward": ("triton", "torch"),
    "embedding_update": ("triton", "torch"),
    "embedding_sample_grad": ("triton", "torch"),
    "embedding_prefetch": ("triton", "torch"),
    "embedding_flush": ("triton", "torch"),
}

Selection = str | Collection[str] | Mapping[str, str | Collection[str]]
Pairs = tuple[tuple[str, str], ...]  # (op, route)


@dataclass(frozen=True)
class Options:
    route: Pairs = ()
    avoid: Pairs = ()
    strict: bool = False
    target: str | None = None
    log: bool = False


def encode(settings: Options) -> str:
    """Options travel as a string: an operator can take one, Dynamo guards on it, and its hash is cached."""
    return json.dumps(asdict(settings))


@functools.lru_cache(maxsize=256)
def decode(token: str) -> Options:
    fields = json.loads(token)
    return Options(**fields | {name: tuple(map(tuple, fields[name])) for name in ("route", "avoid")})


def _entries(argument: str, selection: Selection) -> list[tuple[str | None, str]]:
    """Flatten every accepted spelling to (op or None, route)."""
    if isinstance(selection, str):
        parts = [part.rpartition("=") for part in selection.split(",") if part.strip()]
        return [(op.strip() if equals else None, route.strip()) for op, equals, route in parts]
    if isinstance(selection, Mapping):
        return [(op, route) for op, routes in selection.items() for _, route in _entries(argument, routes)]
    if isinstance(selection, list | tuple | set | frozenset):
        return [entry for part in selection for entry in _entries(argument, part)]
    raise TypeError(f"{argument} must be a route's name, a list of them or a dict by op, got {selection!r}")


def _pairs(argument: str, selection: Selection, one_each: bool = False) -> list[tuple[str, str]]:
    """Validate a selection. Bare names come first, so that an entry for one op overrides them."""
    bare, specific = [], []
    for op, route in _entries(argument, selection):
        if op is None:
            if route not in ROUTE_NAMES:
                raise ValueError(f"{argument}: no route is named {route!r}; the routes are {', '.join(ROUTE_NAMES)}")
            bare += [(name, route) for name, routes in ROUTES_OF_OP.items() if route in routes]
        elif op not in ROUTES_OF_OP:
            raise ValueError(f"{argument}: no op is named {op!r}; the ops are {', '.join(ROUTES_OF_OP)}")
        elif route not in ROUTES_OF_OP[op]:
            raise ValueError(f"{argument}: {op} has no route {route!r}; it has {', '.join(ROUTES_OF_OP[op])}")
        else:
            specific.append((op, route))
    if one_each and any(len(dict(pairs)) < len(set(pairs)) for pairs in (bare, specific)):
        raise ValueError(f"{argument} names more than one route for an op: {selection!r}")
    return bare + specific


def _with_routes(outer: Options, forced: list[tuple[str, str]], avoided: list[tuple[str, str]]) -> Options:
    """Lay a block's choices over those around it. Where they clash, the block wins."""
    chosen = dict(forced)
    for op, route in avoided:
        if chosen.get(op) == route:
            raise ValueError(f"{op}'s route {route!r} is both forced and avoided")
    kept = {op: route for op, route in outer.route if (op, route) not in avoided}
    avoid = set(outer.avoid) - set(chosen.items()) | set(avoided)
    return replace(outer, route=tuple(sorted((kept | chosen).items())), avoid=tuple(sorted(avoid)))


def _switch(environ: Mapping[str, str], name: str) -> bool:
    value = environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{name} must be 0 or 1, got {environ[name]!r}")
    return value in ("1", "true", "yes", "on")


def from_environment(environ: Mapping[str, str]) -> Options:
    switches = Options(strict=_switch(environ, "HALFWIDE_STRICT"), log=_switch(environ, "HALFWIDE_LOG"))
    forced = _pairs("HALFWIDE_ROUTE", environ.get("HALFWIDE_ROUTE", ""), one_each=True)
    avoided = _pairs("HALFWIDE_AVOID", environ.get("HALFWIDE_AVOID", ""))
    return _with_routes(switches, forced, avoided)


class _Active:
    """Process-wide, because autograd's threads see no thread-locals and a ContextVar breaks `fullgraph`."""

    def __init__(self, base: Options) -> None:
        self.token = encode(base)
        # Blocks on different threads may end in any order, so each removes its own entry.
        self.blocks: dict[object, str] = {None: self.token}
        self.lock = threading.Lock()


active = _Active(from_environment(os.environ))


@contextlib.contextmanager
def options(
    *,
    route: Selection = (),
    avoid: Selection = (),
    strict: bool | None = None,
    target: str | None = None,
    log: bool | None = None,
) -> Iterator[None]:
    """Steer routing within a block, for the whole process. Blocks nest, and backward passes follow their forward.

    route: the route to force, as "triton" or {"mm": "widen"}. A forced route that refuses raises `RouteError`.
    avoid: routes to leave out, spelled the same way or as a list.
    strict: raise `RouteError` where a call would fall back with a warning.
    target: plan as this GPU would, such as "gfx1030" or "sm_90".
    log: print each new plan to standard error.
    """
    settings = _with_routes(decode(active.token), _pairs("route", route, one_each=True), _pairs("avoid", avoid))
    if target is not None:
        settings = replace(settings, target=hardware.from_target(target).arch)
    if strict is not None:
        settings = replace(settings, strict=bool(strict))
    if log is not None:
        settings = replace(settings, log=bool(log))
    block = object()
    with active.lock:
        active.token = active.blocks[block] = encode(settings)
    try:
        yield
    finally:
        with active.lock:
            del active.blocks[block]
            active.token = list(active.blocks.values())[-1]
