"""The dense layers of `load`: packed, tied, joined, and still usable as PyTorch's own."""

import copy
import ctypes
import io
import json

import moe_cpu.transformers
import pytest
import torch
import torch.nn.functional as F
import torch.nn.utils.prune
from moe_cpu import Linear
from reference import error, stored
from safetensors.torch import load_file, save_file
from tiny import TOKENS, logits, tiny, usual_error


def load(folder, **options):
    return moe_cpu.transformers.load(folder, **{"dtype": torch.float32, "dense": "moe_cpu"} | options)


def is_packed_dense(name, parameter):
    return hasattr(parameter, "packed") and ".experts." not in name


def packed_names(model):
    return {name for name, it in model.named_parameters(remove_duplicate=False) if is_packed_dense(name, it)}


@pytest.fixture
def models(tmp_path):
    """A model with tied embeddings and biases, and the same through `load`."""
    model = tiny("qwen2_moe", tie_word_embeddings=True)
    for name, parameter in model.named_parameters():
        if "self_attn" in name or "embed" in name:
            parameter.copy_(torch.randn(parameter.shape) / 8)
    model.save_pretrained(tmp_path)
    return model, load(tmp_path)


def attention(model):
    return model.model.layers[0].self_attn


@pytest.mark.parametrize("kind", ["block_fp8", "int4", "mxfp4", "awq", "gptq", "gptq8", "nvfp4", "mxfp8"])
def test_quantized_attention_stays_packed_and_reads_as_floats(kind, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    path, values = tmp_path / "model.safetensors", {}
    tensors = load_file(path)
    for name in [name for name in tensors if "self_attn" in name]:
        own, values[name], scheme = stored(kind, tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + suffix: it for suffix, it in own.items()}
    save_file(tensors, path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    # Quantized layers are taken even where floats are not.
    model, expanded = load(tmp_path, dense="auto", isa="portable"), load(tmp_path, dense="torch", isa="portable")
    assert packed_names(model) == set(values) and not packed_names(expanded)
    assert error(logits(model), logits(expanded)) < 1e-4
    for name, expected in values.items():
        weight = model.get_parameter(name)
        assert weight.packed.nbytes < 1.3 * weight.numel() and error(weight, expected.double()) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_tied_embeddings_are_held_once_and_exactly(dtype, tmp_path):
    model = tiny("granitemoe", tie_word_embeddings=True, vocab_size=75).to(dtype)
    model.lm_head.weight[5, :3] = torch.tensor([1, -1, 3]) * torch.finfo(dtype).smallest_normal / 4
    model.save_pretrained(tmp_path)
    loaded, ids = load(tmp_path, dtype=dtype), torch.randperm(75).view(3, 25).T
    embeddings = loaded.get_input_embeddings()
    assert embeddings.weight is loaded.lm_head.weight and hasattr(embeddings.weight, "packed")
    assert torch.equal(embeddings(ids), model.lm_head.weight[ids])
    for id in -1, 75:
        with pytest.raises(IndexError, match=f"0 to 74, found {id}"):
            embeddings(torch.tensor([id]))


@pytest.mark.parametrize("factor", [1, -1])
def test_a_head_that_is_stored_although_the_config_ties_it(factor, models, tmp_path):
    tensors = load_file(tmp_path / "model.safetensors")
    head = factor * tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    loaded = load(tmp_path)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == (factor == 1)
    assert usual_error(logits(loaded), logits(models[0]).mul_(factor)) < 5e-3


@pytest.mark.parametrize(("quantize", "budget"), [("int8", 0.04), ("int4", 0.6)])
def test_quantizing_spares_embeddings_and_routers(quantize, budget, models, tmp_path):
    model, plain = models
    loaded = load(tmp_path, dense="auto", quantize_dense=quantize)
    assert packed_names(loaded) == packed_names(plain) - {"model.embed_tokens.weight"}
    assert not [name for name in packed_names(loaded) if name.endswith("gate.weight")]
    assert torch.equal(loaded.get_input_embeddings().weight, model.lm_head.weight)
    head = loaded.lm_head.weight
    assert head.packed.nbytes < head.nbytes / 3
    assert error(head, model.lm_head.weight.double()) == pytest.approx(head.packed.weight_error, rel=0.01)
    assert 1e-3 < usual_error(logits(loaded), logits(model)) < budget
    # `quantize` alone is for the experts.
    assert load(tmp_path, quantize=quantize).lm_head.weight.packed.weight_error is None


@pytest.mark.parametrize(
    ("capability", "extension", "dtype", "is_taken"),
    [
        ("AVX2", None, torch.bfloat16, True),
        ("AVX2", None, torch.float32, True),
        ("AVX512", None, torch.bfloat16, True),
        ("AVX512", "BF16", torch.bfloat16, True),
        ("AVX512", "AMX", torch.bfloat16, False),
        ("AVX512", "AMX", torch.float32, True),
        ("SVE256", None, torch.bfloat16, False),
    ],
)
def test_the_default_takes_floats_where_our_kernels_are_known_to_be_faster(
    capability, extension, dtype, is_taken, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: extension is not None)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: extension == "AMX")
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: capability == "AVX512")
    tiny("mixtral").save_pretrained(tmp_path)
    assert bool(packed_names(load(tmp_path, dense="auto", dtype=dtype))) == is_taken


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dense": True}, "dense: expected auto, moe_cpu or torch, found True"),
        ({"quantize_dense": "fp8"}, "quantize_dense: expected int8 or int4"),
        ({"dense": "torch", "quantize_dense": "int8"}, "quantize_dense: expected None"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **options)


