"""PEFT's adapters, and gradients, on a model from `load`."""

import copy
import json
import shutil

import moe_cpu.transformers
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from reference import error
from tiny import TOKENS, logits, tiny, usual_error

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error:.*held as floats")]


def load(folder, **options):
    return moe_cpu.transformers.load(folder, **{"dtype": torch.float32, "dense": "moe_cpu"} | options)


def models(folder, kind="qwen3_moe", **options):
    """A model from `load`, and a stock one with the very same values."""
    stock = tiny(kind)
    stock.save_pretrained(folder)
    model = load(folder, **options)
    stock.load_state_dict(model.state_dict())
    return stock, model


def config(model, **options):
    names = {name.partition(".experts.")[2] for name, _ in model.named_parameters() if name.endswith("_proj")}
    targets = ATTENTION | {"target_parameters": [f"experts.{it}" for it in sorted(names)]}
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "init_lora_weights": False} | targets | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, config(model, **options), "a")


def saved_adapter(stock, folder):
    model = adapted(copy.deepcopy(stock))
    model.save_pretrained(folder)
    return folder / "a", logits(model.eval())


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "nemotron_h", "muse_spark"])
@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}, {"quantize": "int8", "parts": 2}], ids=str)
def test_adapters_switch_and_run_beside_weights_that_stay_packed(kind, options, tmp_path):
    both = models(tmp_path, kind, **options)
    results, held = [], both[1].get_memory_footprint()
    for model in map(adapted, both):
        model.add_adapter("b", copy.deepcopy(model.peft_config["a"]))
        own = [logits(model.eval())]
        for active in "b", ["a", "b"]:
            model.base_model.set_adapter(active)
            own.append(logits(model))
        with model.disable_adapter():
            own.append(logits(model))
        results.append(own)
    for expected, found in zip(*results, strict=True):
        assert usual_error(found, expected) < 5e-3
    assert min(usual_error(it, results[0][-1]) for it in results[0][:-1]) > 0.05
    assert model.unload().get_memory_footprint() == held


def test_one_adapter_never_unpacks_the_experts(tmp_path, monkeypatch):
    model = adapted(models(tmp_path, quantize="int4")[1])
    monkeypatch.setattr(moe_cpu.transformers._stacks.Stack, "floats_around", None)
    assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_adapter_merges_and_the_result_is_saved(quantize, safe_merge, tmp_path):
    stock, model = models(tmp_path / "base", quantize=quantize)
    folder, expected = saved_adapter(stock, tmp_path)
    with pytest.warns(RuntimeWarning, match="is written to"):
        merged = PeftModel.from_pretrained(model, folder).merge_and_unload(safe_merge=safe_merge)
    assert usual_error(logits(merged), expected) < 5e-3
    merged.save_pretrained(tmp_path / "merged")
    assert usual_error(logits(type(stock).from_pretrained(tmp_path / "merged")), expected) < 5e-3


def test_an_adapter_merges_and_switches_on_experts_in_place(tmp_path):
    stock = tiny("qwen3_moe")
    (folder, expected), plain = saved_adapter(stock, tmp_path), logits(stock)
    stock.set_experts_implementation("moe_cpu")
    assert usual_error(logits(stock), plain) < 1e-4
    model = PeftModel.from_pretrained(stock, folder)
    assert usual_error(logits(model), expected) < 1e-4
    with model.disable_adapter():
        assert usual_error(logits(model), plain) < 1e-4
    assert usual_error(logits(model.merge_and_unload()), expected) < 1e-4


def test_an_adapter_in_the_folder_is_applied(tmp_path):
    stock, _ = models(tmp_path / "base")
    folder, expected = saved_adapter(stock, tmp_path)
    keys = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(keys | {"base_model_name_or_path": str(tmp_path / "base")}))
    assert usual_error(logits(load(folder)), expected) < 5e-3
    shutil.copytree(folder, tmp_path / "base", dirs_exist_ok=True)
    model = load(tmp_path / "base", adapter_name="mine")
    assert usual_error(logits(model), expected) < 5e-3 and model.active_adapters() == ["mine"]
    model.save_pretrained(tmp_path / "again")
    assert not (tmp_path / "again/model.safetensors").exists()
    assert usual_error(logits(load(tmp_path / "again")), expected) < 5e-3


def test_an_adapter_on_an_expert_of_its_own_module_is_applied(tmp_path):
    options = {"target_modules": ["wi"], "target_parameters": None}
    stock, model = (adapted(it, **options).eval() for it in models(tmp_path, "switch_transformers"))
    arguments = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    assert error(model(**arguments).logits, stock(**arguments).logits.double()) < 5e-3


def gradients(model):
    with torch.enable_grad():
        model(input_ids=TOKENS, use_cache=False).logits.square().mean().backward()
    return {name: it.grad for name, it in model.named_parameters() if it.grad is not None}


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "nemotron_h", "muse_spark"])
@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "parts": 2}], ids=str)
def test_the_gradients_of_an_adapter_are_stocks(kind, options, tmp_path):
    expected, found = (gradients(adapted(it).eval()) for it in models(tmp_path, kind, dense="torch", **options))
    assert any("experts" in name for name in expected)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text", "dbrx", "jetmoe"])
def test_every_weight_of_a_loaded_model_can_get_its_gradient(kind, tmp_path):
    expected, found = (gradients(it.requires_grad_()) for it in models(tmp_path, kind))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_experts_in_place_leave_gradients_to_transformers():
    stock = tiny("gpt_oss")
    model = copy.deepcopy(stock)
    model.set_experts_implementation("moe_cpu")
    torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-3, atol=1e-6)


def test_training_follows_stocks_loss_with_checkpointing(tmp_path):
    losses = []
    for model in models(tmp_path):
        model.gradient_checkpointing_enable()
        model = adapted(model, init_lora_weights=True).train()
        optimizer, own = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], 1e-2), []
        for _ in range(5):
            with torch.enable_grad():
                own.append(model(input_ids=TOKENS, labels=TOKENS).loss)
                own[-1].backward()
            optimizer.step(), optimizer.zero_grad()
        losses.append(torch.stack(own))
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    assert losses[1][-1] < losses[1][0] - 0.1


def test_a_sum_that_has_not_been_worked_out_keeps_its_value(tmp_path):
    weight = models(tmp_path)[1].model.layers[0].mlp.experts.down_proj
    left, right = torch.randn(8, 64, 2), torch.randn(8, 2, 32)
    expected = torch.baddbmm(weight.clone(), left, right, alpha=3)
    early, late = (torch.baddbmm(weight, left, right, alpha=3) for _ in range(2))
    with pytest.warns(RuntimeWarning, match="down_proj is written to"):
        weight.zero_()
    torch.testing.assert_close(early + 0, expected)
    left.zero_()
    with pytest.raises(RuntimeError, match="has changed before its result was read"):
        late.sum()
