"""One MoE module of each sample model under an unmodified libllama."""

import host
import numpy as np
import pytest
from host import EXEC, counts, error
from samples import SAMPLES, Model

# What llama.cpp calls a module's input, where that is not `ffn_norm`.
INPUT_NODES = {"glm4moe": "post_attn_norm", "gpt-oss": "attn_post_norm"}


@pytest.fixture(scope="module", params=SAMPLES)
def sample(request, run_block, tmp_path_factory):
    return Sample(run_block, Model(request.param), tmp_path_factory.mktemp("sample"))


class Sample:
    def __init__(self, program, model, folder):
        self.has_shared_expert = bool(model.sample.shared)
        self.expert_tensors = sum(name.endswith("_exps.weight") for name in model.stored)
        self.blocks = sum(name.endswith("ffn_down_exps.weight") for name in model.stored)
        self.hidden, self.expected = model.hidden, model.expected
        input_node = INPUT_NODES.get(model.architecture, "ffn_norm")
        output_node = "ffn_out" if self.has_shared_expert else "ffn_moe_out"
        self.command = [program, model.save(folder), f"{input_node}-{model.LAYER}", f"{output_node}-{model.LAYER}"]

    def run(self, launcher=EXEC, tokens=None, more=(), **variables):
        """The error, and what was said."""
        hidden = self.hidden[:tokens]
        command = [*launcher, *self.command, len(hidden), 2, *more]
        output, said = host.run(command, hidden.tobytes(), **variables)
        return error(np.frombuffer(output, np.float32), self.expected[:tokens]), said

    def stock_error(self):
        found, said = self.run(launcher=[])
        assert "moe-ggml" not in said
        return found


def test_a_sample_is_fused_and_within_the_budget(sample):
    found, said = sample.run()
    # A small shared expert stays with the host, which may round its activations to 8 bits.
    assert found <= (sample.stock_error() if sample.has_shared_expert else 5e-3)
    assert f"took {sample.expert_tensors} expert tensors" in said
    assert counts(said)[:3] == (sample.blocks, sample.blocks, 0)


def test_with_every_dense_weight_each_sample_is_within_the_budget(sample):
    found, said = sample.run(MOE_DENSE="1")
    assert found <= 5e-3 and counts(said).dense_products > 0


def test_looking_at_every_node_cuts_the_block_and_changes_nothing(sample):
    found, said = sample.run(more=["every-node"], MOE_DENSE="1")
    assert found <= 5e-3 and counts(said)[:3] == (0, 0, sample.expert_tensors)


@pytest.mark.parametrize("tokens", [1, None])
def test_fast_is_within_its_budget(sample, tokens):
    found, _ = sample.run(tokens=tokens, MOE_PRECISION="fast")
    assert found <= (6e-2 if tokens == 1 else 2.5e-2)
