"""The two ways in which a simulation stops early."""


class Fault(Exception):
    """The kernel is wrong: on a GPU it would crash, hang, or give a result that depends on luck."""


class Unsupported(Exception):
    """The simulator doesn't know an instruction, an operand or a modifier, and won't guess."""
