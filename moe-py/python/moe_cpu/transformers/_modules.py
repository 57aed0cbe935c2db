"""The classes that `load` gives to a model's experts and dense layers. The modules stay the model's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._weight import PackedWeight, linear
from ._forward import forward, runner_of
from ._stacks import PackedLayer, stack_of


class PackedLinear(torch.nn.Linear):
    """Any module would multiply by a `PackedWeight` on our kernels. This one gets there in half the time."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        own = self._parameters
        # Pruning and parametrizing take a parameter out of there.
        if "weight" in own and "bias" in own:
            return linear(input, own["weight"], own["bias"])
        return super().forward(input)


class PackedModule(torch.nn.Module):
    """Comes before the class of a module that has packed experts among its parameters."""

    _classes: tuple[type["PackedModule"], type]

    @classmethod
    def adopt(cls, module: Any) -> None:
        classes: Any = cls, type(module)
        module.__class__ = _joint_class(classes)

    @property
    def layer(self) -> PackedLayer | None:
        """Its packed experts, unless floats have taken over from all of those."""
        return next((stack.layer for it in self.parameters() if (stack := stack_of(it))), None)

    @property
    def nbytes(self) -> int:
        """Bytes of packed weights."""
        return self.layer.nbytes if self.layer else 0

    def __getattr__(self, name: str) -> Any:
        """It also tells the rest of what any loaded layer does."""
        if name in ("isa", "weight_error", "cache_notes") and (layer := self.layer):
            return getattr(layer, name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        if (layer := self.layer) is None:
            return "floats"
        on_gpu = f", {kept} on the GPU" if (kept := getattr(layer.call, "kept", 0)) else ""
        return f"{' and '.join(layer.native.formats)}, {layer.nbytes} bytes, {layer.isa}{on_gpu}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to` and its kin leave the experts packed, unless they are sent to a device that cannot call them."""
        layer = self.layer
        is_beside_gpu = layer is not None and hasattr(layer.call, "kept")

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if (stack := stack_of(tensor)) is None:
                return fn(tensor)
            wanted = fn(torch.empty(0, dtype=tensor.dtype, device="cpu"))
            if not wanted.is_floating_point() or not (wanted.is_cpu or (is_beside_gpu and not wanted.is_meta)):
                return fn(tensor)
            return tensor if wanted.dtype == tensor.dtype else PackedWeight.parameter(stack.copy(wanted.dtype))

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module has the joint class under its name, so a pickle has the two that it is made of."""
        return _new, self._classes, self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _joint_class(classes: tuple[type[PackedModule], type]) -> type:
    """It has the name of the model's class, since transformers and PEFT look modules up by that."""
    theirs = classes[1]
    return type(theirs.__name__, classes, {"_classes": classes, "__module__": theirs.__module__})


def _new(ours: type[PackedModule], theirs: type) -> Any:
    return object.__new__(_joint_class((ours, theirs)))


class PackedExperts(PackedModule):
    """For experts with transformers' common interface."""

    _number: torch.Tensor
    """That of its runner. As an attribute, it lets one compiled graph serve every layer."""

    @classmethod
    def adopt(cls, module: Any) -> None:
        super().adopt(module)
        module._number = runner_of(module).number

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._number = runner_of(self).number

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return forward(self, hidden_states, top_k_index, top_k_weights)


class Llama4Block(PackedModule):
    """Llama-4's own block runs every expert on every token."""

    router: Any
    experts: Any
    shared_expert: Any
    top_k: int

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        flat = hidden_states.reshape(-1, hidden_states.shape[-1])
        _, logits = self.router(flat)
        best, ids = logits.topk(self.top_k)
        return self.experts(flat, ids, best.float().sigmoid()) + self.shared_expert(flat), logits
