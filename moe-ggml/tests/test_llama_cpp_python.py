"""The two lines for llama-cpp-python."""

import importlib.util
import sys

import host
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="this host is not llama-cpp-python")

START = """
import sys, llama_cpp
from moe_cpu.llama_cpp import install
def open_model():
    return llama_cpp.Llama(sys.argv[1], verbose=False)
def use(model):
    model.eval([1, 5, 6])
    model.close()
"""


def said_by(script, model, launcher=()):
    return host.run([*launcher, sys.executable, "-c", START + script, model])[1]


def test_install_loads_the_plugin_and_may_be_called_again(generated):
    said = said_by("assert install(); model = open_model(); assert install(); use(model)", generated())
    assert "took 6 expert tensors" in said and host.counts(said).blocks == 2 and "Warning" not in said


def test_a_model_that_is_open_already_is_named_and_still_runs(generated):
    said = said_by("model = open_model(); assert not install(); use(model); use(open_model())", generated())
    assert f"{generated()} was opened before install()" in said
    assert said.count("moe-ggml: ran") == 1 and host.counts(said).blocks == 2


def test_a_closed_model_is_no_matter(generated):
    assert "Warning" not in said_by("model = open_model(); use(model); assert install()", generated())
