"""The libraries around halfwide: which versions were tried, how to reach into one, and how to say that it changed."""

import contextlib
import importlib
import inspect
import sys
from importlib import metadata
from typing import Any, NamedTuple

# The distributions that may provide a package, where they are not named as the package is.
_DISTRIBUTIONS = {
    "triton": ("triton", "triton-rocm", "triton-windows"),
    "megatron.core": ("megatron-core",),
    "fbgemm_gpu": ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-nightly"),
    "torchrec": ("torchrec", "torchrec-nightly"),
}


class HostChangedError(RuntimeError):
    """A dependency, such as transformers or TorchRec, lacks or adds something that an integration relies on.

    It is no ImportError or AttributeError, which a caller's fallback or a `hasattr` would swallow.
    """


class Dependency(NamedTuple):
    """Another library. A `path` that its methods take, such as "trainer.utils", lies under `package`."""

    name: str  # for messages
    package: str
    in_ci: tuple[str, ...]  # the versions that CI installs
    once: tuple[str, ...] = ()  # the versions that were tried once; docs/install.md says how

    @property
    def tried(self) -> list[str]:
        """All those versions, oldest first."""
        return sorted([*self.in_ci, *self.once], key=lambda version: [int(part) for part in version.split(".")])

    def installed(self) -> str | None:
        """The version here, without importing it."""
        if version := getattr(sys.modules.get(self.package), "__version__", None):
            return str(version)
        for distribution in _DISTRIBUTIONS.get(self.package, [self.package]):
            with contextlib.suppress(metadata.PackageNotFoundError):
                return metadata.version(distribution)
        return None

    def versions(self) -> str:
        """The end of every message whose cause may be this dependency's version."""
        found = f"; found {version}" if (version := self.installed()) else ""
        return f"(halfwide was tried with {self.name} {', '.join(self.tried)}{found})"

    def changed(self, what: str) -> HostChangedError:
        """The error to raise, where `what` says how the dependency differs from those that were tried."""
        return HostChangedError(f"{self.name} has changed: {what} {self.versions()}")

    def module(self, path: str) -> Any:
        """Import a module. If the library is missing, or lacks a requirement of its own, this raises an ImportError."""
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
        """A global of a module."""
        if not hasattr(module := self.module(path), name):
            raise self.changed(f"there is no {self.package}.{path}.{name}")
        return getattr(module, name)

    def read(self, record: Any, name: str) -> Any:
        """A field or a method. A default in place of a renamed one would silently change the results."""
        if not hasattr(record, name):
            raise self.changed(f"{(record if isinstance(record, type) else type(record)).__name__} has no {name}")
        return getattr(record, name)

    def check_takes(self, function: Any, *names: str) -> None:
        """For a function that halfwide calls by keyword, where further parameters do no harm."""
        for name in names:
            if name not in inspect.signature(function).parameters:
                raise self.changed(f"{function.__qualname__} takes no {name}")

    def check_signature(self, function: Any, *known: tuple[str, ...]) -> None:
        """For a function that halfwide replaces, which must have exactly one of the `known` lists of parameters."""
        if (found := tuple(inspect.signature(function).parameters)) not in known:
            raise self.changed(f"{function.__qualname__} takes ({', '.join(found)}), not ({', '.join(known[-1])})")


# A test holds these equal to the Makefile, pyproject.toml and docs/install.md.
TORCH = Dependency("torch", "torch", in_ci=("2.13.0",), once=("2.11.0",))
TRITON = Dependency("Triton", "triton", in_ci=("3.6.0", "3.8.0", "3.9.0"), once=("3.7.1",))
TRANSFORMERS = Dependency("transformers", "transformers", in_ci=("5.27.1",), once=("5.7.0", "5.17.0"))
PEFT = Dependency("PEFT", "peft", in_ci=("0.22.0",))
ACCELERATE = Dependency("accelerate", "accelerate", in_ci=("1.16.0",))
TRL = Dependency("TRL", "trl", in_ci=("1.16.0", "1.21.0"), once=("1.20.0",))
DEEPSPEED = Dependency("DeepSpeed", "deepspeed", in_ci=("0.20.4",))
VLLM = Dependency("vLLM", "vllm", in_ci=("0.33.0",), once=("0.26.0",))
MEGATRON = Dependency("megatron-core", "megatron.core", in_ci=("0.19.2", "0.21.0"), once=("0.18.2",))
VERL = Dependency("verl", "verl", in_ci=("0.9.1",))
FBGEMM = Dependency("FBGEMM", "fbgemm_gpu", in_ci=("1.8.0",), once=("1.6.0",))
TORCHREC = Dependency("TorchRec", "torchrec", in_ci=("1.8.0",), once=("1.6.1",))

DEPENDENCIES = TORCH, TRITON, TRANSFORMERS, PEFT, ACCELERATE, TRL, DEEPSPEED, VLLM, MEGATRON, VERL, FBGEMM, TORCHREC
