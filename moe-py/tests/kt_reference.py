"""What kt-kernel's interface is to give, worked out without moe_cpu."""

import torch
from reference import E2M1
from safetensors.torch import save_file

# For each method with export, the kind of its checkpoint.
EXPORTED = {
    "BF16": "bf16",
    "FP8": "block_fp8",
    "FP8_PERCHANNEL": "channel_fp8",
    "RAWINT4": "int4",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
    "MXFP8": "mxfp8",
}


def _projection(tensors, stem, kind):
    """Its codes as bytes, and its scales in the host's type."""
    codes = tensors[f"{stem}.weight_packed" if kind in ("int4", "mxfp4") else f"{stem}.weight"].view(torch.uint8)
    scales = tensors.get(f"{stem}.weight_scale", tensors.get(f"{stem}.weight_scale_inv", torch.empty(len(codes), 0)))
    if kind == "mxfp4":
        scales = (2.0 ** (scales.double() - 127)).bfloat16()
    if kind == "nvfp4":
        scales = (scales.float() * tensors[f"{stem}.weight_scale_2"]).bfloat16()
    return codes, scales.float() if kind == "channel_fp8" else scales


def host_tensors(tensors, kind, layer, expert, ranks):
    """For each rank: w13, its scales, w2 and its scales."""
    stem = f"model.layers.{layer}.mlp.experts.{expert}"
    gate, up, down = (_projection(tensors, f"{stem}.{name}_proj", kind) for name in ("gate", "up", "down"))

    def of_rank(rank):
        w13 = [torch.cat([gate[at].chunk(ranks)[rank], up[at].chunk(ranks)[rank]]) for at in (0, 1)]
        w2 = [it if it.shape[1] <= 1 else it.chunk(ranks, 1)[rank] for it in down]
        return [it.contiguous() for it in w13 + w2]

    return [of_rank(rank) for rank in range(ranks)]


def host_weights(kind, codes, scales):
    """What a GPU makes of such tensors."""
    codes = codes.view(torch.uint8)
    if kind == "bf16":
        return codes.view(torch.bfloat16).float()
    if "fp8" in kind:
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        values = nibbles.float() - 8 if kind == "int4" else E2M1.to(codes.device)[nibbles.long()]
    scales = 2.0 ** (scales.float() - 127) if kind == "mxfp8" else scales.float()
    for axis in -1, -2:
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values * scales


def split_by_deferral(ids, weights, most_deferred):
    """The ids that run at once, and those that appear in the next layer. The others are -1."""
    heaviest = weights.topk(max(0, ids.shape[1] - most_deferred)).indices
    is_kept = (ids[..., None] == ids.gather(1, heaviest).flatten()).any(-1)
    return ids.where(is_kept, -1), ids.where(~is_kept, -1)


def _offsets(rows, columns, bits):
    """The byte of each weight of a part in a converted file."""
    band, step = (64, 64) if bits == 8 else (128, 128)
    n, k = torch.arange(rows)[:, None], torch.arange(columns)
    band_start, block_start = n // band * band, k // 3584 * 3584
    height, length = (rows - band_start).clamp(max=band), (columns - block_start).clamp(max=3584)
    strip, tile = (n - band_start) // 32 * 32, (k - block_start) // step * step
    start = (band_start * columns + block_start * height + strip * length + 32 * tile) // (step // 64)
    return start + 1024 * (n % 32 // 16) + 64 * (k % 64 // 4) + 4 * (n % 16) + k % 4


def _converted_part(rows, columns, bits):
    # The converter gives each row's largest weight the largest code.
    weights = torch.randn(rows, columns)
    codes = (weights / weights.abs().amax(1, keepdim=True) * (2 ** (bits - 1) - 1)).round().long()
    scales = (0.5 + torch.rand(rows)) * columns**-0.5 / 40
    shifted = (codes & 15) << 4 * (torch.arange(columns) % 128 // 64) if bits == 4 else codes
    tiled = torch.zeros(rows * columns * bits // 8, dtype=torch.int64)
    tiled.index_add_(0, _offsets(rows, columns, bits).flatten(), shifted.flatten())
    return tiled.to(torch.int8), scales, codes * scales[:, None] * 2 ** (8 - bits)


def converted(folder, bits, is_merged=True, experts=7, layers=1, hidden=128, width=256, parts=2):
    """Saves what kt-kernel's converter would. Returns gate, up and down of each layer."""

    def projection(layer, name, expert, tensors):
        shape = (hidden, width // parts) if name == "down" else (width // parts, hidden)
        pieces = [_converted_part(*shape, bits) for _ in range(parts)]
        for part, (codes, scales, _) in enumerate(pieces):
            stem = f"blk.{layer}.ffn_{name}_exps.{expert}.numa.{part}"
            tensors |= {f"{stem}.weight": codes, f"{stem}.scale": scales}
            for word, tensor in [] if is_merged else [("quant", codes), ("scale", scales)]:
                path = folder / f"_layer_{layer}/_numa_{part}/INT{bits}_{name}_{expert}_{tensor.nbytes}Byte_{word}_.kt"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(tensor.numpy().tobytes())
        return torch.cat([values for *_, values in pieces], 1 if name == "down" else 0)

    values = []
    for layer in range(layers):
        tensors = {}
        stacks = [[projection(layer, name, at, tensors) for at in range(experts)] for name in ("gate", "up", "down")]
        values.append([torch.stack(it) for it in stacks])
        if is_merged:
            save_file(tensors, folder / f"model-{layer:05}.safetensors")
    return values
