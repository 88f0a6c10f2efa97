"""Routing options: one process-wide value, set from the environment and by `options`."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace

from halfwide import hardware

_GROUPED_OPS = "grouped_mm", "grouped_wgrad"
_EMBEDDING_OPS = [f"embedding_{step}" for step in ("forward", "update", "sample_grad", "prefetch", "flush")]
_JAGGED_OPS = [f"jagged_{step}" for step in ("offsets", "permute", "bucketize", "invert", "columns")]

ROUTES_OF_OP = {
    "mm": ("triton", "blas", "widen"),
    "logprobs": ("triton", "torch"),
    **dict.fromkeys(_GROUPED_OPS, ("triton", "blas", "torch")),
    "moe": ("triton", "composed"),
    **dict.fromkeys((*_EMBEDDING_OPS, *_JAGGED_OPS), ("triton", "torch")),
}
BACKENDS_OF_OP = {
    **dict.fromkeys(("mm", "logprobs", *_GROUPED_OPS, "moe"), ("sm90", "portable")),
    **dict.fromkeys(_EMBEDDING_OPS, ("nvidia", "portable")),
    **dict.fromkeys(_JAGGED_OPS, ("portable",)),
}
ROUTE_NAMES = {route for routes in ROUTES_OF_OP.values() for route in routes}
_CHOICES: dict[str, Mapping[str, tuple[str, ...]]] = {"route": ROUTES_OF_OP, "backend": BACKENDS_OF_OP}

Selection = str | Collection[str] | Mapping[str, str | Collection[str]]
Pairs = tuple[tuple[str, str], ...]  # (op, route or backend)


@dataclass(frozen=True)
class Options:
    route: Pairs = ()
    avoid: Pairs = ()
    strict: bool = False
    target: str | None = None
    log: bool = False
    backend: Pairs = ()


def encode(settings: Options) -> str:
    """Options travel as a string: an operator can take one, Dynamo guards on it, and its hash is cached."""
    return json.dumps(asdict(settings))


@functools.lru_cache(maxsize=256)
def decode(options_key: str) -> Options:
    fields = json.loads(options_key)
    pairs = {name: tuple(map(tuple, value)) for name, value in fields.items() if isinstance(value, list)}
    return Options(**fields | pairs)


def _entries(argument: str, selection: Selection) -> list[tuple[str | None, str]]:
    """Flatten every accepted spelling to (op or None, name)."""
    if isinstance(selection, str):
        parts = [part.rpartition("=") for part in selection.split(",") if part.strip()]
        return [(op.strip() if equals else None, route.strip()) for op, equals, route in parts]
    if isinstance(selection, Mapping):
        return [(op, route) for op, routes in selection.items() for _, route in _entries(argument, routes)]
    if isinstance(selection, list | tuple | set | frozenset):
        return [entry for part in selection for entry in _entries(argument, part)]
    raise TypeError(f"{argument} must be a name, a list of them or a dict by op, got {selection!r}")


def _pairs(argument: str, selection: Selection, kind: str = "route", one_each: bool = False) -> list[tuple[str, str]]:
    """Validate a selection of routes or backends. Bare names come first, so that an entry for one op overrides them."""
    choices = _CHOICES[kind]
    known = dict.fromkeys(name for names in choices.values() for name in names)
    bare, specific = [], []
    for op, name in _entries(argument, selection):
        if op is None:
            if name not in known:
                raise ValueError(f"{argument}: no {kind} is named {name!r}; the {kind}s are {', '.join(known)}")
            bare += [(owner, name) for owner, names in choices.items() if name in names]
        elif op not in choices:
            raise ValueError(f"{argument}: no op is named {op!r}; the ops are {', '.join(choices)}")
        elif name not in choices[op]:
            raise ValueError(f"{argument}: {op} has no {kind} {name!r}; it has {', '.join(choices[op])}")
        else:
            specific.append((op, name))
    if one_each and any(len(dict(pairs)) < len(set(pairs)) for pairs in (bare, specific)):
        raise ValueError(f"{argument} names more than one {kind} for an op: {selection!r}")
    return bare + specific


def _with_backends(outer: Options, argument: str, selection: Selection) -> Options:
    forced = dict(outer.backend) | dict(_pairs(argument, selection, "backend", one_each=True))
    return replace(outer, backend=tuple(sorted(forced.items())))


def _with_routes(outer: Options, forced: list[tuple[str, str]], avoided: list[tuple[str, str]]) -> Options:
    """Lay a block's choices over those around it. Where they clash, the block wins."""
    chosen = dict(forced)
    for op, route in avoided:
        if chosen.get(op) == route:
            raise ValueError(f"{op}'s route {route!r} is both forced and avoided")
    kept = {op: route for op, route in outer.route if (op, route) not in avoided}
    avoid = set(outer.avoid) - set(chosen.items()) | set(avoided)
    return replace(outer, route=tuple(sorted((kept | chosen).items())), avoid=tuple(sorted(avoid)))


