"""The launch lines of KTransformers' guides, through SGLang's own wrapper classes."""

import functools
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import gguf_models
import moe_cpu
import pytest
import torch
from kt_reference import EXPORTED, converted, split_by_deferral
from moe_cpu.kt import KTMoEWrapper
from reference import checkpoint, error, mixture, routing
from safetensors.torch import load_file, save_file
from sglang_host import (
    Combine,
    DeepSeekMxfp4MoEMethod,
    Dispatch,
    GpuMethod,
    Group,
    Mocks,
    RunnerConfig,
    TopK,
    wrapper_module,
)
from stand_in import InStep
from test_kt import reconfigure

EXPERTS, TOP_K, LAYERS, ON_GPU, THRESHOLD = 8, 3, 2, 2, 20


@dataclass(frozen=True)
class Line:
    """Counts of threads, of experts and of tokens are scaled down."""

    method: str
    ranks: int
    exports: bool = False
    updates: bool = False
    deferred: int | None = None
    pools: int = 2
    threads: int | None = 2


# Each distinct set of options, with the guides that have it.
LINES = {
    "DeepSeek-V4-Flash": Line("MXFP4", 1, exports=True, updates=True),
    "Kimi-K2-Thinking": Line("AMXINT4", 8),
    "DeepSeek-V3.2": Line("AMXINT4", 1),
    "Kimi-K2.5": Line("RAWINT4", 4, exports=True),
    "Kimi-K2-Thinking-Native": Line("RAWINT4", 2, exports=True, deferred=1),
    "MiniMax-M2.5": Line("FP8", 4, exports=True),
    "Qwen3.5": Line("BF16", 4),
    "AVX2: BF16": Line("BF16", 1, pools=1),
    "AVX2: FP8": Line("FP8", 1, exports=True, pools=1),
    "AVX2: GPTQ": Line("GPTQ_INT4", 1, pools=1),
    "AVX2: Kimi-K2.5": Line("RAWINT4", 4, updates=True, pools=1),
    "GLM-5, 5.1 and 5.2: FP8": Line("FP8", 8, exports=True, updates=True),
    "GLM-4.7, 5, 5.1 and 5.2: BF16": Line("BF16", 8, exports=True, updates=True),
    "GLM-4.7: FP8": Line("FP8_PERCHANNEL", 8, exports=True, updates=True),
    "MiniMax-M3: eight GPUs": Line("MXFP8", 8, exports=True),
    "MiniMax-M3: one GPU": Line("MXFP8", 1, exports=True),
    "Qwen3-Coder-Next: FP8": Line("FP8", 1, exports=True, updates=True),
    "Qwen3-Coder-Next and README: BF16": Line("BF16", 1, exports=True, updates=True),
    "README: AMXINT8": Line("AMXINT8", 1, deferred=2),
    "README: LLAMAFILE": Line("LLAMAFILE", 1, deferred=2),
    "no --kt-cpuinfer": Line("BF16", 1, threads=None),
}
# Upstream has neither export nor updates.
UPSTREAM = list(
    dict.fromkeys(replace(it, exports=False, updates=False, ranks=min(it.ranks, 2)) for it in LINES.values())
)
# What the models of these methods compute: for SGLang, for the reference, and in their config.
FUNCTIONS = {
    "MXFP4": ({"swiglu_limit": 1.0}, {"limit": 1.0}, {"model_type": "deepseek_v4", "swiglu_limit": 1.0}),
    "MXFP8": (
        {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0},
        {"activation": "swigluoai"},
        {"model_type": "minimax_m3_vl_text", "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    ),
}


class Files:
    """The CPU's weights, and the GPU's: the same tensors, or else BF16 ones of the same values."""

    def __init__(self, folder, line):
        self.hidden, self.width = 128, line.ranks * (128 if line.method == "FP8" else 64)
        self.kind = EXPORTED.get(line.method, "bf16")
        if line.method == "LLAMAFILE":
            self._gguf(folder)
        elif line.method.startswith("AMX"):
            self.width = 256
            self.values = converted(folder, int(line.method[-1]), experts=EXPERTS, layers=LAYERS)
        else:
            kind = EXPORTED.get(line.method, "gptq_sym")
            self.values = checkpoint(folder, kind, EXPERTS, LAYERS, self.hidden, self.width)
        if line.method in EXPORTED:
            self.tensors = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
        else:
            self.tensors = {
                f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": stack[expert].bfloat16()
                for layer, stacks in enumerate(self.values)
                for name, stack in zip(("gate", "up", "down"), stacks, strict=True)
                for expert in range(EXPERTS)
            }
        if line.method in FUNCTIONS:
            reconfigure(folder, **FUNCTIONS[line.method][2])
        if line.method == "MXFP8":
            save_file(dict(map(_as_minimax, self.tensors.items())), folder / "model.safetensors")

    def _gguf(self, folder):
        model = gguf_models.Model("qwen3moe")
        model.save(folder / "tiny.gguf", range(LAYERS))
        self.hidden, self.width = gguf_models.HIDDEN, 96
        self.values = [[model.values[f"ffn_{name}_exps.weight"] for name in ("gate", "up", "down")]] * LAYERS


def _as_minimax(item):
    name, tensor = item
    for old, new in (".mlp.", ".block_sparse_moe."), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"):
        name = name.replace(old, new)
    return f"language_model.{name}", tensor


class Server:
    """The MoE layers of a model on each rank."""

    def __init__(self, distribution, line, folder, monkeypatch, **more):
        self.line, self.files, self.group = line, Files(folder, line), Group(line.ranks)
        self.of_host, self.function, _ = FUNCTIONS.get(line.method, ({}, {}, {}))
        self._mock(monkeypatch)
        self.modules = [wrapper_module(distribution, self.group, monkeypatch) for _ in range(line.ranks)]
        settings = {
            "cpuinfer_threads": line.threads,
            "threadpool_count": line.pools,
            "weight_path": str(folder),
            "chunked_prefill_size": 64,
            "max_deferred_experts_per_token": line.deferred,
            "method": line.method,
            "num_layers": LAYERS,
        }
        self.is_upstream = distribution == "sglang"
        self.layers = self.group.each(lambda rank: [self._layer(rank, at, settings | more) for at in range(LAYERS)])

    def _mock(self, monkeypatch):
        own, link = self.group.own, InStep()
        known = {
            "FusedMoEMethodBase": object,
            "Fp8MoEMethod": type("Unused", (), {}),
            "StandardCombineInput": Combine,
            "TopKOutputChecker": SimpleNamespace(format_is_bypassed=lambda _: False),
            "get_tensor_model_parallel_rank": lambda: own.rank,
            "get_tensor_model_parallel_world_size": lambda: self.line.ranks,
            "get_parallel": lambda: SimpleNamespace(tp_rank=own.rank),
            "get_global_expert_location_metadata": lambda: SimpleNamespace(
                physical_to_logical_map_cpu=torch.arange(EXPERTS).expand(LAYERS, -1)
            ),
        }
        monkeypatch.setattr(sys, "meta_path", [Mocks(known), *sys.meta_path])
        monkeypatch.syspath_prepend(Path(moe_cpu.__file__).parent / "_shim")
        monkeypatch.setattr(KTMoEWrapper, "_link", lambda self, device: link)
        monkeypatch.setattr(torch, "compile", lambda **_: lambda function: function)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)

    def _gpu_method(self, *_, **__):
        kind = self.files.kind
        return (DeepSeekMxfp4MoEMethod if kind == "mxfp4" else GpuMethod)(kind, self.function)

    def _layer(self, rank, index, settings):
        line, module, layer = self.line, self.modules[rank], torch.nn.Module()
        on_gpu = [at if self.is_upstream else 3 * at + index for at in range(ON_GPU)]
        if self.is_upstream:
            config = module.KTConfig(index, ON_GPU, **settings)
        else:
            config = module.KTConfig(index, torch.isin(torch.arange(EXPERTS), torch.tensor(on_gpu)), **settings)
            config.gpu_prefill_token_threshold = THRESHOLD if line.exports else None
            config.kt_enable_dynamic_expert_update = line.updates
        share = self.files.width // line.ranks
        layer.top_k, layer.moe_tp_size, layer.intermediate_size_per_partition = TOP_K, line.ranks, share
        layer.moe_runner_config = RunnerConfig(**self.of_host)
        layer.quant_config = SimpleNamespace(get_quant_method=self._gpu_method)
        method = module.KTEPWrapperMethod(self._gpu_method(), config)
        method.create_weights(layer, EXPERTS, self.files.hidden, share, torch.bfloat16)
        method.create_moe_runner(layer, layer.moe_runner_config)
        method.gpu_method.load(layer, self.files.tensors, index, on_gpu, rank, line.ranks)
        method.process_weights_after_loading(layer)
        return method, layer

    def forward(self, index, x, ids, mix):
        def of_rank(rank):
            method, layer = self.layers[rank][index]
            return method.apply(layer, Dispatch(x, TopK(mix, ids.int(), None))).hidden_states

        return sum(self.group.each(of_rank))

    def mask(self, index):
        return self.layers[0][index][0].wrapper.gpu_experts_mask.clone()

    def check(self, tokens):
        carried = 0
        for index, values in enumerate(self.files.values):
            x, (ids, mix) = torch.randn(tokens, self.files.hidden).bfloat16(), routing(tokens, EXPERTS, TOP_K)
            is_on_gpu = self.line.exports and tokens >= THRESHOLD
            _, later = split_by_deferral(ids, mix, 0 if is_on_gpu or index == LAYERS - 1 else self.line.deferred or 0)
            later = mixture(x, later.masked_fill(self.mask(index)[ids], -1), mix, *values, **self.function)
            expected = mixture(x, ids, mix, *values, **self.function) - later + carried
            # The GPU is exact, so with the right weights there is no error.
            assert error(self.forward(index, x, ids, mix), expected) < (1e-6 if is_on_gpu else 8e-3), (tokens, index)
            carried = later


@pytest.fixture(autouse=True)
def without_mocks_afterwards():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("sglang", "kt_kernel")]:
        del sys.modules[name]


