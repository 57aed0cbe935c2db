"""Against kt-kernel itself, which needs an NVIDIA GPU, and AVX-512 to convert weights."""

import importlib.util

import moe_cpu.kt
import pytest
import torch
from reference import checkpoint, error, routing

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("kt_kernel")), reason="no kt-kernel beside a GPU"
)


def wrapper(library, folder, layer, sizes, method, **options):
    return library.KTMoEWrapper(layer, *sizes, None, 4, 2, str(folder), 64, method=method, numa_nodes=[0, 0], **options)


def forward(layer, x, ids, mix):
    return layer.forward(x.cuda(), ids.cuda(), mix.cuda(), torch.cuda.current_stream().cuda_stream).cpu().double()


def test_deferral_means_the_same(tmp_path):
    import kt_kernel

    checkpoint(tmp_path, "bf16", 32, 3, 256, 256)
    batches = [(torch.randn(tokens, 256).bfloat16(), *routing(tokens, 32, 6)) for tokens in (1, 1, 1, 5, 5, 5)]
    outputs = []
    for library in moe_cpu.kt, kt_kernel:
        layers = [
            wrapper(library, tmp_path, at, (32, 6, 256, 256), "BF16", max_deferred_experts_per_token=most)
            for at, most in enumerate((2, 4, 0))
        ]
        for layer in layers:
            layer.gpu_experts_mask[::5] = True
            layer.load_weights(torch.arange(32))
        outputs.append([forward(layer, *batch) for layer, batch in zip(2 * layers, batches, strict=True)])
    assert max(map(error, *outputs)) < 1e-2


@pytest.mark.parametrize("method", ["AMXINT8", "AMXINT4"])
@pytest.mark.parametrize(("hidden", "width"), [(7168, 768), (256, 7680)])
def test_files_that_it_has_converted(tmp_path, method, hidden, width):
    import kt_kernel

    # Its buffers keep the hidden size of the last layer that ran.
    kt_kernel.KTMoEWrapper.clear_buffer_cache()
    weights = [torch.randn(3, *it) * it[1] ** -0.5 for it in ((width, hidden), (width, hidden), (hidden, width))]
    theirs = wrapper(kt_kernel, tmp_path, 0, (3, 2, hidden, width), method, cpu_save=True)
    theirs.load_weights_from_tensors(*(it.bfloat16() for it in weights), torch.arange(3))
    ours = wrapper(moe_cpu.kt, tmp_path, 0, (3, 2, hidden, width), method)
    ours.load_weights()
    batch = torch.randn(9, hidden).bfloat16(), *routing(9, 3, 2)
    # It rounds activations to 8 bits, with one scale a row.
    assert error(forward(ours, *batch), forward(theirs, *batch)) < 5e-2
