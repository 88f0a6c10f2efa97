"""What the Split and Dense modules share: FBGEMM's attributes, and saving and loading under its keys."""

import abc
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

import halfwide as hw
from halfwide.adapters import PerCallEmbeddingBags
from halfwide.integrations.fbgemm import arguments, checkpoint
from halfwide.integrations.fbgemm.enums import PoolingMode, SparseType
from halfwide.integrations.fbgemm.layout import Layout

_UNIFORM_ELEMENTS = 2**24


class Contents(NamedTuple):
    """A checkpoint that has been checked against a module."""

    tensors: dict[str, Tensor]  # for torch to load: storage in this module's layout, without FBGEMM's descriptions
    finish: Callable[[], None] = lambda: None  # what remains to be done after that


class TableBatched(PerCallEmbeddingBags, abc.ABC):
    """FBGEMM's descriptive tensors are real buffers, because torch's checkpoint tools find keys by walking those."""

    def __init__(
        self,
        tables: Sequence[Sequence[Any]],
        fused: hw.optim.Optimizer | None,
        feature_table_map: list[int] | None,
        weights_precision: SparseType,
        pooling_mode: PoolingMode,
        output_dtype: SparseType,
        **options: Any,
    ) -> None:
        """Takes the arguments of FBGEMM's that both modules have. `options` are further ones of `EmbeddingBags`."""
        output = arguments.implemented(SparseType, output_dtype, "output_dtype", arguments.KERNEL_TYPES)
        options["pooling"] = arguments.member_of(PoolingMode, pooling_mode, "pooling_mode").name.lower()
        dtype = arguments.table_dtype(weights_precision)
        super().__init__(tables, fused, features=feature_table_map, dtype=dtype, out_dtype=output.as_dtype(), **options)
        # Enums stay as they were given, so that they compare equal to the caller's own.
        self.pooling_mode = pooling_mode
        self.weights_precision = weights_precision
        self.output_dtype = output.as_int()
        rows, widths = zip(*self.tables, strict=True)
        self.feature_table_map = list(range(len(rows)) if feature_table_map is None else map(int, feature_table_map))
        self._described = Layout(rows, widths, tuple(self.feature_table_map))
        self._feature_widths = self._described.by_feature(widths)
        self.dims = widths
        self.max_D = max(widths)
        self.total_D = sum(self._feature_widths)
        self.total_hash_size = sum(rows)
        self.uuid = str(uuid.uuid4())
        # A checkpoint of FBGEMM's leaves the learning rate to the caller, and describes its tables in its own way.
        for name in ("learning_rate", "steps", "faults", "format", *(["seed"] if fused is None else [])):
            self.register_buffer(name, self.get_buffer(name), persistent=False)

    @abc.abstractmethod
    def _descriptions(self) -> dict[str, Tensor]:
        """The saved tensors that follow from the rest of the module."""

    @abc.abstractmethod
    def _contents(self, saved: dict[str, Tensor], assign: bool) -> Contents:
        """Writes nothing, and raises `checkpoint.Mismatch` if `saved` does not fit."""

    @property
    def _storage(self) -> Tensor:
        storage: Tensor = getattr(self, self.storage_names.weights)
        return storage

    @property
    def current_device(self) -> torch.device:
        return self._storage.device

    def split_embedding_weights(self) -> list[Tensor]:
        """A writable [rows, width] view of each table."""
        with torch.no_grad():
            return self.table_weights()

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Draw every weight uniformly from `min_val` to `max_val`."""
        for table in self.split_embedding_weights():
            if table.element_size() > 1:
                table.uniform_(min_val, max_val)
            elif not table.is_meta:  # torch draws no FP8
                for part in table.view(-1).split(_UNIFORM_ELEMENTS):
                    part.copy_(torch.empty_like(part, dtype=torch.float32).uniform_(min_val, max_val))

    def __prepare_scriptable__(self) -> NoReturn:
        """`torch.jit.script` calls this first, on a submodule too."""
        raise NotImplementedError(
            f"torch.jit.script can't compile halfwide's {type(self).__name__}, whose launches are Python; use "
            "torch.compile, or load its state_dict() into FBGEMM's own module and script that"
        )

    @torch.inference_mode(False)
    def _describe(self) -> None:
        """Renew FBGEMM's descriptive buffers."""
        self._buffers.update({name: tensor.to(self.current_device) for name, tensor in self._descriptions().items()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._describe()  # `to_empty` leaves garbage
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As torch's, for a checkpoint of FBGEMM's or of this class, wherever its tables lay.

        Raises:
            RuntimeError: The checkpoint has other tables or, with `strict`, other keys. Nothing is loaded then, whereas
                torch names missing and unexpected keys only after it has copied the others.
        """
        if strict:
            checkpoint.check_keys(state_dict.keys(), self.state_dict().keys(), type(self).__name__)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        _strict, _missing, _unexpected, errors = args
        try:
            checkpoint.check_tensors(saved)
            contents = self._contents(saved, assign=metadata.get("assign_to_params_buffers", False))
        except checkpoint.Mismatch as reason:
            errors.append(f"nothing was loaded into {prefix.rstrip('.') or type(self).__name__}: {reason}")
            return
        tensors = self._descriptions() | contents.tensors
        earlier_errors = len(errors)
        super()._load_from_state_dict({prefix + key: value for key, value in tensors.items()}, prefix, metadata, *args)
        if len(errors) == earlier_errors:
            self.on_loaded(tensors)
            self._describe()
            contents.finish()
