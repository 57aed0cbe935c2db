"""The files that kt-kernel's converter makes."""

import json

import pytest
import torch
from kt_reference import converted
from moe_cpu.kt import KTMoEWrapper
from reference import error, mixture, routing
from safetensors.torch import load_file, save_file

PLACES = torch.tensor([2, 0, 1])


def loaded(folder, method, hidden=128, width=256, experts=3, layer=0):
    result = KTMoEWrapper(layer, experts, 2, hidden, width, None, 2, 2, folder, 8, method=method)
    with torch.inference_mode():
        result.load_weights(PLACES[:experts])
    return result


@pytest.mark.parametrize("is_merged", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
# The first has two blocks of columns in gate and up, and the second in down.
@pytest.mark.parametrize(("hidden", "width", "parts"), [(3712, 384, 3), (128, 3840, 1)])
def test_both_forms_of_both_methods(tmp_path, is_merged, bits, hidden, width, parts):
    (values,) = converted(tmp_path, bits, is_merged, 3, 1, hidden, width, parts)
    x, (ids, mix) = torch.randn(9, hidden), routing(9, 3, 2)
    layer = loaded(tmp_path, f"AMXINT{bits}", hidden, width)
    assert error(layer.forward(x, ids, mix, None), mixture(x, PLACES[ids], mix, *values)) < 5e-3
    assert layer.weight_error is None


def test_a_config_beside_them_gives_the_activation_and_its_quantization_is_ignored(tmp_path):
    values = converted(tmp_path, 8, experts=3, layers=2)
    config = {"model_type": "qwen3_moe", "hidden_act": "gelu", "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"model.layers.1.mlp.gate.weight": torch.ones(3, 128)}, tmp_path / "model-00009.safetensors")
    x, (ids, mix) = torch.randn(9, 128), routing(9, 3, 2)
    found = loaded(tmp_path, "AMXINT8", layer=1).forward(x, ids, mix, None)
    assert error(found, mixture(x, PLACES[ids], mix, *values[1], "gelu")) < 5e-3


def test_files_that_do_not_fit_are_refused(tmp_path):
    converted(tmp_path, 8, experts=3)
    file = tmp_path / "model-00000.safetensors"
    tensors, name = {name: it.clone() for name, it in load_file(file).items()}, "blk.0.ffn_down_exps.2.numa.1.weight"
    for method in "AMXINT4", "FP8":
        with pytest.raises(ValueError, match=f"{method} does not fit these converted files; use --kt-method AMXINT8"):
            loaded(tmp_path, method)
    with pytest.raises(ValueError, match="layer 0: expected 2 parts of 384 by 128 weights"):
        loaded(tmp_path, "AMXINT8", width=384)
    with pytest.raises(ValueError, match="expected 2 experts, found 3"):
        loaded(tmp_path, "AMXINT8", experts=2)
    save_file(tensors | {name: tensors[name][:-4].clone()}, file)
    with pytest.raises(ValueError, match="weights of down of expert 2, part 1: expected 16384 bytes, found 16380"):
        loaded(tmp_path, "AMXINT8")
    save_file({key: it for key, it in tensors.items() if key != name}, file)
    with pytest.raises(ValueError, match="weights of down of expert 2, part 1 are missing"):
        loaded(tmp_path, "AMXINT8")
    # Gate and up of one part in 8 bits are as large as those of two parts in 4, but have twice the scales.
    save_file({key: it for key, it in tensors.items() if ".numa.0." in key}, file)
    with pytest.raises(ValueError, match="expected 1024 bytes, found 512"):
        loaded(tmp_path, "AMXINT4")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="model-00000.safetensors"):
        loaded(tmp_path, "AMXINT8")


def test_loose_files_of_two_conversions_are_refused(tmp_path):
    for bits in 4, 8:
        converted(tmp_path, bits, is_merged=False, experts=3)
    with pytest.raises(ValueError, match="another conversion"):
        loaded(tmp_path, "AMXINT8")


@pytest.mark.parametrize("bits", [4, 8])
def test_codes_in_another_order_are_refused(tmp_path, bits):
    converted(tmp_path, bits, experts=3)
    file, name = tmp_path / "model-00000.safetensors", "blk.0.ffn_up_exps.1.numa.1.weight"
    tensors = {key: it.clone() for key, it in load_file(file).items()}
    save_file(tensors | {name: tensors[name].view(-1, 64).T.flatten()}, file)
    with pytest.raises(ValueError, match=f"up of expert 1: expected codes in the tile order of AMXINT{bits}"):
        loaded(tmp_path, f"AMXINT{bits}")
