"""Tiny GGUF models, written and decoded by the `gguf` package, with their MoE block in float64 as llama.cpp has it."""

import itertools

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Type

EXPERTS, HIDDEN, VOCABULARY = 8, 256, 20
SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN, SQRT_SOFTPLUS = 1, 2, 3, 4


def random_blocks(kind, shape, rng):
    """Random bytes whose weights are all finite, and those weights."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // size
    blocks = rng.integers(0, 256, (2 * count + 16, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
    kept = np.flatnonzero(np.isfinite(values).all(axis=1))[:count]
    return blocks[kept].reshape(*shape[:-1], -1), values[kept].reshape(shape)


def swiglu(gate, up):
    return F.silu(gate) * up


class Model:
    """Layer 1 of two has experts. The arguments after `keys` say what it computes; no key follows from them."""

    def __init__(
        self,
        architecture,
        keys=None,
        *,
        scoring=SOFTMAX,
        renormalize=True,
        scale=1.0,
        groups=(1, 1),
        activation=swiglu,
        shared_activation=None,
        has="",
    ):
        self.architecture, self.scoring, self.renormalize, self.scale = architecture, scoring, renormalize, scale
        self.groups, self.has = groups, has.split()
        self.activation, self.shared_activation = activation, shared_activation or activation
        self.keys = {"block_count": 2, "embedding_length": HIDDEN, "expert_count": EXPERTS, "expert_used_count": 2}
        self.keys |= keys or {}
        self.rng, self.stored, self.values = np.random.default_rng(1), {}, {}
        self.floats("ffn_gate_inp.weight", EXPERTS, HIDDEN, size=0.1)
        inner = 64 if "latent" in self.has else HIDDEN
        self.mlp("exps", [EXPERTS], inner, 96)
        optional = {
            "shared": lambda: self.mlp("shexp", [], HIDDEN, 160),
            "shared_gate": lambda: self.floats("ffn_gate_inp_shexp.weight", HIDDEN, size=0.1),
            "selection_bias": lambda: self.floats("exp_probs_b.bias", EXPERTS, size=0.1),
            "biases": lambda: self.floats("ffn_gate_inp.bias", EXPERTS),
            "latent": lambda: (
                self.matrix("ffn_latent_down", [inner, HIDDEN], Type.Q8_0),
                self.matrix("ffn_latent_up", [HIDDEN, inner], Type.BF16),
            ),
            "norms": lambda: (
                self.floats("ffn_gate_inp.scale", HIDDEN, size=10),
                self.floats("pre_ffw_norm_2.weight", HIDDEN),
                self.floats("ffn_down_exps.scale", EXPERTS),
            ),
            "table": self.table,
        }
        for name in self.has:
            optional.get(name, lambda: None)()

    def floats(self, name, *shape, size=1.0):
        values = (size * self.rng.standard_normal(shape)).astype(np.float32)
        self.stored[name], self.values[name] = (values, None), torch.from_numpy(values).double()

    def matrix(self, name, shape, kind):
        blocks = gguf.quantize((self.rng.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32), kind)
        self.stored[f"{name}.weight"] = blocks, kind
        self.values[f"{name}.weight"] = torch.from_numpy(gguf.dequantize(blocks, kind).copy()).double()

    def mlp(self, experts, stack, hidden, width):
        shapes = {"gate": ([width, hidden], Type.Q4_1), "up": ([width, hidden], Type.BF16)}
        if "fused" in self.has and stack:
            shapes = {"gate_up": ([2 * width, hidden], Type.Q5_0)}
        if "no_gate" in self.has:
            del shapes["gate"]
        for name, (shape, kind) in (shapes | {"down": ([hidden, width], Type.MXFP4)}).items():
            self.matrix(f"ffn_{name}_{experts}", stack + shape, kind)
            if "biases" in self.has:
                self.floats(f"ffn_{name}_{experts}.bias", *stack, shape[0])
            if "scales" in self.has:
                self.floats(f"ffn_{name}_{experts}.scale", *(stack or [1]))

    def table(self):
        ids = np.array([self.rng.permutation(EXPERTS)[:2] for _ in range(VOCABULARY)], np.int32)
        self.stored["ffn_gate_tid2eid.weight"], self.values["table"] = (ids, None), torch.from_numpy(ids).long()

    def save(self, path, layers=(1,), **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            name = key if key.startswith("tokenizer.") else f"{self.architecture}.{key}"
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for layer, (name, (data, kind)) in itertools.product(layers, self.stored.items()):
            writer.add_tensor(f"blk.{layer}.{name}", data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def project(self, name, x, expert=...):
        y = x @ self.values[f"{name}.weight"][expert].T
        y = y * self.values[f"{name}.scale"][expert] if f"{name}.scale" in self.values else y
        return y + self.values[f"{name}.bias"][expert] if f"{name}.bias" in self.values else y

    def expert(self, experts, x, activation, index=...):
        if f"ffn_gate_up_{experts}.weight" in self.values:
            gate, up = self.project(f"ffn_gate_up_{experts}", x, index).chunk(2, -1)
        else:
            gate = None if "no_gate" in self.has else self.project(f"ffn_gate_{experts}", x, index)
            up = self.project(f"ffn_up_{experts}", x, index)
        return self.project(f"ffn_down_{experts}", activation(gate, up), index)

    def route(self, x, token):
        logits = x @ self.values["ffn_gate_inp.weight"].T + self.values.get("ffn_gate_inp.bias", 0)
        scores = [logits.softmax(-1), logits.sigmoid(), logits, F.softplus(logits).sqrt()][self.scoring - 1]
        choice = (scores + self.values.get("exp_probs_b.bias", 0)).view(self.groups[0], -1)
        dropped = choice.topk(2).values.sum(-1).argsort(descending=True)[self.groups[1] :]
        ids = choice.index_fill(0, dropped, -torch.inf).flatten().topk(2).indices
        ids = self.values["table"][token] if "table" in self.has else ids
        weights = scores[ids].softmax(-1) if self.scoring == SOFTMAX_OF_CHOSEN else scores[ids]
        return ids, self.scale * (weights / weights.sum() if self.renormalize else weights)

    def token(self, x, token):
        routed = of_router = x
        if "norms" in self.has:
            normal = x / (x.square().mean() + 0.25).sqrt()
            routed = normal * self.values["pre_ffw_norm_2.weight"]
            of_router = normal * self.values["ffn_gate_inp.scale"] / HIDDEN**0.5
        routed = self.project("ffn_latent_down", x) if "latent" in self.has else routed
        y = 0
        for index, weight in zip(*self.route(of_router, token), strict=True):
            before, after = (weight, 1) if "weight_on_input" in self.has else (1, weight)
            y = y + after * self.expert("exps", before * routed, self.activation, index)
        y = self.project("ffn_latent_up", y) if "latent" in self.has else y
        if "shared" in self.has:
            gate = (x @ self.values["ffn_gate_inp_shexp.weight"]).sigmoid() if "shared_gate" in self.has else 1
            y = y + gate * self.expert("shexp", x, self.shared_activation)
        return y

    def __call__(self, tokens):
        """Each token's id is its place."""
        return torch.stack([self.token(x, at) for at, x in enumerate(tokens.double())])