def reloaded(weight):
    file = io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    return torch.load(file)


READS = {
    "float": lambda it: it.double(),
    "transpose": lambda it: it.T.contiguous(),
    "slices": lambda it: it.data[3:40:2].t()[5],
    "indices": lambda it: it[[7, 2]],
    "split": lambda it: torch.cat(it.view(2, 32, 64).split([1, 31], 1)[::-1], 1),
    "bits": lambda it: it.view(torch.int16)[1:, 3:] + 0,
    "product": lambda it: torch.ones(2, 64) @ it.T,
    "part of a product": lambda it: F.linear(torch.ones(2, 64), weight=it[:9]),
    "list": lambda it: torch.tensor(it[2].tolist()),
    "item": lambda it: torch.tensor(it[2, 5].item()),
    "saved": reloaded,
    "copied": copy.deepcopy,
    "packed again": lambda it: Linear(it, in_features=64, out_features=64)(torch.ones(64)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_reading_a_weight_leaves_it_packed(mode, models):
    model, loaded = models
    layer, before = attention(loaded).k_proj, logits(loaded)
    assert isinstance(layer, torch.nn.Linear) and isinstance(layer.weight, torch.nn.Parameter)
    with mode():
        for name, read in READS.items():
            assert torch.equal(read(layer.weight), read(attention(model).k_proj.weight.detach())), name
        assert torch.equal(layer.state_dict()["weight"], attention(model).k_proj.weight)
    assert not layer.weight.packed.is_changed and torch.equal(logits(loaded), before)


WRITES = {
    "in place": lambda it: it.weight.mul_(-2),
    "through data": lambda it: it.weight.data.copy_(torch.ones(64, 64)),
    "through a view": lambda it: it.weight.T[:40].zero_(),
    "by index": lambda it: it.weight.__setitem__([1, 50], 3.0),
    "as an output": lambda it: torch.neg(torch.eye(64), out=it.weight.data),
    "in a list": lambda it: torch._foreach_mul_([it.weight], -2),
    "new data": lambda it: setattr(it.weight, "data", it.weight.data + torch.eye(64)),
    "new parameter": lambda it: setattr(it, "weight", torch.nn.Parameter(torch.eye(64))),
    "loaded": lambda it: it.load_state_dict({"weight": torch.eye(64), "bias": torch.ones(64)}),
    "pruned": lambda it: torch.nn.utils.prune.l1_unstructured(it, "weight", 0.9),
    "through NumPy": lambda it: torch.from_numpy(it.weight.detach().numpy()).neg_(),
    "through DLPack": lambda it: torch.from_dlpack(it.weight.detach()).neg_(),
    "through its address": lambda it: ctypes.memset(it.weight.data_ptr(), 0, it.weight.nbytes),
    "through its storage": lambda it: it.weight.untyped_storage().fill_(0),
    "the bias": lambda it: it.bias.data.add_(1),
}


@pytest.mark.filterwarnings("ignore:.*held as floats")
@pytest.mark.parametrize("way", WRITES)
def test_a_write_takes_effect_and_spares_copies(way, models):
    model, loaded = models
    twin, before = copy.deepcopy(loaded), logits(loaded)
    for it in models:
        WRITES[way](attention(it).v_proj)
    assert usual_error(logits(loaded), logits(model)) < 5e-3 < usual_error(before, logits(model)) / 5
    assert torch.equal(logits(twin), before) and twin.lm_head.weight is twin.get_input_embeddings().weight


def test_a_write_to_tied_weights_warns_and_reaches_both(models):
    model, loaded = models
    model.lm_head.weight[TOKENS[0]] *= -1
    with pytest.warns(RuntimeWarning, match="lm_head.weight is written to"):
        loaded.lm_head.weight[TOKENS[0]] *= -1
    assert usual_error(logits(loaded), logits(model)) < 5e-3


def test_resizing_and_converting(models):
    model, loaded = models
    assert packed_names(loaded.to("cpu").float()) >= {"lm_head.weight", "model.embed_tokens.weight"}
    for it in models:
        it.resize_token_embeddings(40)
    assert logits(loaded).shape[-1] == 40 and usual_error(logits(loaded), logits(model)) < 5e-3
    assert usual_error(logits(loaded.bfloat16()), logits(model)) < 5e-2
    assert {it.dtype for it in loaded.parameters()} == {torch.bfloat16}


@pytest.mark.filterwarnings("ignore:.*is written to")
def test_a_dense_layer_can_be_trained(models):
    results = []
    for layer in (attention(it).o_proj.requires_grad_() for it in models):
        x, optimizer = torch.ones(3, 64, requires_grad=True), torch.optim.SGD(layer.parameters(), 0.1)
        with torch.enable_grad():
            layer(x).square().sum().backward()
        optimizer.step()
        results.append(torch.cat([x.grad, layer(x)]))
    torch.testing.assert_close(*results)


def test_autocast_gives_its_type(models):
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(models[1]).q_proj(torch.ones(64)).dtype == torch.bfloat16


@pytest.mark.parametrize("tokens", [0, 1, 16, 17])
def test_joined_layers_never_serve_a_stale_product(tokens, models):
    model, loaded = models
    assert attention(loaded).k_proj.weight.packed._native.is_joined
    x = torch.randn(tokens, 64)
    with torch.inference_mode():
        for layer, name in [(0, "q"), (0, "k"), (0, "v"), (0, "v"), (1, "k"), (0, "q"), (1, "q"), (1, "v")] * 2:
            expected, found = (getattr(it.model.layers[layer].self_attn, f"{name}_proj")(x) for it in models)
            torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)
            if name != "q":
                x.numpy()[-1:, -1] += 1
        # The same bytes, as another type.
        half = torch.randn(tokens, 64).half()
        attention(loaded).q_proj(half.view(torch.bfloat16))
        found = attention(loaded).k_proj(half)
        torch.testing.assert_close(found, attention(model).k_proj(half.float()).half(), atol=1e-2, rtol=0)


@pytest.mark.parametrize("tokens", [1, 16])
def test_each_joined_layer_keeps_its_own_budget(tokens, tmp_path):
    """A fifth of the channels is loud. q and k read those, and v has small weights for them."""
    tiny("mixtral", hidden_size=256).save_pretrained(tmp_path)
    tensors, gains = load_file(tmp_path / "model.safetensors"), torch.where(torch.arange(256) % 5 == 0, 1000.0, 1.0)
    for name in "qkv":
        stem = f"model.layers.0.self_attn.{name}_proj"
        weight = tensors[f"{stem}.weight"] / (gains if name == "v" else 1)
        scales = weight.abs().amax(1, keepdim=True) / 127
        tensors |= {f"{stem}.weight": (weight / scales).round().to(torch.int8), f"{stem}.weight_scale": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    group = {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"a": group}}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    layer, x = attention(load(tmp_path)), torch.randn(tokens, 256) * gains
    *_, found = layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)
    assert layer.v_proj.weight.packed._native.is_joined
    assert error(found, x.double() @ (tensors[f"{stem}.weight"].double() * scales).T) < 5e-3


def test_layers_that_end_within_a_strip_may_be_joined(tmp_path):
    model = tiny("mixtral", head_dim=24)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert attention(loaded).k_proj.weight.packed._native.is_joined
    assert usual_error(logits(loaded, TOKENS[:1]), logits(model, TOKENS[:1])) < 5e-3
