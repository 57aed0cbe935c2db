"""Each activation that a model can ask of vLLM's experts, against the dense module of that name in vLLM."""

from unittest.mock import Mock

import pytest
import torch
from hosts import engine
from models import make

# For each: the arguments of the experts, and the module with its own.
CASES = [
    ({"activation": "silu", "swiglu_limit": 0.7}, "SiluAndMulWithClamp", [0.7]),
    ({"activation": "gelu"}, "GeluAndMul", []),
    ({"activation": "gelu_pytorch_tanh"}, "GeluAndMul", ["tanh"]),
    ({"activation": "swiglustep", "swiglu_limit": 0.7}, "SwigluStepAndMul", [0.7]),
    ({"activation": "situ", "activation_situ_beta": 0.5}, "SituAndMul", [0.5]),
    ({"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 0.5}, "SituAndMul", [2.0, 0.5]),
    (
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.7, "swiglu_alpha": 2.5, "swiglu_beta": 1.0},
        "SiluAndMulWithClamp",
        [0.7, 2.5, 1.0],
    ),
    ({"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, "ReLUSquaredActivation", []),
]


@pytest.fixture(scope="module", autouse=True)
def inside_a_worker(tmp_path_factory):
    from vllm.config import set_current_vllm_config

    folder = tmp_path_factory.mktemp("model")
    make(folder)
    with engine(folder) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        yield


@pytest.mark.parametrize(("stated", "name", "arguments"), CASES, ids=str)
def test_with_biases(stated, name, arguments, monkeypatch):
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory, config

    # This vLLM refuses experts without a gate on a CPU, and later ones do not.
    monkeypatch.setattr(config, "current_platform", Mock(wraps=config.current_platform, is_xpu=lambda: True))
    sizes = {"num_experts": 1, "top_k": 1, "hidden_size": 64, "intermediate_size": 96, "params_dtype": torch.float32}
    layer = FusedMoEFactory(**sizes, has_bias=True, prefix=str(stated), **stated).routed_experts
    tensors = {key: it.copy_(torch.randn(it.shape) / 6)[0].clone() for key, it in layer.named_parameters()}
    layer.quant_method.process_weights_after_loading(layer)
    x = torch.randn(3, 64)
    found = layer.forward_modular(x, torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.int32))
    with torch.compiler.set_stance("force_eager"):
        inner = getattr(activation, name)(*arguments).forward_native(x @ tensors["w13_weight"].T + tensors["w13_bias"])
    expected = inner @ tensors["w2_weight"].T + tensors["w2_bias"]
    assert (found - expected).norm() < 5e-3 * expected.norm()
