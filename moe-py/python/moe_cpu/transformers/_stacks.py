"""The parameters of experts that `load` has packed. Each has a block of weights for each expert."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._arrays import borrow
from .._calls import ExpertsCall
from .._loaded import Loaded
from .._packed import Packed, new_floats
from .._weight import PackedWeight
from ._adapted import Adapted
from ._gate import Activation


class PackedLayer(Loaded):
    """The packed experts of one module. They never change, so copies of a model share them."""

    def __init__(self, native: _native.Experts, activation: Activation, width: int, is_gated: bool) -> None:
        self.native, self.activation = native, activation
        self.experts, self.top_k, hidden = native.shape
        self.is_gated = is_gated
        self.shapes = (width * (1 + is_gated), hidden), (hidden, width)
        """Of one expert's gate with up, and of its down."""
        self.can_project = native.can_project
        # Beside a GPU, `load` puts a `HybridCall` here.
        self.call: Any = ExpertsCall(native, lenient=True)
        self._describe(native)

    def matrix(self, expert: int, is_down: bool, dtype: torch.dtype) -> torch.Tensor:
        """An expert's down, or its gate and then its up, as [outputs, inputs]."""
        # Our kernels write no other types.
        floats = new_floats(self.shapes[is_down], dtype if dtype == torch.bfloat16 else torch.float32)
        self.native.decode(expert, is_down, borrow("floats", floats))
        return floats.to(dtype)

    def bias(self, expert: int, is_down: bool, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(self.native.biases(expert)[is_down], dtype=dtype, device="cpu")


@dataclass(frozen=True)
class Role:
    """What one parameter of a module holds."""

    name: str
    """Within the module."""
    is_down: bool
    is_bias: bool = False
    arrange: Callable[[torch.Tensor], torch.Tensor] = dataclasses.field(default=lambda it: it, compare=False)
    """Gives an expert's block of the parameter, from its `PackedLayer.matrix` or `PackedLayer.bias`."""


class Stack(Packed):
    def __init__(self, name: str, layer: PackedLayer, role: Role, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.name, self.role, self.shape, self.dtype = name, role, tuple(shape), dtype
        self.layer: PackedLayer | None = layer
        """None once the floats have taken over, so that its memory can be freed."""

    def floats(self) -> torch.Tensor:
        return self.floats_around(range(math.prod(self.shape)))[0]

    def floats_around(self, elements: range) -> tuple[torch.Tensor, int]:
        """Only the experts that have these elements are decoded. They are not kept, as experts are most of a model."""
        if self.layer is None:
            assert self._floats is not None
            return self._floats, 0
        size = math.prod(self.shape) // self.layer.experts
        experts = range(elements.start // size, (elements.stop - 1) // size + 1)
        read = self.layer.bias if self.role.is_bias else self.layer.matrix
        floats = new_floats((len(experts) * size // self.shape[-1], self.shape[-1]), self.dtype)
        for expert, place in zip(experts, floats.view(len(experts), -1), strict=True):
            block = self.role.arrange(read(expert, self.role.is_down, self.dtype))
            place.view(block.shape).copy_(block)
        return floats, experts.start * size

    def copy(self, dtype: torch.dtype) -> "Stack":
        assert self.layer
        return Stack(self.name, self.layer, self.role, self.shape, dtype)

    def held_bytes(self) -> dict[int, int]:
        return super().held_bytes() if self.layer is None else {id(self.layer): self.layer.nbytes}

    def hand_over(self, cause: str | None) -> None:
        super().hand_over(cause)
        self.layer = None

    def plus_product(self, weight: Any, *factors: Any, **keywords: Any) -> Any:
        """This is how PEFT adds a LoRA to experts, in each call."""
        is_plain = self.layer and not weight.requires_grad and set(keywords) <= {"alpha"} and len(factors) == 2
        if not is_plain or not Adapted.fits(weight, *factors):
            return NotImplemented
        # A copy keeps these values, whatever is written to the weight later.
        return Adapted(PackedWeight.parameter(self.copy(self.dtype)), *factors, keywords.get("alpha", 1))


def stack_of(tensor: Any) -> Stack | None:
    """What a tensor stands for, if it is a whole parameter of experts that is still packed."""
    is_whole = type(tensor) is PackedWeight and tensor.is_as_packed
    return tensor.packed if is_whole and type(tensor.packed) is Stack and tensor.packed.layer else None


def layer_of(tensors: Sequence[Any], names: Sequence[str]) -> PackedLayer | None:
    """The packed experts that these tensors all stand for, each as the parameter of its name."""
    layer = None
    for tensor, name in zip(tensors, names, strict=True):
        stack = stack_of(tensor)
        if stack is None or stack.role.name != name or (layer is not None and stack.layer is not layer):
            return None
        layer = stack.layer
    return layer


def install(module: Any, prefix: str, layer: PackedLayer, roles: Sequence[Role]) -> None:
    """Put parameters that stand for `layer` in the place of a module's own. `prefix` is the module's name."""
    for role in roles:
        owner, _, key = role.name.rpartition(".")
        like = module.get_parameter(role.name)
        stack = Stack(f"{prefix}.{role.name}", layer, role, like.shape, like.dtype)
        setattr(module.get_submodule(owner), key, PackedWeight.parameter(stack))
