"""Finding every kernel of every op."""

import importlib
import inspect
from pathlib import Path

import triton

import halfwide as hw


def _jit_functions():
    package = Path(hw.__file__).parent
    for path in sorted(package.glob("*/kernels/*.py")):
        module = importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
        for value in vars(module).values():
            if isinstance(value, triton.JITFunction) and value.__module__ == module.__name__:
                yield value


def _named_in(function):
    """The globals that it names, and what it names within those that are modules."""
    names = function.__code__.co_names
    found = [function.__globals__.get(name) for name in names]
    return found + [vars(module).get(name) for module in found if inspect.ismodule(module) for name in names]


def launchable_kernels():
    """Triton and Gluon functions with public names that no other one calls."""
    functions = list(_jit_functions())
    called = [callee for function in functions for callee in _named_in(function.fn)]
    return [f for f in functions if f.__name__[0] != "_" and not any(f is callee for callee in called)]


def full_name(kernel):
    return f"{kernel.__module__}.{kernel.__name__}"
