"""Tiny GGUF models that libllama loads, one for each way in which it builds a MoE module.

The `gguf` package writes and decodes the weights. The expected output of the last layer's module is computed here, in
float64.
"""

import functools
from dataclasses import dataclass, field

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

HIDDEN, WIDTH, HEAD, EXPERTS, TOP_K, VOCABULARY, TOKENS = 256, 256, 16, 8, 3, 32, 24
KEYS = {
    "context_length": 4096,
    "embedding_length": HIDDEN,
    "vocab_size": VOCABULARY,
    "feed_forward_length": WIDTH,
    "attention.head_count": HIDDEN // HEAD,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": HEAD,
    "expert_count": EXPERTS,
    "expert_used_count": TOP_K,
    "expert_feed_forward_length": WIDTH,
}
DENSE_FIRST = {"leading_dense_block_count": 1, "expert_shared_count": 1}
LATENT_ATTENTION = DENSE_FIRST | {
    "attention.head_count": 1,
    "attention.q_lora_rank": HEAD,
    "attention.kv_lora_rank": HEAD,
    "rope.dimension_count": HEAD // 2,
}
SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}
GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
GRANITE = {"logit_scale": 6.0, "residual_scale": 0.22, "embedding_scale": 1.0, "attention.scale": 0.25}


@dataclass
class Sample:
    architecture: str
    # The types of gate, up and down. With two, gate and up share a tensor.
    routed: str
    shared: str = ""
    keys: dict = field(default_factory=dict)
    renormalizes: bool = True
    files: int = 1


SAMPLES = {
    "deepseek2": Sample("deepseek2", "Q2_K Q2_K Q3_K", "Q4_K Q4_K Q6_K", LATENT_ATTENTION | SIGMOID | GROUPS, files=3),
    "deepseek2-fused": Sample("deepseek2", "Q8_0 Q5_1", "Q8_0 Q8_0 Q8_0", LATENT_ATTENTION, renormalizes=False),
    "deepseek2-iq": Sample("deepseek2", "IQ1_S IQ1_M IQ2_XXS", "IQ2_XS IQ2_XS IQ3_XXS", LATENT_ATTENTION | SIGMOID),
    "glm4moe": Sample("glm4moe", "IQ4_XS IQ4_XS IQ4_NL", "Q8_0 Q8_0 Q8_0", DENSE_FIRST | SIGMOID),
    "gpt-oss": Sample("gpt-oss", "MXFP4 MXFP4 MXFP4", keys={"attention.sliding_window": 128}),
    "granitemoe": Sample("granitemoe", "Q4_0 Q4_0 Q4_1", keys=GRANITE),
    "mixtral": Sample("llama", "BF16 BF16 F16"),
    "qwen2moe": Sample("qwen2moe", "Q5_K Q5_K Q5_0", "Q8_0 Q8_0 Q5_1", renormalizes=False),
    "qwen3moe": Sample("qwen3moe", "Q4_K Q4_K Q6_K"),
    "qwen3moe-iq": Sample("qwen3moe", "IQ2_S IQ2_S IQ3_S"),
}


