"""A model from `load` takes the keywords of `from_pretrained`, and counts and saves its weights as any other."""

import gc
import io
import json
import weakref

import moe_cpu.transformers
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import logits, tiny, usual_error
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

pytestmark = pytest.mark.filterwarnings("error:.*held as floats")


def load(folder, **options):
    return moe_cpu.transformers.load(folder, **{"dtype": torch.float32, "dense": "moe_cpu"} | options)


@pytest.fixture
def folder(tmp_path):
    tiny("qwen2_moe", tie_word_embeddings=True).half().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("keywords", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"torch_dtype": torch.float32}, torch.float32),
        ({"dtype": "float32"}, torch.float32),
        ({"dtype": torch.float64}, torch.float64),
        ({"dtype": "auto"}, torch.float16),
        ({"dtype": None}, torch.float16),
        ({"torch_dtype": "auto"}, torch.float16),
    ],
)
def test_each_way_to_name_a_type(keywords, dtype, folder):
    model = moe_cpu.transformers.load(folder, **keywords)
    assert {it.dtype for it in model.parameters()} == {dtype} and logits(model).isfinite().all()


def test_without_a_type_in_the_config_the_tensors_tell(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": None}))
    assert load(folder, dtype="auto").dtype == torch.float16


def test_keys_of_the_config_and_a_config_of_the_callers(folder):
    config = AutoConfig.from_pretrained(folder, num_experts_per_tok=3)
    config.save_pretrained(folder.with_name("other"))
    given = {"num_experts_per_tok": 4, "use_cache": False, "attn_implementation": "eager", "low_cpu_mem_usage": True}
    for keywords in given, {"config": config}, {"num_hidden_layers": 1, "layer_types": ["full_attention"]}:
        model, stock = (
            load(folder, **keywords),
            AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **keywords),
        )
        assert usual_error(logits(model), logits(stock)) < 5e-3
        assert model.config.to_dict() == stock.config.to_dict()
        assert model.config._attn_implementation == stock.config._attn_implementation
    assert load(folder, config=folder.with_name("other")).config.num_experts_per_tok == 3
    assert load(folder, generation_config=GenerationConfig(max_new_tokens=7)).generation_config.max_new_tokens == 7


@pytest.mark.parametrize(
    "keywords",
    [
        {"variant": "fp16"},
        {"quantization_config": {}},
        {"tp_size": 2},
        {"use_safetensors": False},
        {"dtype": "int8"},
        {"colour": 1},
    ],
    ids=str,
)
def test_any_other_keyword_is_refused_by_name(keywords, folder):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=next(iter(keywords))):
        load(folder, **keywords)


def test_parameters_are_counted_as_stocks_and_bytes_as_they_are_held(folder):
    stock, model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), load(folder, quantize="int4")
    assert model.num_parameters() == stock.num_parameters()
    experts = [it.mlp.experts for it in model.model.layers]
    dense = sum(it.packed.nbytes for it in model.parameters() if hasattr(it, "packed") and it.ndim == 2)
    others = sum(it.nbytes for it in (*model.parameters(), *model.buffers()) if not hasattr(it, "packed"))
    assert model.get_memory_footprint() == sum(it.nbytes for it in experts) + dense + others
    # Four bits and a scale for each 32 are a seventh of F32, and each 16 rows have a header.
    assert 0.14 < experts[0].nbytes / sum(it.nbytes for it in experts[0].parameters()) < 0.17


def test_another_type_leaves_the_experts_packed(folder):
    model = load(folder, quantize="int4", dense="torch")
    before, held = logits(model), model.model.layers[0].mlp.experts.nbytes
    assert usual_error(logits(model.to("cpu").half()), before) < 1e-2
    assert {it.dtype for it in model.parameters()} == {torch.float16} and model.model.layers[
        0
    ].mlp.experts.nbytes == held


def test_floats_are_saved_as_stock_saves_them(folder, tmp_path):
    load(folder, dtype="auto").save_pretrained(tmp_path / "ours", max_shard_size="100KB")
    shards = [load_file(it) for it in (tmp_path / "ours").glob("*.safetensors")]
    found = {name: it for shard in shards for name, it in shard.items()}
    assert len(shards) > 2
    torch.testing.assert_close(found, load_file(folder / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["qwen2_moe", "mixtral"])
@pytest.mark.parametrize(
    "options",
    [{"quantize": "int4"}, {"quantize": "int8", "quantize_dense": "int4", "parts": 2}, {"quantize_dense": "int8"}],
    ids=str,
)
def test_weights_that_were_quantized_at_load_keep_their_codes_for_us_and_for_compressed_tensors(
    kind, options, tmp_path
):
    tiny(
        kind, tie_word_embeddings=True, hidden_size=160, moe_intermediate_size=288, intermediate_size=288
    ).save_pretrained(tmp_path)
    model = load(tmp_path, isa="portable", **options)
    model.save_pretrained(tmp_path / "saved")
    assert not hasattr(model.config, "quantization_config") and model.config.tie_word_embeddings
    assert any(name.endswith("weight_packed") for name in load_file(tmp_path / "saved/model.safetensors"))
    for again in load(tmp_path / "saved", isa="portable"), AutoModelForCausalLM.from_pretrained(tmp_path / "saved"):
        assert usual_error(logits(again), logits(model)) < 1e-4


def test_a_pickle_and_a_file_of_its_state_have_its_values(tmp_path):
    stock = tiny("gpt_oss")
    stock.save_pretrained(tmp_path)
    model, file = load(tmp_path), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert usual_error(logits(torch.load(file, weights_only=False)), logits(stock)) < 5e-3
    with pytest.warns(RuntimeWarning, match="has given out its memory"):
        save_file(model.state_dict(), tmp_path / "state.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "state.safetensors"), dict(stock.state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["qwen2_moe", "dbrx"])
def test_a_dropped_model_frees_its_experts_without_the_collector(kind, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    model = load(tmp_path)
    logits(model)
    layer = weakref.ref(next(it.layer for it in model.modules() if hasattr(it, "nbytes")))
    gc.collect()
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()
