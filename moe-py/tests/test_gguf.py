"""GGUF against the `gguf` package: every decoder, every architecture, and each way in."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader, GGUFWriter
from gguf_models import HIDDEN, SIGMOID, SOFTMAX_OF_CHOSEN, SQRT_SOFTPLUS, VOCABULARY, Model, random_blocks, swiglu
from moe_cpu import Experts, Layer, Linear, Projection
from moe_cpu.kt import KTMoEWrapper
from reference import ACTIVATIONS, checkpoint, error, mixture, routing

ROOT = Path(__file__).parents[2]
CODEBOOK_TYPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split()
TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS".split() + CODEBOOK_TYPES


@pytest.mark.parametrize(("name", "widen"), [(it, False) for it in TYPES] + [(it, True) for it in CODEBOOK_TYPES])
def test_random_bytes_decode_to_exactly_the_packages_weights(name, widen):
    blocks, values = random_blocks(Type[name], (100, 512), np.random.default_rng(1))
    weight = Projection(blocks, ggml_type=Type[name] if widen else name.lower())
    # The portable kernel rounds nothing, so each of these tokens reads one column back.
    linear = Linear(weight, in_features=512, out_features=100, isa="portable", widen_codebooks=widen)
    assert np.array_equal(linear(np.eye(512, dtype=np.float32)).T, values)
    assert (linear.nbytes > 128 * 512 / 2) == (widen or name not in [*CODEBOOK_TYPES, "Q2_K", "Q3_K"])


def test_the_codebooks_are_the_packages():
    printed = subprocess.run([sys.executable, ROOT / "xtask/gguf_codebooks.py"], capture_output=True, text=True).stdout
    assert printed == (ROOT / "moe-gguf/src/grids.rs").read_text()


def clamped(limit):
    return lambda gate, up: swiglu(gate.clamp(max=limit), up.clamp(-limit, limit))


def stepped(limit):
    return lambda gate, up: F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


WEIGHED = {"expert_weights_norm": True, "expert_weights_scale": 2.5}
GROUPED = {"expert_group_count": 4, "expert_group_used_count": 2}
DEEPSEEK = {"scoring": SIGMOID, "scale": 2.5, "has": "shared selection_bias"}
V4_KEYS = WEIGHED | {"expert_gating_func": 4, "swiglu_clamp_exp": [9.0, 0.5]}
V4 = {"scoring": SQRT_SOFTPLUS, "scale": 2.5, "activation": clamped(0.5)}
NEMOTRON = DEEPSEEK | {"activation": ACTIVATIONS["relu2_no_mul"]}
GATED = {"has": "shared shared_gate"}
MODELS = [
    ("llama", {}, {}),
    # llama.cpp reads these keys only for some architectures.
    ("granitemoe", {"expert_weights_scale": 3.0, "expert_gating_func": 2}, {}),
    ("granitehybrid", {}, {"has": "shared"}),
    ("qwen2moe", {}, GATED | {"renormalize": False}),
    ("olmoe", {}, {"renormalize": False}),
    ("qwen3moe", GROUPED, {"groups": (4, 2), "has": "scales shared"}),
    ("qwen3vlmoe", {"expert_used_count": [0, 2]}, {}),
    ("qwen3next", {}, GATED),
    ("qwen35moe", {}, {"has": "shared shared_gate fused"}),
    ("qwen4exp", {}, GATED),
    (
        "gpt-oss",
        {},
        {"scoring": SOFTMAX_OF_CHOSEN, "renormalize": False, "activation": ACTIVATIONS["swigluoai"], "has": "biases"},
    ),
    ("deepseek2", GROUPED | {"expert_weights_scale": 0.0}, {"renormalize": False, "groups": (4, 2), "has": "shared"}),
    ("deepseek2", WEIGHED | GROUPED | {"expert_gating_func": 2}, DEEPSEEK | {"groups": (4, 2)}),
    ("deepseek2", {"expert_gating_func": 3}, {"scoring": SOFTMAX_OF_CHOSEN, "renormalize": False}),
    ("deepseek2", WEIGHED | {"block_count": 47, "vocab_size": 154880}, DEEPSEEK),
    ("deepseek2", WEIGHED | {"block_count": 48, "tokenizer.ggml.tokens": ["a"] * 154880}, DEEPSEEK),
    ("deepseek32", WEIGHED | {"expert_gating_func": 2}, DEEPSEEK),
    ("deepseek4", V4_KEYS | {"hash_layer_count": 1}, V4 | {"has": "shared selection_bias"}),
    ("deepseek4", V4_KEYS | {"hash_layer_count": 2}, V4 | {"has": "shared table"}),
    ("glm4moe", WEIGHED, DEEPSEEK),
    ("glm-dsa", WEIGHED, DEEPSEEK),
    ("minimax-m2", {"expert_gating_func": 2}, {"scoring": SIGMOID, "has": "selection_bias"}),
    ("llama4", {}, {"scoring": SIGMOID, "renormalize": False, "has": "shared weight_on_input"}),
    (
        "step35",
        WEIGHED | {"swiglu_clamp_exp": [0.0, 0.5], "swiglu_clamp_shexp": [0.5, 0.0]},
        DEEPSEEK | {"activation": stepped(0.5), "shared_activation": swiglu},
    ),
    (
        "gemma4",
        {"attention.layer_norm_rms_epsilon": 0.25},
        {"activation": ACTIVATIONS["gelu_tanh"], "has": "norms fused"},
    ),
    ("nemotron_h_moe", WEIGHED, NEMOTRON | {"has": "shared selection_bias no_gate"}),
    ("nemotron_h_moe", WEIGHED, NEMOTRON | {"has": "shared selection_bias no_gate latent"}),
]


@pytest.mark.parametrize(("architecture", "keys", "function"), MODELS, ids=[it[0] for it in MODELS])
def test_whole_layers(tmp_path, architecture, keys, function):
    model, x = Model(architecture, keys, **function), torch.randn(VOCABULARY, HIDDEN)
    path = model.save(tmp_path / "tiny.gguf")
    for isa, budget in [("portable", 1e-5), ("auto", 5e-3)]:
        layer = Layer.from_pretrained(path, 1, isa=isa, parts=2)
        assert error(layer(x, torch.arange(VOCABULARY)), model(x)) < budget


def test_a_multi_token_prediction_layer_in_a_split_set(tmp_path):
    model, x = (
        Model("glm4moe", WEIGHED | {"block_count": 3, "nextn_predict_layers": 1}, **DEEPSEEK),
        torch.randn(5, HIDDEN),
    )
    model.save(tmp_path / "tiny.gguf", layers=(1, 2), split_max_tensors=3, small_first_shard=True)
    assert error(Layer.from_pretrained(tmp_path, 2)(x), model(x)) < 5e-3
    with pytest.raises(ValueError, match="layer 0 is dense"):
        Layer.from_pretrained(tmp_path, 0)


@pytest.mark.parametrize(
    ("architecture", "has", "lost"),
    [
        ("glm4moe", "shared selection_bias", "exp_probs_b.bias"),
        ("qwen2moe", "shared shared_gate", "ffn_gate_inp_shexp.weight"),
        ("gpt-oss", "biases", "ffn_up_exps.bias"),
        ("gpt-oss", "biases", "ffn_gate_inp.bias"),
        ("granitemoe", "shared", "ffn_down_shexp.weight"),
    ],
)
def test_a_tensor_that_the_architecture_needs_may_not_be_missing(tmp_path, architecture, has, lost):
    model = Model(architecture, has=has)
    del model.stored[lost]
    with pytest.raises(ValueError, match=f"tiny.gguf.*{lost} is missing"):
        Layer.from_pretrained(model.save(tmp_path / "tiny.gguf"), 1)


def projections(model):
    return [model.values[f"ffn_{name}_exps.weight"] for name in ("gate", "up", "down")]


def test_experts_from_the_packages_reader(tmp_path):
    model, x, (ids, mix) = Model("qwen3moe"), torch.randn(30, HIDDEN), routing(30, 8, 2)
    tensors = [it for it in GGUFReader(model.save(tmp_path / "tiny.gguf")).tensors if "exps" in it.name]
    given = {it.name.split("_")[1]: Projection(it.data, ggml_type=it.tensor_type) for it in tensors}
    experts = Experts(**given, layout="ENK", hidden_size=HIDDEN, intermediate_size=96, top_k=2)
    assert error(experts(x, ids, mix), mixture(x, ids, mix, *projections(model))) < 5e-3


@pytest.mark.parametrize(
    ("weight", "ggml_type", "words"),
    [
        (np.zeros((4, 144), np.uint8), "q9_k", "q9_k.*Q4_K"),
        (np.zeros((4, 144), np.uint8), Type.TQ1_0, "TQ1_0"),
        (np.zeros((4, 144), np.uint8), "q6_k", "Q6_K blocks, of 210 bytes"),
        (np.zeros((4, 144), np.float32), "q4_k", "U8 rows"),
        (np.zeros((4, 256), np.float32), "f16", "F16"),
    ],
)
def test_a_wrong_type_is_named(weight, ggml_type, words):
    with pytest.raises((ValueError, NotImplementedError), match=words):
        Linear(Projection(weight, ggml_type=ggml_type), in_features=256, out_features=4)


def kt(path, method, **options):
    wrapper = KTMoEWrapper(1, 8, 2, HIDDEN, 96, None, 2, 2, str(path), 8, method=method, **options)
    wrapper.load_weights(torch.arange(8))
    return wrapper


def test_kts_method_llamafile(tmp_path):
    model, x, (ids, mix) = Model("qwen3moe"), torch.randn(30, HIDDEN), routing(30, 8, 2)
    model.save(tmp_path / "tiny.gguf")
    assert error(kt(tmp_path, "LLAMAFILE").forward(x, ids, mix, None), mixture(x, ids, mix, *projections(model))) < 5e-3
    with pytest.raises(ValueError, match="LLAMAFILE"):
        kt(tmp_path, "FP8")

    # The experts of an unknown architecture need the host's word for their activation.
    path = Model("novel").save(tmp_path / "novel.gguf")
    with pytest.raises(ValueError, match="novel.gguf.*architecture"):
        kt(path, "LLAMAFILE")
    expected = mixture(x, ids, mix, *projections(model), limit=0.5)
    assert error(kt(path, "LLAMAFILE", swiglu_limit=0.5).forward(x, ids, mix, None), expected) < 5e-3

    checkpoint(tmp_path)
    with pytest.raises(ValueError, match="not in GGUF"):
        KTMoEWrapper(0, 7, 2, 128, 64, None, 2, 2, str(tmp_path), 8, method="LLAMAFILE").load_weights()


def test_gate_and_up_in_one_tensor_with_a_bias_are_refused_for_an_unknown_architecture(tmp_path):
    """Ollama's first files of gpt-oss interleave them, and nothing else tells."""
    writer, rng = GGUFWriter(tmp_path / "model.gguf", "gptoss"), np.random.default_rng(0)
    for name, shape in {"gate_up": (2, 64, 32), "down": (2, 32, 32)}.items():
        writer.add_tensor(f"blk.0.ffn_{name}_exps.weight", rng.standard_normal(shape, np.float32))
        writer.add_tensor(f"blk.0.ffn_{name}_exps.bias", rng.standard_normal(shape[:2], np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    layer = KTMoEWrapper(0, 2, 1, 32, 32, weight_path=tmp_path / "model.gguf", method="LLAMAFILE", swiglu_alpha=1.702)
    with pytest.raises(ValueError, match="ffn_gate_up_exps.bias: gate and up may be in halves or interleaved"):
        layer.load_weights()
