"""SGLang's own wrapper classes, read from its wheels, with the GPU and the rest of SGLang mocked.

A GPU rank is a thread with its own copy of the module.
"""

import functools
import importlib.machinery
import os
import sys
import threading
import types
import zipfile
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from kt_reference import host_tensors, host_weights
from reference import mixture

TopK = namedtuple("TopK", "topk_weights topk_ids router_logits")
Dispatch = namedtuple("Dispatch", "hidden_states topk_output")
Combine = namedtuple("Combine", "hidden_states")
FILE = "sglang/srt/layers/moe/kt_ep_wrapper.py"


def wheel(distribution):
    folder = os.environ.get("MOE_HOST_WHEELS")
    if not folder:
        pytest.skip("MOE_HOST_WHEELS is unset, so SGLang's code did not run; `cargo xtask test` sets it")
    (path,) = Path(folder).glob(f"{distribution}-*.whl")
    return zipfile.ZipFile(path)


@functools.cache
def _code(distribution):
    return compile(wheel(distribution).read(FILE), f"{distribution}/{FILE}", "exec")


class Mocks:
    """Makes every module of SGLang a mock, which has `known` for those names."""

    def __init__(self, known):
        self.known = known

    def find_spec(self, name, *_):
        is_mocked = name.partition(".")[0] == "sglang"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return self.known[name] if name in self.known else MagicMock()

        module.__getattr__ = attribute


class _Without:
    """A module with some names replaced."""

    def __init__(self, module, **replaced):
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(self._module, name)


class Group:
    """`torch.distributed` among threads. Rank 0 is the source of every broadcast."""

    ReduceOp = types.SimpleNamespace(MIN=min, MAX=max)

    def __init__(self, ranks):
        self.ranks, self.meeting, self.values, self.own = ranks, threading.Barrier(ranks), {}, threading.local()

    def each(self, work):
        results, errors = [None] * self.ranks, []

        def run(rank):
            self.own.rank = rank
            try:
                with torch.no_grad():
                    results[rank] = work(rank)
            except BaseException as error:
                errors.append(error)
                self.meeting.abort()

        threads = [threading.Thread(target=run, args=[rank]) for rank in range(self.ranks)]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
        if errors:
            raise errors[0]
        return results

    def _gather(self, value):
        self.values[self.own.rank] = value
        self.barrier()
        values = [self.values[rank] for rank in range(self.ranks)]
        self.barrier()
        return values

    def is_initialized(self):
        return True

    def barrier(self, group=None):
        self.meeting.wait()

    def broadcast(self, tensor, src, group):
        tensor.copy_(self._gather(tensor.clone())[0])

    def broadcast_object_list(self, values, src, group):
        values[:] = self._gather(list(values))[0]

    def all_reduce(self, tensor, op, group):
        tensor.fill_(op(self._gather(int(tensor))))


def wrapper_module(distribution, group, monkeypatch):
    def record(stream):
        # SGLang refills a slot once rank 0 has copied from it. Other GPUs keep pace with that, and so must threads.
        if sys._getframe(1).f_code.co_name.startswith("_prepare_weight"):
            group.barrier()

    cuda = MagicMock(**{"is_available.return_value": False})
    cuda.Event = lambda: types.SimpleNamespace(record=record, synchronize=lambda: None)
    module = types.ModuleType(f"kt_ep_wrapper_{len(sys.modules)}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(_code(distribution), vars(module))
    module.torch, module.dist = _Without(torch, cuda=cuda), group
    module.os = _Without(os, sched_setaffinity=lambda *_: None)
    module.ctypes = _Without(vars(module).get("ctypes"), CDLL=lambda _: MagicMock(numa_available=lambda: 0))
    module.gc = MagicMock()
    module.gptq_marlin_repack = module.marlin_permute_scales = lambda tensor, *_: tensor.clone()
    return module


@dataclass
class RunnerConfig:
    activation: str = "silu"
    gemm1_alpha: float | None = None
    gemm1_clamp_limit: float | None = None
    swiglu_limit: float | None = None
    routed_scaling_factor: float | None = None
    num_experts: int = 0
    num_local_experts: int = 0


class GpuMethod:
    """Has parameters of the names, types and shapes that SGLang's methods give theirs, and multiplies in float64."""

    num_bits, packed_factor, group_size = 4, 8, 32

    def __init__(self, kind, function):
        self.kind, self.function = kind, function
        codes = "weight_packed" if kind == "int4" else "weight"
        scales = "weight_scale" if kind in ("int4", "channel_fp8") else "weight_scale_inv"
        self.names = [f"{matrix}_{it}" for matrix in ("w13", "w2") for it in (codes, scales)]

    def create_weights(self, layer, num_experts, hidden_size, intermediate_size_per_partition, params_dtype):
        width = intermediate_size_per_partition
        for at, (rows, columns) in (0, (2 * width, hidden_size)), (2, (hidden_size, width)):
            forms = {
                "bf16": [(rows, columns, params_dtype)],
                "block_fp8": [(rows, columns, torch.float8_e4m3fn), (rows // 128, columns // 128, torch.float32)],
                "channel_fp8": [(rows, columns, torch.float8_e4m3fn), (rows, 1, torch.float32)],
                "int4": [(columns // 8, rows, torch.int32), (columns // 32, rows, params_dtype)],
                "mxfp4": [(rows, columns // 2, torch.int8), (rows, columns // 32, torch.float32)],
                "mxfp8": [(rows, columns, torch.float8_e4m3fn), (rows, columns // 32, torch.uint8)],
            }
            for name, (*shape, dtype) in zip(self.names[at:], forms[self.kind], strict=False):
                parameter = torch.nn.Parameter(torch.zeros(num_experts, *shape, dtype=dtype), requires_grad=False)
                parameter.format_ue8m0 = self.kind == "mxfp8"
                layer.register_parameter(name, parameter)

    def load(self, layer, tensors, index, experts, rank, ranks):
        """Fill the parameters with some of a checkpoint's experts."""
        for place, expert in enumerate(experts):
            for name, own in zip(self.names, host_tensors(tensors, self.kind, index, expert, ranks)[rank], strict=True):
                if (parameter := getattr(layer, name, None)) is not None:
                    own = own if "scale" in name else own.view(parameter.dtype)
                    parameter[place] = own.T if self.kind == "int4" else own
        if self.kind == "int4":
            # The shape of Marlin's order, which is mocked away.
            for parameter in layer.w13_weight_packed, layer.w2_weight_packed:
                parameter.data = parameter.view(len(parameter), parameter.shape[1] // 2, 2 * parameter.shape[2])

    def create_moe_runner(self, layer, config):
        pass

    def process_weights_after_loading(self, layer):
        pass

    def apply(self, layer, dispatch):
        tensors = [getattr(layer, name, None) for name in self.names]
        if self.kind == "int4":
            tensors[::2] = [it.view(len(it), 2 * it.shape[1], -1) for it in tensors[::2]]
            tensors = [it.mT.contiguous() for it in tensors]
        w13, w2 = host_weights(self.kind, *tensors[:2]), host_weights(self.kind, *tensors[2:])
        x, (weights, ids, _) = dispatch
        return Combine(mixture(x, ids, weights, *w13.chunk(2, 1), w2, **self.function))


class DeepSeekMxfp4MoEMethod(GpuMethod):
    """SGLang knows MXFP4 by this name."""
