"""Runs one peer in a process of its own, with its best settings, and prints a JSON line for each token count.

usage: drivers.py PEER FORMAT THREADS SECONDS TOKENS...
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from workload import EXPERTS, HIDDEN, TOP_K, WIDTH, Forward, Weights, make


def pytorch(weights: Weights) -> Forward:
    """The usual loop over experts."""
    layers = [(torch.cat(weights.codes[:2], 1), weights.codes[2].clone()) for _ in range(weights.layers)]

    def forward(layer: int, x: torch.Tensor, ids: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
        (gate_up, down), output = layers[layer], torch.zeros_like(x)
        for expert in ids.flatten().bincount().nonzero().flatten().tolist():
            token, slot = torch.where(ids == expert)
            gate, up = (x[token] @ gate_up[expert].T).chunk(2, -1)
            result = (torch.nn.functional.silu(gate) * up) @ down[expert].T
            output.index_add_(0, token, (result * mix[token, slot, None]).to(x.dtype))
        return output

    return forward


def kt(weights: Weights, kind: str, native: bool, threads: int, most: int) -> Forward:
    """kt-kernel's AVX2 operators, or those for AVX-512 and AMX. Its wrapper class would need a GPU driver."""
    from kt_kernel import kt_kernel_ext as ext

    avx2, wide, bits, group = {
        "bf16": ("AVX2BF16_MOE", "AMXBF16_MOE", 0, 0),
        "fp8": ("AVX2FP8_MOE", "AMXFP8_MOE", 8, 128),
        "int4": ("AVX2RawInt4_MOE", "AMXInt4_KGroup_MOE", 4, 32),
        "mxfp4": ("AVX2MXFP4_MOE", "AMXFP4_KGroup_MOE", 4, 32),
        # Its loader folds the global scale into the others, as BF16, and it has only this operator.
        "nvfp4": ("AVX2MXFP4_MOE", "", 4, 16),
    }[kind]
    pool, places, layers = ext.CPUInfer(threads), torch.arange(EXPERTS), []
    # The calling thread spins during a call; let it run only while the pool's leader sleeps (see kt_nospin.c).
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    for _ in range(weights.layers):
        config = ext.moe.MOEConfig(EXPERTS, TOP_K, HIDDEN, WIDTH, 0)
        config.pool, config.max_len, config.physical_to_logical_map = pool.backend_, most, places.data_ptr()
        config.quant_config.bits, config.quant_config.group_size = bits, group
        for name, codes, scales in zip(("gate", "up", "down"), weights.codes, weights.scales, strict=True):
            setattr(config, f"{name}_proj", codes.data_ptr())
            setattr(config, f"{name}_scale", scales.data_ptr())
        # The operator keeps bare pointers to the pool and the map.
        layers.append((getattr(ext.moe, wide if native else avx2)(config), pool, places))
        layers[-1][0].load_weights()

    def forward(layer: int, x: torch.Tensor, ids: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
        count, output = torch.tensor([len(x)], dtype=torch.int32), torch.empty_like(x)
        layers[layer][0].forward(count.data_ptr(), TOP_K, *(it.data_ptr() for it in (ids, mix, x, output)), False)
        return output

    return forward


def onnx_runtime(weights: Weights, eight_bit: bool, threads: int) -> Forward:
    """The QMoE operator, with float or 8-bit activations."""
    import onnxruntime
    from onnx import TensorProto, helper

    onnxruntime.set_global_thread_pool_sizes(threads, 1)
    scales = [tensor.float() for tensor in weights.scales]
    first = [torch.stack(tensors[:2], 2).flatten(1, 2) for tensors in (weights.codes, scales)]
    tensors, stored = {"w1": first[0], "s1": first[1], "w2": weights.codes[2], "s2": scales[2]}, []
    for name, tensor in tensors.items():
        kind = TensorProto.FLOAT if tensor.is_floating_point() else TensorProto.UINT8
        stored.append(TensorProto(name=name, dims=tensor.shape, data_type=kind, data_location=TensorProto.EXTERNAL))
        stored[-1].external_data.add(key="location", value=name)
    swiglu = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
    rule = {"k": TOP_K, "normalize_routing_weights": 1, "expert_weight_bits": 4, "block_size": 32}
    inputs, level = ["x", "logits", "w1", "s1", "", "w2", "s2"], 4 * eight_bit
    node = helper.make_node("QMoE", inputs, ["y"], domain="com.microsoft", accuracy_level=level, **rule, **swiglu)
    widths = {"x": HIDDEN, "logits": EXPERTS, "y": HIDDEN}
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["t", width]) for name, width in widths.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "moe", ends[:2], ends[2:], stored)
    options, layers = onnxruntime.SessionOptions(), []
    options.use_per_session_threads = False
    for _ in range(weights.layers):  # Each layer has files of its own, in case they are read in place.
        with tempfile.TemporaryDirectory() as folder:
            for name, tensor in tensors.items():
                tensor.numpy().tofile(Path(folder, name))
            model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
            Path(folder, "model").write_bytes(model.SerializeToString())
            layers.append(onnxruntime.InferenceSession(Path(folder, "model"), options))

    def forward(layer: int, x: torch.Tensor, ids: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
        logits = torch.full((len(x), EXPERTS), -1e4).scatter_(1, ids, mix.log())
        return torch.from_numpy(layers[layer].run(None, {"x": x.numpy(), "logits": logits.numpy()})[0])

    return forward


@torch.inference_mode()
def main(peer: str, kind: str, threads: int, seconds: float, counts: list[int]) -> None:
    out = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # kt-kernel writes to stdout.
    torch.set_num_threads(threads if peer == "pytorch" else 1)
    weights = Weights(partial(make, kind))
    if peer.startswith("kt"):
        forward = kt(weights, kind, peer == "kt-native", threads, max(counts))
    else:
        forward = pytorch(weights) if peer == "pytorch" else onnx_runtime(weights, peer == "ort-8bit", threads)
    for tokens in counts:
        row = weights.time(forward, tokens, seconds, torch.float32 if peer.startswith("ort") else torch.bfloat16)
        print(json.dumps({"tokens": tokens, **row}), file=out, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]), [int(count) for count in sys.argv[5:]])
