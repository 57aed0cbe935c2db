"""Each format and kind of layer in one process, against its dequantized twin."""

import pytest
import torch
from hosts import engine, run, run_apart, scored
from models import distance, make
from quantizers import FORMATS
from safetensors.torch import load_file


def weights_left(model):
    """Bytes of the ordinary parameters of a model's layers and head."""
    tensors = [*model.model.layers.parameters(), *model.lm_head.parameters()]
    return sum(it.nbytes for it in tensors if not hasattr(it, "packed"))


@pytest.mark.parametrize("kind", [None, *FORMATS])
def test_each_format_with_attention_and_a_shared_expert(kind, tmp_path, log):
    expected = make(tmp_path, kind=kind)
    with engine(tmp_path) as llm:
        found = scored(llm)
        # The norms, biases and routers.
        assert llm.apply_model(weights_left)[0] < 20_000
    assert distance(found, expected) < 0.02
    # Each layer has two routers: of its experts, and of its shared one.
    assert "took 2 of 2 MoE layers" in log() and "9 of 13 dense layers" in log()


@pytest.mark.parametrize(("family", "kind"), [("gpt_oss", "mxfp4"), ("gpt_oss", None), ("llama4_text", None)])
def test_families_with_classes_and_loaders_of_their_own(family, kind, tmp_path, log):
    expected = make(tmp_path, family, kind)
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 2 of 2 MoE layers" in log()


def test_a_tied_head_is_held_once_and_reads_as_it_was_stored(tmp_path):
    expected = make(tmp_path, "granitemoe")
    stored = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    with engine(tmp_path) as llm:
        assert distance(scored(llm), expected) < 0.02
        head, embeddings = llm.apply_model(lambda it: (it.lm_head.weight, it.model.embed_tokens.weight))[0]
        assert head is embeddings and head.packed.nbytes < 1.05 * stored.nbytes and torch.equal(head, stored)


@pytest.mark.parametrize("kind", [None, "fp8-block", "awq"])
def test_latent_attention_matches_stocks_on_the_twin(kind, tmp_path, log):
    """vLLM's own MLA for CPUs is too far from transformers' for that to be the reference."""
    make(tmp_path, "deepseek_v3", kind)
    expected, _ = run_apart(tmp_path / "twin", MOE_VLLM="0")
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 1 of 1 MoE layers" in log()