def read_switch(environ: Mapping[str, str], name: str) -> bool:
    value = environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{name} must be 0 or 1, got {environ[name]!r}")
    return value in ("1", "true", "yes", "on")


def from_environment(environ: Mapping[str, str]) -> Options:
    switches = Options(strict=read_switch(environ, "HALFWIDE_STRICT"), log=read_switch(environ, "HALFWIDE_LOG"))
    forced = _pairs("HALFWIDE_ROUTE", environ.get("HALFWIDE_ROUTE", ""), one_each=True)
    avoided = _pairs("HALFWIDE_AVOID", environ.get("HALFWIDE_AVOID", ""))
    routed = _with_routes(switches, forced, avoided)
    return _with_backends(routed, "HALFWIDE_BACKEND", environ.get("HALFWIDE_BACKEND", ""))


class _Active:
    """Process-wide, because autograd's threads see no thread-locals and a ContextVar breaks `fullgraph`."""

    def __init__(self, base: Options) -> None:
        self.key = encode(base)
        # Blocks on different threads may end in any order, so each removes its own entry.
        self.blocks: dict[object, str] = {None: self.key}
        self.lock = threading.Lock()


active = _Active(from_environment(os.environ))


@contextlib.contextmanager
def options(
    *,
    route: Selection = (),
    avoid: Selection = (),
    backend: Selection = (),
    strict: bool | None = None,
    target: str | None = None,
    log: bool | None = None,
) -> Iterator[None]:
    """Steer routing within a block, for the whole process. Blocks nest, and backward passes follow their forward.

    Args:
        route: The route to force, as "triton" or {"mm": "widen"}. A call that it refuses raises `RouteError`.
        avoid: Routes to leave out, spelled the same way or as a list.
        backend: The kernels to force wherever the `triton` route runs, as "portable" or {"mm": "sm90"}. A call that
            they refuse raises `RouteError`. It does not force the route. In `logprobs`, "sm90" binds only the
            logits: a gradient GEMM whose operands TMA can't take still runs on "portable".
        strict: Raise `RouteError` where a call would fall back with a warning.
        target: Plan as this GPU would, such as "gfx1030" or "sm_90".
        log: Print each new plan to standard error.

    Raises:
        ValueError: An op, route, backend or target is unknown, or a route is both forced and avoided.
    """
    settings = _with_routes(decode(active.key), _pairs("route", route, one_each=True), _pairs("avoid", avoid))
    settings = _with_backends(settings, "backend", backend)
    if target is not None:
        settings = replace(settings, target=hardware.from_target(target).arch)
    if strict is not None:
        settings = replace(settings, strict=bool(strict))
    if log is not None:
        settings = replace(settings, log=bool(log))
    block = object()
    with active.lock:
        active.key = active.blocks[block] = encode(settings)
    try:
        yield
    finally:
        with active.lock:
            del active.blocks[block]
            active.key = list(active.blocks.values())[-1]
