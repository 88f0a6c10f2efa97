"""Which function decodes which opcodes."""

import functools
import re
from collections.abc import Callable

from tools.simulator.errors import Unsupported
from tools.simulator.wave import Step

Decoder = Callable[..., Step]  # takes the instruction, then the groups of its pattern

_decoders: dict[re.Pattern[str], Decoder] = {}


def decodes(pattern: str) -> Callable[[Decoder], Decoder]:
    def register(decoder: Decoder) -> Decoder:
        _decoders[re.compile(pattern)] = decoder
        return decoder

    return register


@functools.cache
def find_decoder(opcode: str) -> tuple[Decoder, tuple[str | None, ...]]:
    found = [
        (decoder, match.groups()) for pattern, decoder in _decoders.items() if (match := pattern.fullmatch(opcode))
    ]
    if not found:
        raise Unsupported(f"instruction {opcode}")
    (only,) = found
    return only
