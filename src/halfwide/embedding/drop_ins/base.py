"""What the two drop-ins share: building the table, and the steps of a call around its lookup."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from halfwide.dispatch.arguments import as_device, as_float, as_integer, check_kind, check_tensor
from halfwide.dispatch.library import computes
from halfwide.embedding import optimizers
from halfwide.embedding.drop_ins import composed, inputs
from halfwide.embedding.drop_ins.fused import FusedTable, check_table, fused_class
from halfwide.embedding.drop_ins.ordinary import OrdinaryTable
from halfwide.embedding.optimizers import Optimizer, StateDtype


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """A negative index counts from the end."""
    if padding_idx is None:
        return None
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx must name one of the {rows} rows, got {padding_idx}")
    return padding_idx % rows


def shape_of_pretrained(embeddings: Tensor) -> tuple[int, int]:
    check_tensor("embeddings", embeddings)
    if embeddings.dim() != 2:
        raise ValueError(f"embeddings must have two dimensions, got shape {tuple(embeddings.shape)}")
    rows, width = embeddings.shape
    return rows, width


class DropIn(nn.Module):
    """It comes before torch's class among a module's bases, and takes the place of that one's `__init__`."""

    weight: Tensor
    _ordinary: OrdinaryTable  # unless the module is a `FusedTable`

    @torch.inference_mode(False)
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        given_weight: Tensor | None,
        is_frozen: bool,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
        optimizer: Optimizer | None,
        state_dtype: StateDtype,
        pooling: str,
    ) -> None:
        """`pooling` is what a call with these settings asks of the ops."""
        rows = as_integer("num_embeddings", num_embeddings, 0)
        width = as_integer("embedding_dim", embedding_dim, 0)
        padding_idx = None if padding_idx is None else padding_row(as_integer("padding_idx", padding_idx), rows)
        max_norm = None if max_norm is None else as_float("max_norm", max_norm)
        norm_type = as_float("norm_type", norm_type)
        check_kind("dtype", dtype, torch.dtype | None, "a torch.dtype or None")
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"dtype must be a floating-point type, got {dtype}")
        if given_weight is not None:
            check_tensor("_weight", given_weight)
            if given_weight.shape != (rows, width):
                raise ValueError(f"_weight must have shape {(rows, width)}, got {tuple(given_weight.shape)}")
            dtype = given_weight.dtype
        if optimizer is not None:
            optimizers.rule_of(optimizer)  # which refuses one of another kind
            check_table(dtype or torch.get_default_dtype(), width)
        state_dtypes = optimizers.state_dtypes(state_dtype, optimizer)

        weight = given_weight
        if weight is None:
            weight = torch.empty(rows, width, dtype=dtype, device=as_device(device))
        unfused: type = self.unfused_class if isinstance(self, FusedTable) else type(self)
        if optimizer is None:
            self.__class__ = unfused
            nn.Module.__init__(self)
            self._ordinary = OrdinaryTable()
            self.weight = nn.Parameter(weight, requires_grad=not is_frozen)
        else:
            self.__class__ = fused_class(unfused)  # type: ignore[assignment]
            assert isinstance(self, FusedTable)
            self._build_around(weight, optimizer, state_dtypes, pooling)
            self._anchor.requires_grad_(not is_frozen)
        self.num_embeddings = rows
        self.embedding_dim = width
        self.padding_idx = padding_idx
        self.max_norm = max_norm
        self.norm_type = norm_type
        self.scale_grad_by_freq = bool(scale_grad_by_freq)
        self.sparse = bool(sparse)
        if given_weight is None:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight as torch does, and zero its padding row. A fused optimizer starts afresh."""
        super().reset_parameters()  # type: ignore[misc]
        if isinstance(self, FusedTable):
            self._restart_optimizer()

    @property
    def optimizer(self) -> Optimizer | None:
        """The fused optimizer's present settings, or None. They may be set to others of the same kind."""
        return self._settings() if isinstance(self, FusedTable) else None

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if isinstance(self, FusedTable):
            FusedTable.optimizer.__set__(self, optimizer)  # type: ignore[attr-defined]
        elif optimizer is not None:
            raise ValueError("the weight is an ordinary parameter; give the optimizer to the module's constructor")

    def check_bounds(self) -> None:
        """Wait for the device, then raise `IndexError` for a bad index or offset that no call has reported yet."""
        if isinstance(self, FusedTable):
            self._report_faults(wait=True)
            return
        try:
            self._ordinary.check_bounds()
        except IndexError as error:
            raise inputs.reworded(error, self.num_embeddings) from None

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", optimizer={self.optimizer}" if isinstance(self, FusedTable) else "")

    def __prepare_scriptable__(self) -> NoReturn:
        """`torch.jit.script` calls this first, on a submodule too."""
        raise NotImplementedError(
            f"torch.jit.script can't compile halfwide's {type(self).__name__}; use torch.compile, "
            "or load its state_dict() into torch's own module and script that"
        )

    # A call

    def _prepare(self, weight: Tensor, bags: inputs.Bags) -> composed.LookUp:
        """Apply `max_norm`, and return the function that looks this weight's rows up."""
        if self.max_norm is not None and (torch.compiler.is_compiling() or computes(weight, bags.indices)):
            composed.renormalize(weight, bags, self.max_norm, self.norm_type)
        if isinstance(self, FusedTable):
            look_up: composed.LookUp = self._look_up_fused
        else:
            look_up = functools.partial(self._ordinary.look_up, weight, self.sparse)
        return functools.partial(composed.by_frequency, look_up) if self.scale_grad_by_freq else look_up

    # Keeping an `OrdinaryTable` ready, so that no call has to

    def _follow_parameter(self) -> None:
        if (weight := self._parameters.get("weight")) is not None:
            self._ordinary.follow(weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_parameter()
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """As torch's. Assigning `weight` comes here, and so does a loader that puts a new one in place."""
        super().register_parameter(name, param)
        self._follow_parameter()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_parameter()