@functools.cache
def pool(kind):
    """Blocks of random bytes that decode to weights of an ordinary size, around zero."""
    rng = np.random.default_rng(kind)
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if weights == 1:
        floats = rng.normal(0, HIDDEN**-0.5, (4096, 1)).astype(np.float32)
        return gguf.quantize(floats, kind).view(np.uint8)
    blocks = rng.integers(0, 256, (40_000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind).astype(np.float64) * HIDDEN**0.5
        size = values.std(axis=1)
        return blocks[(size > 0.5) & (size < 2) & (abs(values.mean(axis=1)) < size / 4)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Model:
    """Has two layers, and `LAYER` is the one whose output is known."""

    LAYER = 1

    def __init__(self, name):
        self.sample = sample = SAMPLES[name]
        self.architecture, self.keys = sample.architecture, KEYS | {"block_count": 2} | sample.keys
        self.rng, self.stored, self.values = np.random.default_rng(1), {}, {}
        self.add("token_embd.weight", VOCABULARY, HIDDEN)
        self.add("output_norm.weight", HIDDEN)
        self.add("output.weight", VOCABULARY, HIDDEN)
        for layer in range(2):
            self.add_attention(f"blk.{layer}.")
            if layer < self.keys.get("leading_dense_block_count", 0):
                self.add_mlp(f"blk.{layer}.", "", "F32 F32 F32")
            else:
                self.add_module(f"blk.{layer}.")
        self.hidden = self.rng.standard_normal((TOKENS, HIDDEN), np.float32)
        self.expected = np.stack([self.module(token) for token in self.hidden.astype(np.float64)])

    def add(self, name, *shape, kind=Type.F32):
        blocks = pool(kind)
        count = np.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
        data = blocks[self.rng.integers(len(blocks), size=count)].reshape(*shape[:-1], -1)
        self.stored[name], self.values[name] = (data, kind), gguf.dequantize(data, kind).astype(np.float64)

    def add_attention(self, start):
        norm = "post_attention_norm" if self.architecture in ("glm4moe", "gpt-oss") else "ffn_norm"
        shapes = {"attn_norm": [HIDDEN], norm: [HIDDEN]}
        if self.architecture == "deepseek2":
            shapes |= {"attn_q_a": [HEAD, HIDDEN], "attn_q_a_norm": [HEAD], "attn_q_b": [HEAD, HEAD]}
            shapes |= {"attn_kv_a_mqa": [24, HIDDEN], "attn_kv_a_norm": [HEAD], "attn_kv_b": [24, HEAD]}
            shapes |= {"attn_output": [HIDDEN, HEAD]}
        else:
            outputs = {"attn_q": HIDDEN, "attn_k": HEAD, "attn_v": HEAD, "attn_output": HIDDEN}
            shapes |= {name: [size, HIDDEN] for name, size in outputs.items()}
        if self.architecture == "qwen3moe":
            shapes |= {"attn_q_norm": [HEAD], "attn_k_norm": [HEAD]}
        if self.architecture == "gpt-oss":
            shapes |= {"attn_sinks": [HIDDEN // HEAD]}
            for name, size in outputs.items():
                self.add(f"{start}{name}.bias", size)
        for name, shape in shapes.items():
            self.add(f"{start}{name}.weight", *shape, kind=Type.F16 if len(shape) == 2 else Type.F32)

    def add_mlp(self, start, end, kinds, *stack):
        kinds = [Type[name] for name in kinds.split()]
        shapes = (
            {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN)} if len(kinds) == 3 else {"gate_up": (2 * WIDTH, HIDDEN)}
        )
        for (name, shape), kind in zip((shapes | {"down": (HIDDEN, WIDTH)}).items(), kinds, strict=True):
            self.add(f"{start}ffn_{name}{end}.weight", *stack, *shape, kind=kind)
            if self.architecture == "gpt-oss":
                self.add(f"{start}ffn_{name}{end}.bias", *stack, shape[0])

    def add_module(self, start):
        self.add(f"{start}ffn_gate_inp.weight", EXPERTS, HIDDEN)
        self.add_mlp(start, "_exps", self.sample.routed, EXPERTS)
        if self.sample.shared:
            self.add_mlp(start, "_shexp", self.sample.shared)
        if "expert_gating_func" in self.keys:
            self.add(f"{start}exp_probs_b.bias", EXPERTS)
        if self.architecture == "gpt-oss":
            self.add(f"{start}ffn_gate_inp.bias", EXPERTS)
        if self.architecture == "qwen2moe":
            self.add(f"{start}ffn_gate_inp_shexp.weight", HIDDEN)

    def save(self, folder):
        """Gives the first file."""
        per_file = -(-len(self.stored) // self.sample.files) if self.sample.files > 1 else 0
        writer = gguf.GGUFWriter(folder / "model.gguf", self.architecture, split_max_tensors=per_file)
        writer.add_tokenizer_model("none")
        for key, value in self.keys.items():
            adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
            adders[type(value)](f"{self.architecture}.{key}", value)
        for name, (data, kind) in self.stored.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(folder.glob("*.gguf"))

    def find(self, name):
        return self.values.get(f"blk.{self.LAYER}.{name}")

    def project(self, name, x, expert=...):
        bias = self.find(f"ffn_{name}.bias")
        return self.find(f"ffn_{name}.weight")[expert] @ x + (0 if bias is None else bias[expert])

    def expert(self, end, x, index=...):
        if self.find(f"ffn_gate_up_{end}.weight") is None:
            gate, up = self.project(f"gate_{end}", x, index), self.project(f"up_{end}", x, index)
        else:
            gate, up = np.split(self.project(f"gate_up_{end}", x, index), 2)
        if self.architecture == "gpt-oss":
            gate, up = gate.clip(max=7), up.clip(-7, 7)
            return self.project(f"down_{end}", gate * sigmoid(1.702 * gate) * (up + 1), index)
        return self.project(f"down_{end}", gate * sigmoid(gate) * up, index)

    def module(self, x):
        logits = self.project("gate_inp", x)
        if "expert_gating_func" in self.keys:
            scores = sigmoid(logits)
            choice = scores + self.find("exp_probs_b.bias")
        else:
            choice = scores = np.exp(logits) / np.exp(logits).sum()
        groups = choice.reshape(self.keys.get("expert_group_count", 1), -1).copy()
        by_best_two = np.argsort(-np.sort(groups)[:, -2:].sum(axis=1))
        groups[by_best_two[self.keys.get("expert_group_used_count", 1) :]] = -np.inf
        ids = np.argsort(-groups.ravel())[:TOP_K]
        weights = scores[ids] * self.keys.get("expert_weights_scale", 1)
        weights /= scores[ids].sum() if self.sample.renormalizes else 1
        y = sum(weight * self.expert("exps", x, index) for index, weight in zip(ids, weights, strict=True))
        if self.sample.shared:
            gate = sigmoid(self.project("gate_inp_shexp", x)) if self.architecture == "qwen2moe" else 1
            y += gate * self.expert("shexp", x)
        return y
