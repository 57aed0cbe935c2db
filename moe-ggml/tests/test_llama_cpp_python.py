"""The two lines for llama-cpp-python, from an installed wheel."""

import importlib.util
import sys

import host
import pytest

# The samples have no tokenizer, which the class `Llama` needs.
SCRIPT = """
import sys, llama_cpp
import moe_cpu.llama_cpp
assert moe_cpu.llama_cpp.install()
model = llama_cpp.llama_model_load_from_file(sys.argv[1].encode(), llama_cpp.llama_model_default_params())
context = llama_cpp.llama_init_from_model(model, llama_cpp.llama_context_default_params())
tokens = (llama_cpp.llama_token * 4)(0, 1, 2, 3)
assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, 4)) == 0
llama_cpp.llama_free(context)
"""


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="llama-cpp-python comes with --all")
@host.needs_samples
def test_install_loads_the_plugin():
    _, said = host.run([sys.executable, "-c", SCRIPT, host.SAMPLES / "gguf-base-gpt-oss/model.gguf"])
    assert "took 6 expert tensors" in said and host.counts(said).blocks == 2
