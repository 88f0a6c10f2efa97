"""The libraries around halfwide: which versions were tried, how to reach into one, and how to say that it changed."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from importlib import metadata
from types import CodeType
from typing import Any, NamedTuple


class HostChangedError(RuntimeError):
    """A host library lacks, adds or no longer calls something that an integration relies on.

    It is no ImportError or AttributeError, which a caller's fallback or a `hasattr` would swallow.
    """


def _words_in(code: CodeType) -> Iterator[str]:
    """The names and strings in some code, and in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant


@functools.cache
def _words_in_module(module: Any) -> frozenset[str]:
    """From the file's own code, whoever has wrapped its functions since. An import at its top level is no use."""
    definitions = [item for item in module.__loader__.get_code(module.__name__).co_consts if isinstance(item, CodeType)]
    return frozenset(word for code in definitions for word in _words_in(code))


class Host(NamedTuple):
    """Paths such as "trainer.utils" lie under `package`."""

    name: str
    package: str
    in_ci: tuple[str, ...]
    once: tuple[str, ...] = ()  # docs/install.md says how
    distributions: tuple[str, ...] = ()  # where they are not named as the package is

    @property
    def tried(self) -> list[str]:
        return sorted([*self.in_ci, *self.once], key=lambda version: [int(part) for part in version.split(".")])

    def installed(self) -> str | None:
        """The version here, without importing it."""
        if version := getattr(sys.modules.get(self.package), "__version__", None):
            return str(version)
        for distribution in self.distributions or (self.package,):
            with contextlib.suppress(metadata.PackageNotFoundError):
                return metadata.version(distribution)
        return None

    def versions(self) -> str:
        """How every message ends that a host's version may be the cause of."""
        found = f"; found {version}" if (version := self.installed()) else ""
        return f"(halfwide was tried with {self.name} {', '.join(self.tried)}{found})"

    def changed(self, what: str) -> HostChangedError:
        return HostChangedError(f"{self.name} has changed: {what} {self.versions()}")

    def module(self, path: str) -> Any:
        """A host that is missing, or that lacks a dependency of its own, raises an ImportError."""
        name = f"{self.package}.{path}"
        try:
            importlib.import_module(self.package)
        except (ImportError, OSError) as error:  # an extension that was built for another torch raises OSError
            raise ImportError(f"{self.name} is needed, and can't be imported: {error} {self.versions()}") from error
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise self.changed(f"there is no {name}") from error

    def find(self, path: str, name: str) -> Any:
        if not hasattr(module := self.module(path), name):
            raise self.changed(f"there is no {self.package}.{path}.{name}")
        return getattr(module, name)

    def read(self, record: Any, name: str) -> Any:
        """A field or a method. A default in place of a renamed one would change the results without a word."""
        if not hasattr(record, name):
            raise self.changed(f"{(record if isinstance(record, type) else type(record)).__name__} has no {name}")
        return getattr(record, name)

    def check_takes(self, function: Any, *names: str) -> None:
        """For what halfwide calls by keyword, where further parameters do no harm."""
        for name in names:
            if name not in inspect.signature(function).parameters:
                raise self.changed(f"{function.__qualname__} takes no {name}")

    def check_signature(self, function: Any, *known: tuple[str, ...]) -> None:
        """For what halfwide takes the place of, which must have exactly one of the `known` lists of parameters."""
        if (found := tuple(inspect.signature(function).parameters)) not in known:
            raise self.changed(f"{function.__qualname__} takes ({', '.join(found)}), not ({', '.join(known[-1])})")

    def check_uses(self, owner: Any, *names: str) -> None:
        """A function, or some function of a module, must mention each name. A hook that none mentions is never run."""
        if inspect.ismodule(owner):
            label, words = owner.__name__, _words_in_module(owner)
        else:
            label, words = owner.__qualname__, frozenset(_words_in(inspect.unwrap(owner).__code__))
        for name in names:
            if name not in words:
                raise self.changed(f"{label} does not use {name}")


# A test holds these equal to the Makefile, pyproject.toml and docs/install.md.
TORCH = Host("torch", "torch", ("2.13.0",), ("2.11.0",))
TRITON = Host("Triton", "triton", ("3.6.0", "3.9.0"), distributions=("triton", "triton-rocm", "triton-windows"))
TRANSFORMERS = Host("transformers", "transformers", ("5.27.1",), ("5.7.0", "5.17.0"))
PEFT = Host("PEFT", "peft", ("0.22.0",))
ACCELERATE = Host("accelerate", "accelerate", ("1.16.0",))
TRL = Host("TRL", "trl", ("1.16.0", "1.21.0"), ("1.20.0",))
VLLM = Host("vLLM", "vllm", ("0.33.0",))
MEGATRON = Host("megatron-core", "megatron.core", ("0.19.2", "0.21.0"), ("0.18.2",), ("megatron-core",))
FBGEMM = Host("FBGEMM", "fbgemm_gpu", ("1.8.0",), ("1.6.0",), ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-nightly"))
TORCHREC = Host("TorchRec", "torchrec", ("1.8.0",), ("1.6.1",), ("torchrec", "torchrec-nightly"))

HOSTS = TORCH, TRITON, TRANSFORMERS, PEFT, ACCELERATE, TRL, VLLM, MEGATRON, FBGEMM, TORCHREC
