"""`Linear`: every format, tensors of each library, options and bad arguments."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from moe_cpu import Linear, Projection
from reference import error, stored

SIZES = {"in_features": 160, "out_features": 72}


def projection(kind):
    tensors, values, _ = stored(kind, (72, 160))
    if kind == "nvfp4":
        scales = {"scales": tensors["weight_scale"], "global_scale": tensors["weight_scale_2"]}
        return Projection(tensors["weight"], **scales), values
    if kind in ("awq", "gptq", "gptq8"):
        packing = "awq-gemm" if kind == "awq" else "gptq-v1"
        return Projection(
            tensors["qweight"], scales=tensors["scales"], zeros=tensors["qzeros"], packing=packing
        ), values
    weight, *scales = tensors.values()
    block = (128, 128) if kind == "block_fp8" else None
    return (Projection(weight, scales=scales[0], block=block) if scales else weight), values


@pytest.mark.parametrize("kind", ["bf16", "block_fp8", "int4", "mxfp4", "awq", "gptq", "gptq8", "nvfp4", "mxfp8"])
@pytest.mark.parametrize(("precision", "budget"), [("accurate", 5e-3), ("fast", 2.5e-2)])
def test_every_format_with_a_bias(kind, precision, budget):
    (weight, values), bias = projection(kind), torch.randn(72)
    linear = Linear(weight, bias, **SIZES, precision=precision)
    for tokens in 1, 7, 300:
        x = torch.randn(tokens, 160)
        assert error(linear(x), F.linear(x.double(), values.double(), bias.double())) < budget


@pytest.mark.parametrize("shape", [(160,), (0, 160), (2, 3, 160)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_leading_dimensions_and_the_type_are_kept(shape, dtype):
    weight, x = torch.nn.Linear(160, 72).weight, torch.randn(shape).to(dtype)
    found = Linear(weight, **SIZES)(x)
    torch.testing.assert_close(found, F.linear(x.float(), weight).to(dtype), atol=1e-2, rtol=1e-2)


def test_numpy_strides_and_a_given_output():
    weight, x = torch.randn(160, 72).numpy().T, torch.randn(160, 5).numpy().T
    linear, output = Linear(weight, **SIZES), np.empty((5, 72), "float16")
    assert isinstance(linear(x), np.ndarray) and linear(x, output=output) is output
    assert error(output, torch.from_numpy(x @ weight.T).double()) < 5e-3


def test_options(tmp_path):
    weight, identity = torch.randn(72, 160), torch.eye(160)
    options = {"quantize": "int4", "cache": tmp_path, "parts": 2, "threads": 3, "isa": "portable"}
    first, second = (Linear(weight, **SIZES, **options) for _ in "12")
    assert second.cache_notes[0].startswith("cache hit") and torch.equal(first(identity), second(identity))
    assert first.weight_error == pytest.approx(error(first(identity), weight.T.double()), rel=1e-3)
    assert first.isa == "portable" and first.nbytes < weight.nbytes / 4


def test_bad_arguments_are_named():
    weight, bias = torch.randn(72, 160), torch.randn(72)
    with pytest.raises(ValueError, match=r"weight: expected shape \[72, 160\].*\[160, 72\]"):
        Linear(weight.T, **SIZES)
    with pytest.raises(ValueError, match=r"weight: .*\[2, 72, 160\]"):
        Linear(weight.expand(2, -1, -1), **SIZES)
    with pytest.raises(ValueError, match=r"bias: expected shape \[72\]"):
        Linear(weight, bias[:5], **SIZES)
    with pytest.raises(TypeError, match="bias: .* found both"):
        Linear(Projection(weight, bias=bias), bias, **SIZES)
    linear = Linear(weight, **SIZES)
    with pytest.raises(ValueError, match=r"x: expected shape \[..., 160\], found \[2, 80\]"):
        linear(torch.randn(2, 80))
    with pytest.raises(ValueError, match=r"output: expected shape \[2, 72\]"):
        linear(torch.randn(2, 160), output=torch.empty(144))
    with torch.enable_grad(), pytest.raises(RuntimeError, match="x needs gradients"):
        linear(torch.randn(2, 160, requires_grad=True))


def test_pinned_threads_and_a_small_scratch_budget():
    weight, x = torch.randn(72, 160), torch.randn(3000, 160)
    linear = Linear(weight, **SIZES, pin_threads=True, scratch_budget_mib=1)
    assert error(linear(x), F.linear(x.double(), weight.double())) < 5e-3
    with pytest.raises(ValueError, match="scratch budget"):
        Linear(weight, **SIZES, scratch_budget_mib=0)


def test_tensors_that_the_short_path_must_not_take():
    weight, x = torch.randn(72, 160), torch.randn(160, 160)
    linear = Linear(weight, **SIZES)
    for unusual in x.T, x[::2], torch._neg_view(x), torch.nn.Parameter(x), x[:1].expand(3, 160):
        assert error(linear(unusual), F.linear(unusual.double(), weight.double())) < 5e-3
