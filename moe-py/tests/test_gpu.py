"""What only a real NVIDIA GPU can show. `MOE_REPLAYS` sets the count of graph replays."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kt_reference import EXPORTED, host_tensors, host_weights, split_by_deferral
from moe_cpu import _native
from moe_cpu.kt import KTMoEWrapper
from moe_cpu.transformers import _gpu_weights, load
from moe_cpu.transformers._modules import PackedModule
from peft import LoraConfig, get_peft_model
from reference import checkpoint
from safetensors.torch import load_file, save_file
from tiny import TOKENS, logits, tiny, usual_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU: only its stand-in ran")

REPLAYS = int(os.environ.get("MOE_REPLAYS", 300))
LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH, RANKS = 4, 16, 4, 1024, 256, 2


def dense_mixture(x, ids, mix, gate, up, down):
    """Every expert on every token, in F32, which a graph can capture. An id of -1 adds nothing."""
    shares = torch.zeros(len(x), EXPERTS + 1, device="cuda").scatter_(1, ids + 1, mix)[:, 1:]
    x = x.float()
    return ((F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT * shares.T[..., None]).sum(0)


def save_checkpoint(folder, kind):
    checkpoint(folder, kind, EXPERTS, LAYERS, HIDDEN, WIDTH)
    tensors = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
    # Uniform codes from -8 to 7 have a mean. A stack amplifies that until BF16's own rounding is off by 2.6e-2.
    for name in (it for it in tensors if kind == "int4" and it.endswith("_scale")):
        tensors[name] *= 2 * torch.randint(2, tensors[name].shape) - 1
    save_file(tensors, folder / "model.safetensors")
    return tensors


def values_of(tensors, kind, layer):
    """Gate, up and down of all experts."""
    experts = [host_tensors(tensors, kind, layer, expert, 1)[0] for expert in range(EXPERTS)]
    w13, w2 = (torch.stack([host_weights(kind, *it[at : at + 2]) for it in experts]).cuda() for at in (0, 2))
    return [*w13.chunk(2, 1), w2]


class Stack:
    """The GPU has a share of each layer's experts, and the reference has the checkpoint's values of all."""

    def __init__(self, folder, method, deferred):
        self.kind, self.side, self.deferred = EXPORTED[method], torch.cuda.Stream(), [deferred] * (LAYERS - 1) + [0]
        tensors = save_checkpoint(folder, self.kind)
        self.values = [values_of(tensors, self.kind, layer) for layer in range(LAYERS)]
        self.on_gpu = [[torch.zeros_like(it) for it in layer] for layer in self.values]
        self.masks = torch.zeros(LAYERS, EXPERTS, dtype=torch.bool, device="cuda")
        sizes = EXPERTS, TOP_K, HIDDEN, WIDTH, None, 4, 2, folder, 64, False
        self.cpu = [KTMoEWrapper(at, *sizes, self.deferred[at], method) for at in range(LAYERS)]
        for layer in self.cpu:
            layer.load_weights()
        shapes = host_tensors(tensors, self.kind, 0, 0, RANKS)
        self.slots = [[[torch.empty_like(it).pin_memory() for it in rank] for rank in shapes] for _ in range(2)]

    def export(self, index, experts):
        """As in SGLang, one slot is written while the other is copied."""

        def submit(place):
            addresses = [[rank[at].data_ptr() for rank in self.slots[place % 2]] for at in range(4)]
            self.cpu[index].submit_write_weight_scale_to_buffer(RANKS, experts[place], *addresses)

        submit(0)
        for place, expert in enumerate(experts):
            self.cpu[index].sync_write_weight_scale_to_buffer()
            torch.cuda.synchronize()
            if place + 1 < len(experts):
                submit(place + 1)
            ranks = [[it.cuda(non_blocking=True) for it in rank] for rank in self.slots[place % 2]]
            halves = [host_weights(self.kind, *rank[:2]).chunk(2) for rank in ranks]
            gate, up, down = self.on_gpu[index]
            gate[expert], up[expert] = map(torch.cat, zip(*halves, strict=True))
            down[expert] = torch.cat([host_weights(self.kind, *rank[2:]) for rank in ranks], 1)
        torch.cuda.synchronize()

    def place(self, index, exports):
        """Give the GPU other experts. It keeps nothing of those that it had."""
        experts = torch.randperm(EXPERTS)[: EXPERTS // 3].tolist()
        mask = torch.isin(torch.arange(EXPERTS), torch.tensor(experts))
        for own, values in zip(self.on_gpu[index], self.values[index], strict=True):
            own.copy_(values * (not exports))
        if exports:
            self.export(index, experts)
        self.masks[index].copy_(mask)
        self.cpu[index].gpu_experts_mask.copy_(mask)

    def hybrid(self, index, x, ids, mix):
        self.side.wait_stream(torch.cuda.current_stream())
        self.cpu[index].submit_forward(x, ids, mix, self.side.cuda_stream)
        own = dense_mixture(x, ids.where(self.masks[index][ids], -1), mix, *self.on_gpu[index])
        other = self.cpu[index].sync_forward(x, self.side.cuda_stream)
        torch.cuda.current_stream().wait_stream(self.side)
        return own + other

    def exported(self, index, x, ids, mix):
        self.export(index, list(range(EXPERTS)))
        return dense_mixture(x, ids, mix, *self.on_gpu[index])

    def reference(self):
        carried = [0]

        def block(index, x, ids, mix):
            _, later = split_by_deferral(ids, mix, self.deferred[index])
            later = later.where(~self.masks[index][ids], -1)
            now, later = (dense_mixture(x, it, mix, *self.values[index]) for it in (ids.where(later < 0, -1), later))
            output, carried[0] = now + carried[0], later
            return output

        return block


class Inputs:
    """Routing is an input, so that a near tie cannot send a stack and its reference different ways."""

    def __init__(self, tokens):
        self.x = torch.empty(tokens, HIDDEN, device="cuda")
        self.mix, self.ids = torch.rand(LAYERS, tokens, EXPERTS, device="cuda").topk(TOP_K)
        self.change()

    def change(self):
        self.x.normal_()
        torch.topk(torch.rand(LAYERS, len(self.x), EXPERTS, device="cuda"), TOP_K, out=(self.mix, self.ids))

    def run(self, block):
        x = self.x
        for index in range(LAYERS):
            x = x + block(index, F.rms_norm(x, [HIDDEN]).bfloat16(), self.ids[index], self.mix[index])
        return x - self.x

    def error(self, stack, found):
        expected = self.run(stack.reference())
        return ((found - expected).norm() / expected.norm()).nan_to_num(torch.inf)


@pytest.mark.parametrize(
    ("method", "deferred"), [("BF16", 0), ("FP8", 0), ("RAWINT4", 0), ("BF16", 2)], ids=lambda it: str(it or "export")
)
def test_a_stack_with_export_or_with_deferral(tmp_path, method, deferred):
    stack, exports = Stack(tmp_path, method, deferred), not deferred
    long_prompt, inputs, graphs = Inputs(300), [Inputs(tokens) for tokens in (1, 2, 5, 16)], []
    errors = [long_prompt.error(stack, long_prompt.run(stack.exported))] if exports else []
    for index in range(LAYERS):
        stack.place(index, exports)
    errors += [one.error(stack, one.run(stack.hybrid)) for one in [*inputs, long_prompt]]
    errors = list(map(float, errors))
    for one in inputs:
        # The reference is in the graph too, since launching its kernels would take most of the time.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((one, graph, one.error(stack, one.run(stack.hybrid))))
    worst = 0.0
    for turn in range(REPLAYS):
        one, graph, error = graphs[turn % len(graphs)]
        if turn % 97 == 0:
            stack.place(turn % LAYERS, exports)
        one.change()
        graph.replay()
        worst = max(worst, float(error))
    print(f"{method}, {deferred} deferred: {max(errors):.1e} eagerly, and at most {worst:.1e} in {REPLAYS} replays")
    assert 0 < worst and max(worst, *errors) < 2e-2
    if deferred:
        # The check can tell deferral from its absence.
        stack.deferred = [0] * LAYERS
        assert inputs[0].error(stack, inputs[0].run(stack.hybrid)) > 0.1


def test_the_example():
    subprocess.run([sys.executable, Path(__file__).parents[2] / "examples/hybrid.py", "--replays", "300"], check=True)


def error_of_most(found, expected):
    """The error that three quarters of the tokens keep within.

    With attention and routers in BF16, many near ties turn, and the worst token shows PyTorch's rounding, not ours.
    """
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75))


@pytest.mark.parametrize(
    "family", "qwen3_moe gpt_oss deepseek_v3 nemotron_h llama4_text muse_spark dbrx jetmoe switch_transformers".split()
)
@pytest.mark.parametrize(("dtype", "budget"), [(torch.float32, 5e-3), (torch.bfloat16, 4e-2)], ids=str)
def test_load_on_each_side(tmp_path, family, dtype, budget):
    original = tiny(family)
    original.save_pretrained(tmp_path)
    expected = logits(original)
    error = usual_error if dtype == torch.float32 else error_of_most
    sizes = [0] if family in ("dbrx", "jetmoe", "switch_transformers") else [0, 100_000 / 2**30, 1]
    for size in sizes:
        for from_tokens in 0, 24:
            model = load(tmp_path, device="cuda", dtype=dtype, gpu_experts_gib=size, gpu_prompt_tokens=from_tokens)
            assert all(it.is_cuda or hasattr(it, "packed") for it in [*model.parameters(), *model.buffers()])
            assert error(logits(model), expected) < budget, (size, from_tokens)
            alone = [(logits(model, it), logits(original, it)) for it in TOKENS[0, :8].view(-1, 1, 1)]
            assert error(*map(torch.cat, zip(*alone, strict=True))) < budget, (size, from_tokens)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("size", [0, 100_000 / 2**30])
def test_load_divides_long_prompts(tmp_path, monkeypatch, family, size):
    # A copy holds one of the tiny experts, so the slots are used again while the stream is busy.
    monkeypatch.setattr(_gpu_weights, "_COPY_BYTES", 1)
    original, tokens = tiny(family), 1 + torch.arange(200)[None] % 50
    original.save_pretrained(tmp_path)
    # AMX would round the weights of so many tokens to BF16, which moves these logits by 1e-2 and would hide a fault.
    model = load(tmp_path, device="cuda", dtype=torch.float32, gpu_experts_gib=size, isa="portable")
    planner = next(it for it in model.modules() if isinstance(it, PackedModule)).layer.call._gpu.planner
    # The first divisions try both sides, and the later ones follow what those measured.
    for divider in [planner.divider] * 6 + [_native.Divider(share) for share in (0, 0.5, 1)]:
        planner.divider = divider
        assert usual_error(logits(model, tokens), logits(original, tokens)) < 1e-4


def test_generate_with_a_static_cache(tmp_path):
    original = tiny("qwen3_moe")
    original.save_pretrained(tmp_path)
    model = load(tmp_path, device="cuda", dtype=torch.float32, gpu_experts_gib=100_000 / 2**30)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    found = model.generate(TOKENS.cuda(), cache_implementation="static", **options)
    assert found.cpu().equal(original.generate(TOKENS, **options))


def test_an_adapter_and_its_gradients_beside_the_gpu(tmp_path):
    stock = tiny("qwen3_moe")
    stock.save_pretrained(tmp_path)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    gradients = []
    for model in stock, load(tmp_path, device="cuda", dtype=torch.float32):
        torch.manual_seed(1)
        model = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **targets))
        with torch.enable_grad():
            logits(model).square().mean().backward()
        gradients.append({name: it.grad.cpu() for name, it in model.named_parameters() if it.requires_grad})
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-5)
