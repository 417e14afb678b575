"""Layers whose weights are frozen and packed.

A layer stays the same object. Its class becomes a subclass of the one that it had, so that peft and transformers still
know it, and each weight is replaced by integer parameters that hold the codes and scales.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import Quantized
from ._checks import DTYPES, check_dtypes, check_places
from ._dispatch import is_plain_eager
from ._frozen_tensor import FrozenTensor, refuse_write
from ._linear import RecipeLayer
from ._matrices import conv1d_class, converted_class
from ._packed_matrix import PackedMatrix, Packing
from ._packed_ops import native_product, product, values_of
from ._routing import expert_weight_names, route
from ._transforms import autocast_dtype, refuse_transforms
from ._wrappers import forward_attribute, own_class


def _weight_property(name: str) -> property:
    def read(layer: "PackedLayer") -> torch.Tensor:
        if name not in layer._weights:
            raise AttributeError(name)
        if torch.compiler.is_compiling():
            return values_of(layer._matrix(name), layer._dtype)
        weight = FrozenTensor(layer._matrix(name), layer._dtype)
        weight._is_param = True  # It then passes for a Parameter, as `get_parameter` requires.
        return weight

    return property(read)


class PackedLayer(torch.nn.Module):
    """What `quantize_weights` and `from_pretrained` turn a layer into. It is still an instance of its earlier class.

    Its weight can be read as a tensor of the earlier shape and dtype, which is dequantised wherever it is used.
    """

    # For each weight: the names of its parameters, its Packing, and whether its transpose is stored. Pickles hold them,
    # so they are plain tuples.
    _weights: dict[str, tuple[tuple[str, str, str], tuple[str, int, int, bool], bool]]
    _dtype: torch.dtype  # The one that the weights would have.
    _plain_class: type

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            f"{type(self).__name__}: a packed layer is made from a plain one; pass that to quantize_weights"
        )

    def quantized(self, name: str = "weight") -> Quantized:
        """A view of the codes and scales of the weight with this name."""
        if name not in self._weights:
            raise ValueError(f"PackedLayer.quantized: name is {name!r}; pass one of {list(self._weights)}")
        matrix = self._matrix(name)
        if matrix.has_row_factors():
            raise ValueError(
                f"PackedLayer.quantized: {name} joins matrices whose tensor scales differ, which a Quantized cannot "
                f"hold; take {name}.dequantize() for the values"
            )
        return matrix.mapped(torch.Tensor.detach).quantized()

    def _matrix(self, name: str) -> PackedMatrix:
        (codes, scales, tensor_scale), packing, is_transposed = self._weights[name]
        held = self._parameters
        return PackedMatrix(held[codes], held[scales], held.get(tensor_scale), Packing(*packing), is_transposed)

    def _multiply(
        self, x: torch.Tensor, name: str, transposes: bool, bias: torch.Tensor | None, offsets: torch.Tensor | None
    ) -> torch.Tensor:
        """``x @ weight + bias``, or with the weight's transpose."""
        (codes_name, scales_name, tensor_scale_name), packing, is_transposed = self._weights[name]
        held = self._parameters
        codes, scales, tensor_scale = held[codes_name], held[scales_name], held.get(tensor_scale_name)
        transposes = transposes != is_transposed
        dtype = autocast_dtype(x)
        if dtype is not None and x.dtype in DTYPES:
            x = x.to(dtype)

        # A step of generation spends about as long in Python as in the kernels, so it goes straight to them. They
        # refuse whatever `_check` does, though in other words.
        is_direct = not torch.is_grad_enabled() and is_plain_eager(x, codes, bias)
        if is_direct and x.dtype in DTYPES and (tensor_scale is None or not tensor_scale.ndim):
            try:
                return native_product(*packing).multiply(
                    x, codes, scales, tensor_scale, offsets, bias, transposes, False
                )
            except (TypeError, ValueError):
                pass
        self._check(x, codes, bias, Packing(*packing).columns_of(codes) if transposes else codes.shape[-2])
        return product(x, codes, scales, tensor_scale, offsets, bias, *packing, transposes)

    def _check(self, x: torch.Tensor, codes: torch.Tensor, bias: torch.Tensor | None, features: int) -> None:
        function = type(self).__name__
        refuse_transforms(function, "leave such layers unquantised", x, bias)
        check_places(function, x, weight=codes, bias=bias)
        check_dtypes(function, input=x, bias=bias)
        if x.shape[-1:] != (features,):
            raise ValueError(f"{function}: input has shape {tuple(x.shape)}; pass {features} features last")

    def _parts(self) -> dict[str, torch.Tensor]:
        held = self._parameters
        return {name: held[name] for names, _, _ in self._weights.values() for name in names if name in held}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        parts = list(self._parts().values())
        probe = fn(parts[0].new_empty(0, dtype=self._dtype))
        casts_integers = fn(parts[0].new_empty(0)).dtype != parts[0].dtype  # Module.type does.
        self._dtype = probe.dtype

        def sparing_parts(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(probe.device) if any(tensor is part for part in parts) else fn(tensor)

        return super()._apply(sparing_parts if casts_integers else fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A weight is loaded whole or not at all, since codes under another weight's scales look ordinary."""
        errors, held = arguments[-1], self._parameters
        for weight, (names, _, _) in self._weights.items():
            own = {prefix + name: held[name] for name in names if name in held}
            given = {key: state_dict[key] for key in own if key in state_dict}
            if getattr(state_dict.get(prefix + weight), "dtype", None) in (*DTYPES, torch.float64):
                errors.append(
                    f"{prefix}{weight} is packed, but the state has its values; load it before quantize_weights"
                )
                return
            if given and _described(given) != _described(own):
                errors.append(
                    f"{prefix}{weight} is packed as {_described(own)}, but the state has {_described(given)} of those; "
                    "quantise the model with the format and block that it had when it was saved"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_weights", ()):
            refuse_write()
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PackedLayer._blank, (self._plain_class,), self.__getstate__()

    @staticmethod
    def _blank(plain_class: type) -> Any:
        return object.__new__(_packed_class(plain_class))

    def _format_repr(self) -> str:
        _, (scheme, *block, _), _ = next(iter(self._weights.values()))
        return f"fmt={scheme!r}, block={tuple(block)}"


def _described(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {key: f"{getattr(t, 'dtype', None)} {tuple(getattr(t, 'shape', ()))}" for key, t in tensors.items()}


class _Linear(PackedLayer):
    weight = _weight_property("weight")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._multiply(input, "weight", True, self.bias, None)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._format_repr()}"


class _Conv1D(PackedLayer):
    weight = _weight_property("weight")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, "weight", False, self.bias, None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self._format_repr()})"


class _Experts(PackedLayer):
    """It follows the contract of transformers' `use_experts_implementation`, with two grouped products and no wait."""

    gate_up_proj, up_proj, down_proj = map(_weight_property, ("gate_up_proj", "up_proj", "down_proj"))

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        def multiply(x: torch.Tensor, name: str, offsets: torch.Tensor) -> torch.Tensor:
            return self._multiply(x, name, not self.is_transposed, None, offsets)

        count = self._matrix("down_proj").codes.shape[0]
        return route(self, count, hidden_states, top_k_index, top_k_weights, multiply)

    def extra_repr(self) -> str:
        return self._format_repr()


def weight_names(layer: torch.nn.Module) -> tuple[str, ...]:
    """Those that are packed together, or none if the layer's class has no packed form."""
    if isinstance(layer, PackedLayer):
        return tuple(layer._weights)
    if type(layer) is own_class(layer) and converted_class(layer):
        return ("weight",)
    return expert_weight_names(layer)


def has_inputs_first(layer: torch.nn.Module) -> bool:
    """Whether the layer's weights have the shape (inputs, outputs), and not PyTorch's."""
    return isinstance(layer, conv1d_class()) or bool(getattr(layer, "is_transposed", False))


@functools.cache
def _packed_class(plain_class: type) -> type:
    base = _Linear if plain_class is torch.nn.Linear else _Conv1D if plain_class is conv1d_class() else _Experts
    return type(f"Packed{plain_class.__name__}", (base, plain_class), {"_plain_class": plain_class})


def _as_parameters(matrix: PackedMatrix) -> PackedMatrix:
    """They are not buffers, which DDP would send to every rank at every step."""

    def parameter(tensor: torch.Tensor) -> torch.Tensor:
        is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        own = tensor if is_whole and not tensor.is_inference() else tensor.clone(memory_format=torch.contiguous_format)
        held = torch.nn.Parameter(own, requires_grad=False)
        held._is_hf_initialized = True
        return held

    with torch.inference_mode(False):  # Backward could not save an inference tensor.
        return matrix.mapped(parameter)


def pack_layer(layer: Any, matrices: Mapping[str, PackedMatrix], dtype: torch.dtype) -> None:
    """Replace each of the layer's `weight_names` by a packed matrix.

    The parameters' names spell out the packing, so that a state dict cannot be read in another.
    """
    weights, forward = {}, forward_attribute(layer)
    for weight, matrix in {weight: _as_parameters(matrix) for weight, matrix in matrices.items()}.items():
        codes = f"{weight}_{matrix.packing.scheme}" + "_transposed" * matrix.is_transposed
        names = codes, "{}_scale_{}x{}".format(weight, *matrix.block_sides), f"{weight}_tensor_scale"
        weights[weight] = names, tuple(matrix.packing), matrix.is_transposed
        del layer._parameters[weight]
        layer._parameters.update({name: part for name, part in zip(names, matrix, strict=False) if part is not None})
    for attribute in ("_recipe", "_emulate", "_histories", "_noise", "_fuses"):
        vars(layer).pop(attribute, None)
    layer._weights, layer._dtype = weights, dtype
    plain_class: type = type(layer).__bases__[-1] if isinstance(layer, RecipeLayer) else type(layer)
    layer.__class__ = _packed_class(plain_class)
    # A bound method that is stored on the instance, as accelerate does, would still run the old class's forward.
    if forward in vars(layer):
        setattr(layer, forward, type(layer).forward.__get__(layer))