def work_around_the_hosts_fault(server):
    """After a long prompt, sglang-kt 0.7.2 asks for gradients of its int4 codes, whichever kernels it has."""
    for module in server.modules:
        parameter = functools.partial(torch.nn.Parameter, requires_grad=False)
        module.torch.nn = SimpleNamespace(Parameter=parameter)


@pytest.mark.parametrize("guides", LINES)
def test_sglang_kt(guides, tmp_path, monkeypatch):
    line = LINES[guides]
    server = Server("sglang_kt", line, tmp_path, monkeypatch)
    if line.method == "RAWINT4" and line.exports:
        work_around_the_hosts_fault(server)
    before = [server.mask(index) for index in range(LAYERS)]
    for tokens in 1, 2, THRESHOLD + 5, 1, THRESHOLD, 7:
        server.check(tokens)
    # SGLang moves no MXFP4 experts.
    has_moved = any(not server.mask(index).equal(mask) for index, mask in enumerate(before))
    assert has_moved == (line.exports and line.updates and line.method != "MXFP4")
    for module in server.modules:
        if module._SHARED_FULL_CONTEXT:
            module._SHARED_FULL_CONTEXT.close()


def test_the_hosts_fault_that_the_docs_name_is_still_there(tmp_path, monkeypatch):
    server = Server("sglang_kt", Line("RAWINT4", 1, exports=True), tmp_path, monkeypatch)
    with pytest.raises(RuntimeError, match="can require gradients") as fault:
        server.check(THRESHOLD)
    assert "_restore_raw_attrs" in [it.name for it in fault.traceback]
    server.modules[0]._SHARED_FULL_CONTEXT.close()


@pytest.mark.parametrize("line", UPSTREAM, ids=lambda line: "-".join(map(str, vars(line).values())))
def test_upstream_sglang(line, tmp_path, monkeypatch):
    server = Server("sglang", line, tmp_path, monkeypatch)
    assert server.mask(0).tolist() == [at < ON_GPU for at in range(EXPERTS)]
    for tokens in 1, 2, 30:
        server.check(tokens)


@pytest.mark.parametrize("method", ["AMXINT4_SFT", "AMXFP8_SFT"])
def test_expert_lora_is_refused_by_name(method, tmp_path, monkeypatch):
    module = Server("sglang_kt", Line("BF16", 1), tmp_path, monkeypatch).modules[0]
    with pytest.raises(NotImplementedError, match="expert LoRA"):
        module._validate_kt_sft_runtime(method)
        module.KTMoEWrapper(0, 8, 2, 128, 64, None, 2, 2, "", 8, method=method, mode="sft", num_gpu_experts=0)
