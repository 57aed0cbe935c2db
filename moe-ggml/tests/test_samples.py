"""One block of each sample model under an unmodified libllama. The samples' outputs were computed in float64."""

import json

import gguf
import host
import numpy as np
import pytest
from host import EXEC, NAMES, SAMPLES, counts, error
from safetensors.numpy import load_file

# What llama.cpp calls a block's input, where that is not `ffn_norm`.
INPUT_NODES = {"glm4moe": "post_attn_norm", "gpt-oss": "attn_post_norm"}

pytestmark = host.needs_samples


class Sample:
    def __init__(self, program, name):
        folder = SAMPLES / name
        files = sorted(folder.glob("*.gguf"))
        readers = [gguf.GGUFReader(file) for file in files]
        tensors = [tensor.name for reader in readers for tensor in reader.tensors]
        self.has_shared_expert = any("shexp" in name for name in tensors)
        self.expert_tensors = sum(name.endswith("_exps.weight") for name in tensors)
        self.blocks = sum(name.endswith("ffn_down_exps.weight") for name in tensors)
        self.model = files[0]
        self.hidden = load_file(folder / "io/input.safetensors")["hidden_states"]
        self.expected = load_file(folder / "io/expected.safetensors")["output"]

        layer = json.loads((folder / "io/case.json").read_text())["layer"]
        input_node = INPUT_NODES.get(readers[0].fields["general.architecture"].contents(), "ffn_norm")
        output_node = "ffn_out" if self.has_shared_expert else "ffn_moe_out"
        self.command = [program, self.model, f"{input_node}-{layer}", f"{output_node}-{layer}"]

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


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_is_fused_and_within_the_budget(run_block, name):
    sample = Sample(run_block, name)
    found, said = sample.run()
    # A small shared expert stays with the host, which may round its activations to 8 bits.
    assert found <= (sample.stock_error() if sample.has_shared_expert else 5e-3)
    assert f"took {sample.expert_tensors} expert tensors" in said
    assert counts(said)[:3] == (sample.blocks, sample.blocks, 0)


@pytest.mark.parametrize("name", NAMES)
def test_with_every_dense_weight_each_sample_is_within_the_budget(run_block, name):
    found, said = Sample(run_block, name).run(MOE_DENSE="1")
    assert found <= 5e-3 and counts(said).dense_products > 0


@pytest.mark.parametrize("name", NAMES)
def test_looking_at_every_node_cuts_the_block_and_changes_nothing(run_block, name):
    sample = Sample(run_block, name)
    found, said = sample.run(more=["every-node"], MOE_DENSE="1")
    assert found <= 5e-3 and counts(said)[:3] == (0, 0, sample.expert_tensors)


@pytest.mark.parametrize("tokens", [1, None])
@pytest.mark.parametrize("name", NAMES)
def test_fast_is_within_its_budget(run_block, name, tokens):
    found, _ = Sample(run_block, name).run(tokens=tokens, MOE_PRECISION="fast")
    assert found <= (6e-2 if tokens == 1 else 2.5e-2)
