"""What `load` does for a model on a GPU, whose routed experts stay with the CPU."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._spec import count
from ..kt._cuda import link_to
from ..kt._handoff import Channel, view_of
from ._gpu_function import Function, function_of
from ._gpu_weights import Conveyor, Kept, Sent
from ._planner import Planner
from ._stacks import PackedLayer, stack_of

# A shorter batch is not divided. The CPU runs its experts as fast as it could decode them for the GPU.
_LEAST_DIVIDED_TOKENS = 129


class Gpu:
    """What the layers of one model share."""

    def __init__(self, device: torch.device, dtype: torch.dtype, prompt_tokens: int | None) -> None:
        if device.index is None and torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
        self.link, self.dtype = link_to(device), dtype
        self.conveyor = Conveyor(self.link, dtype)
        self.record = self.link.recorder()
        self.planner = Planner(self.link, None if prompt_tokens is None else 1)
        self.least_divided_tokens = _LEAST_DIVIDED_TOKENS if prompt_tokens is None else prompt_tokens or math.inf
        # Channels and slots carry one batch at a time.
        self.lock = threading.Lock()
        weakref.finalize(self, self.conveyor.close).atexit = False


class HybridCall:
    """Runs one layer's experts on tensors of the GPU. The first ids may have their weights there."""

    def __init__(self, gpu: Gpu, native: _native.Experts, function: Function | None) -> None:
        self._gpu, self._native, self._function = gpu, native, function
        self._ids, self._top_k, self._hidden = native.shape
        self._kept: Kept | None = None
        self.kept = 0
        """Experts on the GPU."""
        self._mask = _native.Mask(self._ids)
        # Nothing is deferred and each result is copied, so all layers go as the first, and share its buffers.
        cpu_layer = _native.CpuLayer(native, self._mask, 0, 0, _native.Carry())
        with gpu.link.on(None):
            self._channel = Channel(gpu.link, cpu_layer, 0, callbacks=False)
        weakref.finalize(self, self._channel.close).atexit = False

    @property
    def can_keep(self) -> bool:
        return self._function is not None

    def keep(self, budget: int) -> int:
        """Put as many experts on the GPU as fit in `budget` bytes, and return the bytes that they take."""
        assert self._function
        gpu = self._gpu
        expert_bytes = self._function.expert_bytes(self._hidden, gpu.dtype)
        self.kept = min(self._ids, budget // expert_bytes)
        if self.kept:
            with gpu.link.on(None):
                self._kept = Kept(gpu.conveyor, self._native, self._function, self.kept, gpu.record)
            view_of(self._mask, self._ids)[: self.kept] = True
        return self.kept * expert_bytes

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def experts(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self._check(states, ids, weights)
        if len(states) == 0:
            return torch.empty_like(states)
        gpu = self._gpu
        with gpu.lock, gpu.link.on(None):
            self._channel.registration.check()
            if self._kept and self.kept == self._ids:
                return self._kept.run(states, ids, weights).clone()
            # Sending weights takes Python, which a graph does not replay.
            can_divide = self._function and not gpu.link.is_capturing() and len(states) >= gpu.least_divided_tokens
            if not can_divide or gpu.planner.divider.skips(states.nbytes):
                gpu.planner.forget()
                return self._hand_off(states, ids, weights, lambda: self._run_kept(states, ids, weights))
            return self._divide(states, ids, weights)

    def _check(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        device = self._gpu.link.device
        widths = {"hidden_states": self._hidden, "topk_ids": self._top_k, "topk_weights": self._top_k}
        for (name, width), tensor in zip(widths.items(), (states, ids, weights), strict=True):
            if tensor.shape != (len(states), width) or tensor.device != device:
                found = f"{list(tensor.shape)} on {tensor.device}"
                raise ValueError(f"{name}: expected {[len(states), width]} on {device}, found {found}")

    def _run_kept(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        return [self._kept.run(states, ids, weights)] if self._kept else []

    def _hand_off(
        self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, on_gpu: Callable[[], list[torch.Tensor]]
    ) -> torch.Tensor:
        """The sum of the CPU's experts, and of whatever the GPU computes meanwhile."""
        self._channel.submit(states, ids, weights)
        try:
            of_gpu = on_gpu()
        finally:
            of_cpu = self._channel.sync()
        # The channel reuses its tensor.
        return sum(of_gpu, of_cpu) if of_gpu else of_cpu.clone()

    def _divide(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Send the busiest experts to the GPU, and hand the others off.

        All tensors stay on the GPU, so that PyTorch's CPU threads do not wake and spin beside ours.
        """
        assert self._function
        gpu, planner = self._gpu, self._gpu.planner
        # Kept experts and ids that have none count as one more expert, which is never sent.
        free_ids = ids.long().where((ids >= self.kept) & (ids < self._ids), self._ids)
        loads = free_ids.flatten().bincount(minlength=self._ids + 1).tolist()[:-1]
        expert_bytes = self._function.expert_bytes(self._hidden, gpu.dtype)
        division = planner.divide(loads, expert_bytes, states.nbytes, self._channel.registration)

        sent, cpu_ids = None, ids
        if sent_loads := {expert: loads[expert] for expert in division.of_gpu}:
            by_id = free_ids.new_tensor([expert in sent_loads for expert in range(self._ids + 1)], dtype=torch.bool)
            is_sent = by_id[free_ids]
            cpu_ids = free_ids.masked_fill(is_sent, self._ids)
            batch = states, free_ids.where(is_sent, self._ids), weights
            sent = Sent(gpu.conveyor, self._native, self._function, sent_loads, batch)
        planner.note_decoded()

        def on_gpu() -> list[torch.Tensor]:
            of_sent = [sent.finish()] if sent else []
            planner.note_multiplied()
            return of_sent + self._run_kept(states, ids, weights)

        if division.has_cpu_share or not sent:
            output = self._hand_off(states, cpu_ids, weights, on_gpu)
        else:
            output = functools.reduce(torch.add, on_gpu())
        planner.note_ended()
        return output


class Offload:
    """Its methods are called in the order in which they stand."""

    def __init__(self, device: torch.device, dtype: torch.dtype, experts_gib: float, prompt_tokens: int | None) -> None:
        if not 0 <= experts_gib < math.inf:
            raise ValueError(f"gpu_experts_gib: expected a size, found {experts_gib}")
        self._budget = int(experts_gib * 2**30)
        self._gpu = Gpu(device, dtype, None if prompt_tokens is None else count("gpu_prompt_tokens", prompt_tokens))
        self._functions: dict[str, Function | None] = {}

    def move_all_but(self, model: Any, outline: Any, experts: list[str]) -> None:
        """It comes before the long work of packing, since the GPU may be too small."""
        # A function keeps its module, so it gets that of the outline, which has no weights and never changes.
        self._functions = {name: function_of(outline.get_submodule(name)) for name in experts}
        if self._budget and not any(self._functions.values()):
            raise NotImplementedError(f"gpu_experts_gib: the experts of {type(model).__name__} run only on the CPU")
        modules = {name: model.get_submodule(name) for name in experts}
        for name in modules:
            model.set_submodule(name, torch.nn.Identity())
        model.to(self._gpu.link.device)
        for name, module in modules.items():
            model.set_submodule(name, module)

    def finish(self, model: Any) -> None:
        """Follows the packing of all experts."""
        functions: dict[PackedLayer, Function | None] = {}
        for name, function in self._functions.items():
            stacks = map(stack_of, model.get_submodule(name).parameters())
            functions |= {stack.layer: function for stack in stacks if stack and stack.layer}
        for layer, function in functions.items():
            layer.call = HybridCall(self._gpu, layer.native, function)
        # Routers and norms may be inside the modules that have stayed behind.
        model.to(self._gpu.link.device)
        calls = [layer.call for layer in functions if layer.call.can_keep]
        left = self._budget
        for done, call in enumerate(calls):
            left -= call.keep(left // (len(calls) - done))
