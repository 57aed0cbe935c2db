"""`KTMoEWrapper`: kt-kernel's arguments and calls, on our experts."""

import copy
import dataclasses
import inspect
import logging
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .. import _native
from .._arrays import borrow, dense, integers
from .._checkpoints import open_checkpoint
from .._loaded import Loaded
from .._options import Options, PathLike, threads_beside_gpu
from .._spec import Matrix, Spec, count
from . import _carries, _cuda
from ._converted import Converted
from ._handoff import DTYPES, Channel, release_buffers, view_of
from ._methods import METHODS, check_fit, check_name, exported_scales, lacks

# The attributes that `load_weights` reads, and so those that may be given new values.
_READ_AT_LOAD = ("layer_idx", "weight_path", "method")
_FREE = ("gpu_experts_mask", "chunked_prefill_size")


class KTMoEWrapper(Loaded):
    """The routed experts of one layer, for an engine that keeps the rest on a GPU.

    The positional arguments are kt-kernel's. Without a mask, the ids below `num_gpu_experts` are the GPU's. Without a
    count of threads there is one for each core but one. Our own arguments are:

    Args:
        load_masked_experts: If false, experts that are masked when the weights load take no host memory. Unmasking one
            is then an error.
        host_callbacks: Signal with host callbacks even where the driver has stream memory operations.
        precision, isa, cache, pin_threads, scratch_budget_mib, widen_codebooks: As in `Layer.from_pretrained`.
    """

    _capture_batch_sizes: list[int] = []
    _is_built = False
    _model: _carries.Model | None = None

    def __init__(
        self,
        layer_idx: int,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        moe_intermediate_size: int,
        gpu_experts_mask: torch.Tensor | None = None,
        cpuinfer_threads: int | None = None,
        threadpool_count: int | None = None,
        weight_path: PathLike = "",
        chunked_prefill_size: int | None = None,
        cpu_save: bool = False,
        max_deferred_experts_per_token: int | None = None,
        method: str = "AMXINT4",
        numa_nodes: Sequence[int] | None = None,
        mode: str = "inference",
        num_gpu_experts: int | None = 0,
        lora_rank: int = 16,
        lora_alpha: float = 32.0,
        lora_dropout: float = 0.0,
        max_cache_depth: int = 1,
        group_size: int = 128,
        zero_point: bool = True,
        full_weight_grad: bool = False,
        swiglu_limit: float = 0.0,
        swiglu_alpha: float = 0.0,
        *,
        load_masked_experts: bool = True,
        host_callbacks: bool = False,
        **options: Any,
    ) -> None:
        training = {
            "mode": mode != "inference",
            "lora_rank": lora_rank != 16,
            "lora_alpha": lora_alpha != 32.0,
            "lora_dropout": lora_dropout != 0.0,
            "max_cache_depth": max_cache_depth != 1,
            "group_size": group_size != 128,
            "zero_point": not zero_point,
            "full_weight_grad": full_weight_grad,
        }
        if changed := [option for option, is_set in training.items() if is_set]:
            lacks(", ".join(changed), "training or expert LoRA")
        if cpu_save:
            lacks("cpu_save", "writing kt-kernel's converted files; pass cache= to keep packed weights")
        if "quantize" in options:
            raise TypeError("quantize: the method says what is quantized")
        check_name(method)
        if numa_nodes is not None and threadpool_count not in (None, len(numa_nodes)):
            raise ValueError(f"numa_nodes: expected threadpool_count = {threadpool_count} nodes, found {numa_nodes}")

        self.layer_idx, self.num_experts, self.num_experts_per_tok = layer_idx, num_experts, num_experts_per_tok
        self.hidden_size, self.moe_intermediate_size, self.method = hidden_size, moe_intermediate_size, method
        self.weight_path, self.chunked_prefill_size = weight_path, chunked_prefill_size
        self._mask_bytes = _native.Mask(count("num_experts", num_experts))
        self._mask = view_of(self._mask_bytes, num_experts)
        if gpu_experts_mask is not None:
            self.gpu_experts_mask = gpu_experts_mask
        if num_gpu_experts:
            self._mask_first(count("num_gpu_experts", num_gpu_experts), has_mask=gpu_experts_mask is not None)
        self.max_deferred_experts_per_token = count(
            "max_deferred_experts_per_token", max_deferred_experts_per_token or 0
        )
        self._spec = Spec(num_experts_per_tok, hidden_size, moe_intermediate_size, layer=layer_idx)
        self._spec.swiglu_alpha, self._spec.swiglu_limit = swiglu_alpha or None, swiglu_limit or None
        nodes = None if numa_nodes is None else tuple(dict.fromkeys(numa_nodes))
        threads = threads_beside_gpu(nodes) if cpuinfer_threads is None else count("cpuinfer_threads", cpuinfer_threads)
        parts = None if threadpool_count is None else count("threadpool_count", threadpool_count)
        self._threads = threads
        chosen = Options(threads=threads, parts=parts, **options).resolve(nodes)
        self._options = {it.quantize: chosen.quantizing(it.quantize) for it in METHODS.values()}
        self._load_masked, self._host_callbacks = load_masked_experts, host_callbacks
        self._experts: _native.Experts | None = None
        self._cpu_layer: _native.CpuLayer | None = None
        self._channels: dict[_cuda.Link, Channel] = {}
        self._submitted: Channel | torch.Tensor | None = None
        self._is_built = True

    def _mask_first(self, experts: int, has_mask: bool) -> None:
        """Upstream SGLang gives the count of the GPU's experts in the place of a mask."""
        if not has_mask:
            self._mask[:experts] = True
        if (masked := int(self._mask.sum())) != experts:
            expected = f"the {masked} of gpu_experts_mask" if has_mask else f"at most {masked}"
            raise ValueError(f"num_gpu_experts: expected {expected}, found {experts}")

    def __setattr__(self, name: str, value: object) -> None:
        """A new value either takes effect or raises."""
        if self._is_built and name in _SETTINGS and not (name in vars(self) and vars(self)[name] == value):
            if name not in _READ_AT_LOAD:
                raise AttributeError(f"{name} cannot be changed; make a new KTMoEWrapper")
            if name == "method":
                check_name(str(value))
            # The old weights must not answer for the new setting.
            self._experts = self._cpu_layer = None
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> "KTMoEWrapper":
        """The copy shares the weights, which never change, and has a mask and a hand-off of its own."""
        other = copy.copy(self)
        other._model = copy.deepcopy(self._model, memo)
        other._spec, other._channels, other._submitted = copy.copy(self._spec), {}, None
        other._mask_bytes = _native.Mask(self.num_experts)
        other._mask = view_of(other._mask_bytes, self.num_experts)
        other.gpu_experts_mask = self._mask
        if self._experts is not None:
            other._cpu_layer = other._cpu_layer_of(self._experts)
        return other

    @property
    def gpu_experts_mask(self) -> torch.Tensor:
        """True for each expert that the CPU skips. It is read as each batch runs, so overwrite it in place."""
        return self._mask

    @gpu_experts_mask.setter
    def gpu_experts_mask(self, mask: torch.Tensor) -> None:
        if mask.shape != self._mask.shape:
            raise ValueError(f"gpu_experts_mask: expected shape [{self.num_experts}], found {list(mask.shape)}")
        self._mask.copy_(mask)

    def load_weights(self, physical_to_logical_map_cpu: torch.Tensor | None = None) -> None:
        """Load this layer from the checkpoint at `weight_path`. Id p runs the checkpoint's expert map[p]."""
        self._place(physical_to_logical_map_cpu)
        try:
            checkpoint = open_checkpoint(self.weight_path)
            experts = checkpoint.experts(self._spec, self._options[METHODS[self.method].quantize])
        except (OSError, ValueError):
            if not (converted := Converted(Path(self.weight_path), self.layer_idx)):
                raise
        else:
            return self._adopt(experts, checkpoint.is_gguf)
        sizes = self.num_experts, self.hidden_size, self.moe_intermediate_size
        matrices = converted.matrices(self.method, *sizes, self._threads)
        self._adopt(_native.pack(matrices, "separate", self._spec, self._options[None], self.weight_path))

    def load_weights_from_tensors(
        self,
        gate_proj: torch.Tensor,
        up_proj: torch.Tensor,
        down_proj: torch.Tensor,
        physical_to_logical_map_cpu: torch.Tensor | None = None,
    ) -> None:
        """Load float weights [E, I, H], [E, I, H] and [E, H, I], for the methods BF16, AMXINT8 and AMXINT4.

        If `weight_path` has a config, the experts compute what that says, and otherwise SiLU.
        """
        self._place(physical_to_logical_map_cpu)
        given = {"gate_proj": gate_proj, "up_proj": up_proj, "down_proj": down_proj}
        matrices = [Matrix(borrow(name, tensor), [None] * 4) for name, tensor in given.items()]
        chosen = self._options[METHODS[self.method].quantize]
        self._adopt(_native.pack(matrices, "separate", self._spec, chosen, self.weight_path or None))

    def _place(self, placement: torch.Tensor | None) -> None:
        self._spec.layer = count("layer_idx", self.layer_idx)
        name = "physical_to_logical_map_cpu"
        experts = range(self.num_experts) if placement is None else integers(name, placement)
        if len(experts) != self.num_experts:
            raise ValueError(f"{name}: expected {self.num_experts} entries, found {len(experts)}")
        absent = [masked and not self._load_masked for masked in self._mask.tolist()]
        self._spec.expert_map = [None if out else count(name, at) for at, out in zip(experts, absent, strict=True)]

    def _adopt(self, experts: _native.Experts, is_gguf: bool = False) -> None:
        check_fit(self.method, experts, is_gguf)
        cpu_layer = self._cpu_layer_of(experts)
        for channel in self._channels.values():
            channel.registration.replace(cpu_layer)
        self._experts, self._cpu_layer = experts, cpu_layer
        self._describe(experts)
        facts = self.layer_idx, " and ".join(experts.formats), self.nbytes / 2**20, self.isa, self._threads
        logging.getLogger("moe_cpu.kt").info("moe_cpu: layer %d: %s, %.0f MiB, %s on %d threads", *facts)

    def _cpu_layer_of(self, experts: _native.Experts) -> _native.CpuLayer:
        key = os.fspath(self.weight_path or ""), self._spec.hidden_size
        self._model = _carries.join(self, self.layer_idx, key, self._model)
        deferred = self.max_deferred_experts_per_token
        return _native.CpuLayer(experts, self._mask_bytes, self.layer_idx, deferred, self._model.carry)

    def submit_forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: int | None
    ) -> None:
        """Start a batch. With CUDA tensors this only adds to the stream; with CPU tensors it does the work.

        Ids that are negative, too large or masked add nothing. A failure in an earlier batch is raised here.
        """
        if self._cpu_layer is None or self._submitted is not None:
            raise RuntimeError(f"call {'load_weights' if self._cpu_layer is None else 'sync_forward'} first")
        self._check()
        width, top_k = self._spec.hidden_size, self._spec.top_k
        if hidden_states.shape[-1:] != (width,):
            raise ValueError(f"hidden_states: expected shape [..., {width}], found {list(hidden_states.shape)}")
        if hidden_states.dtype not in DTYPES or topk_ids.is_floating_point():
            raise TypeError(
                f"expected float hidden_states and integer topk_ids, found {hidden_states.dtype} and {topk_ids.dtype}"
            )
        hidden = hidden_states.detach().reshape(-1, width)
        shape = [len(hidden), top_k]
        for name, tensor in {"topk_ids": topk_ids, "topk_weights": topk_weights}.items():
            if list(tensor.shape) != shape or tensor.device != hidden.device:
                raise ValueError(
                    f"{name}: expected {shape} on {hidden.device}, found {list(tensor.shape)} on {tensor.device}"
                )
        link = self._link(hidden.device)
        if len(hidden) == 0:
            self._submitted = torch.empty_like(hidden)
        elif link is None:
            self._submitted = self._run_here(self._cpu_layer, hidden, topk_ids, topk_weights.detach())
        else:
            if self._mask.data_ptr() != self._mask_bytes.address:
                raise RuntimeError("gpu_experts_mask: its memory was replaced, so changes to it would not be seen")
            with link.on(cuda_stream):
                if link not in self._channels:
                    self._channels[link] = Channel(link, self._cpu_layer, self.layer_idx, self._host_callbacks)
                    weakref.finalize(self, self._channels[link].close).atexit = False
                self._channels[link].submit(hidden, topk_ids, topk_weights.detach())
            self._submitted = self._channels[link]

    def _run_here(
        self, cpu_layer: _native.CpuLayer, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        if self._mask.data_ptr() != self._mask_bytes.address:
            view_of(self._mask_bytes, self.num_experts).copy_(self._mask)
        output = torch.empty(hidden.shape, dtype=hidden.dtype, device="cpu")
        routing = dense("topk_ids", ids), dense("topk_weights", weights)
        cpu_layer.forward(dense("hidden_states", hidden), *routing, borrow("output", output))
        return output

    def sync_forward(self, hidden_states: torch.Tensor, cuda_stream: int | None) -> torch.Tensor:
        """Return the submitted batch's result [M, H]. On a GPU it is reused from the layer after next on."""
        submitted, self._submitted = self._submitted, None
        if submitted is None:
            raise RuntimeError("call submit_forward first")
        if isinstance(submitted, Channel):
            with submitted.link.on(cuda_stream):
                submitted = submitted.sync()
        self._check()
        return submitted

    def forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: int | None
    ) -> torch.Tensor:
        """Submit, then sync."""
        self.submit_forward(hidden_states, topk_ids, topk_weights, cuda_stream)
        return self.sync_forward(hidden_states, cuda_stream)

    def _link(self, device: torch.device) -> _cuda.Link | None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"hidden_states: expected a CPU or CUDA tensor, found one on {device}")
        return _cuda.link_to(device) if device.type == "cuda" else None

    def _check(self) -> None:
        for channel in self._channels.values():
            channel.registration.check()

    def submit_write_weight_scale_to_buffer(
        self,
        gpu_tp_count: int,
        expert_id: int,
        w13_weight_ptrs: Sequence[int],
        w13_scale_ptrs: Sequence[int],
        w2_weight_ptrs: Sequence[int],
        w2_scale_ptrs: Sequence[int],
    ) -> None:
        """Start to write one id's codes and scales, cut for the GPU ranks. Each list has an address for each rank.

        The memory must stay allocated and untouched until `sync_write_weight_scale_to_buffer` returns.
        """
        if self._experts is None:
            raise RuntimeError("call load_weights first")
        scales = exported_scales(self.method, self._experts)
        addresses = [list(it) for it in (w13_weight_ptrs, w13_scale_ptrs, w2_weight_ptrs, w2_scale_ptrs)]
        ranks = count("gpu_tp_count", gpu_tp_count)
        _native.submit_export(self._experts, count("expert_id", expert_id), scales, ranks, addresses)

    def sync_write_weight_scale_to_buffer(self) -> None:
        """Wait for every export that any layer has started."""
        _native.sync_exports()

    @staticmethod
    def set_capture_batch_sizes(capture_bs: Sequence[int]) -> None:
        """Record the sizes. A buffer is kept for good once a graph has captured it, whatever its size."""
        KTMoEWrapper._capture_batch_sizes = list(capture_bs)

    @staticmethod
    def get_capture_batch_sizes() -> list[int]:
        return list(KTMoEWrapper._capture_batch_sizes)

    @staticmethod
    def clear_buffer_cache() -> None:
        """Free the buffers that no graph has captured."""
        release_buffers()


# Every argument and every fact of the weights, whether or not it is kept as an attribute.
_ARGUMENTS = {*inspect.signature(KTMoEWrapper).parameters, *(it.name for it in dataclasses.fields(Options))}
_SETTINGS = {*_ARGUMENTS, *Loaded.__annotations__} - set(_FREE)
