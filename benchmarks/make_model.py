"""Writes a Qwen3-MoE model in GGUF with generated weights, for timing and testing llama.cpp.

python benchmarks/make_model.py LLAMA_LIB/libggml-base.so OUT.gguf [--shape qwen3-30b] [--layers 12] [--skew 1]

Its routing is uniform unless it is skewed, and its tokenizer has a token for each byte. What it writes means nothing.
"""

import argparse
import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

# Quantizing every weight would take minutes, so the blocks of a tensor are drawn from those of so many.
POOL_WEIGHTS = 1 << 20
HEAD_SIZE = 128
# With a skew, the embeddings have this mean, as a share of their deviation. Routers prefer some experts by it.
SHARED_MEAN = 0.3
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    width: int
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = {
    "qwen3-30b": Shape(48, 2048, 768, 128, 8, 32, 4, 151936),
    # Each dense weight is just large enough for the plug-in to take it.
    "tiny": Shape(2, 512, 256, 8, 2, 4, 2, 512),
}


@dataclass(frozen=True)
class Model:
    shape: Shape
    # A type of ggml for all matrices, or Q4_K_M, which has Q6_K in the head, in v and in every other down.
    weights: str = "Q4_K_M"
    has_tied_head: bool = False
    # Whether each expert's down has a scale of its own, as in Gemma 4.
    has_scales: bool = False
    # The spread of the experts' popularity. At 1, a tenth of them get over a third of the tokens.
    skew: float = 0

    def tensors(self) -> Iterator[tuple[str, Type, tuple[int, ...], float]]:
        """Each one's name, type and shape, and the deviation of its values. Zero makes them all 1."""
        shape, hidden = self.shape, self.shape.hidden
        usual, fine = (Type.Q4_K, Type.Q6_K) if self.weights == "Q4_K_M" else (Type[self.weights],) * 2

        def matrix(name: str, kind: Type, *sizes: int, gain: float = 1) -> tuple[str, Type, tuple[int, ...], float]:
            return f"{name}.weight", kind, sizes, gain / math.sqrt(sizes[-1])

        def norm(name: str, size: int) -> tuple[str, Type, tuple[int, ...], float]:
            return f"{name}_norm.weight", Type.F32, (size,), 0

        # The embeddings' mean must still stand out in the last layer.
        gain = 2.5 * math.sqrt(hidden) if self.skew else 8
        yield matrix("token_embd", fine if self.has_tied_head else usual, shape.vocabulary, hidden, gain=gain)
        yield norm("output", hidden)
        if not self.has_tied_head:
            yield matrix("output", fine, shape.vocabulary, hidden)
        for layer in range(shape.layers):
            attention, block = f"blk.{layer}.attn", f"blk.{layer}.ffn"
            yield from (norm(attention, hidden), norm(block, hidden))
            yield from (norm(f"{attention}_q", HEAD_SIZE), norm(f"{attention}_k", HEAD_SIZE))
            yield matrix(f"{attention}_q", usual, shape.heads * HEAD_SIZE, hidden)
            yield matrix(f"{attention}_k", usual, shape.kv_heads * HEAD_SIZE, hidden)
            yield matrix(f"{attention}_v", fine, shape.kv_heads * HEAD_SIZE, hidden)
            # Attention averages over tokens. If it outweighed their own states, all would choose the same experts.
            yield matrix(f"{attention}_output", usual, hidden, shape.heads * HEAD_SIZE, gain=0.1)
            yield matrix(f"{block}_gate_inp", Type.F32, shape.experts, hidden)
            yield matrix(f"{block}_gate_exps", usual, shape.experts, shape.width, hidden)
            yield matrix(f"{block}_up_exps", usual, shape.experts, shape.width, hidden)
            yield matrix(f"{block}_down_exps", fine if layer % 2 else usual, shape.experts, hidden, shape.width)
            if self.has_scales:
                yield f"{block}_down_exps.scale", Type.F32, (shape.experts,), 1

    def write(self, path: Path, library: Path, as_f32: bool = False) -> None:
        """With `as_f32` it has the very same values, as a reference that ggml does not round tokens for."""
        writer = gguf.GGUFWriter(path, "qwen3moe")
        self.describe(writer)
        for name, kind, sizes, _ in self.tensors():
            stored = Type.F32 if as_f32 else kind
            block_weights, block_bytes = gguf.GGML_QUANT_SIZES[stored]
            size = math.prod(sizes) // block_weights * block_bytes
            writer.add_tensor_info(name, sizes, np.dtype(np.float32), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        blocks = Blocks(library)
        for name, kind, sizes, deviation in self.tensors():
            mean = SHARED_MEAN * deviation if self.skew and name.startswith("token_embd") else 0
            data = blocks.draw(kind, math.prod(sizes), deviation, mean) if deviation else np.ones(sizes, np.float32)
            if self.skew and "ffn_gate_inp" in name:
                data = self.skewed(data.view(np.float32).reshape(sizes), blocks.random)
            writer.write_tensor_data(gguf.dequantize(data, kind) if as_f32 else data)
        writer.close()

    def skewed(self, router: NDArray[np.float32], random: np.random.Generator) -> NDArray[np.float32]:
        """Gives each expert's logit an offset, through the mean that all hidden states share."""
        experts, hidden = router.shape
        offsets = random.normal(0, 0.6 * self.skew, (experts, 1))
        skewed = router - router.mean(1, keepdims=True) + offsets / (SHARED_MEAN * hidden)
        return np.asarray(skewed, np.float32)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        shape = self.shape
        writer.add_block_count(shape.layers)
        writer.add_context_length(32768)
        writer.add_embedding_length(shape.hidden)
        writer.add_feed_forward_length(shape.top_k * shape.width)
        writer.add_expert_feed_forward_length(shape.width)
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(HEAD_SIZE)
        writer.add_value_length(HEAD_SIZE)
        writer.add_rope_freq_base(1e6)
        writer.add_layer_norm_rms_eps(1e-6)

        kinds = gguf.TokenType
        tokens = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]
        tokens += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
        tokens += [(f"▁w{number}", kinds.NORMAL) for number in range(len(tokens), shape.vocabulary)]
        writer.add_tokenizer_model("llama")
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])
        writer.add_chat_template(CHAT_TEMPLATE)


class Blocks:
    """Normal values, as ggml itself quantizes them."""

    def __init__(self, library: Path) -> None:
        self.quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
        self.random = np.random.default_rng(1)
        self.pools: dict[tuple[Type, float, float], NDArray[np.uint8]] = {}

    def draw(self, kind: Type, count: int, deviation: float, mean: float = 0) -> NDArray[np.uint8]:
        """The bytes of `count` weights."""
        key = kind, deviation, mean
        if key not in self.pools:
            self.pools[key] = self.pool(*key)
        pool = self.pools[key]
        block_weights, _ = gguf.GGML_QUANT_SIZES[kind]
        drawn: NDArray[np.uint8] = pool.take(self.random.integers(len(pool), size=count // block_weights), 0)
        return drawn.ravel()

    def pool(self, kind: Type, deviation: float, mean: float) -> NDArray[np.uint8]:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        values = self.random.normal(mean, deviation, POOL_WEIGHTS).astype(np.float32)
        pool = np.empty((POOL_WEIGHTS // block_weights, block_bytes), np.uint8)
        # The narrowest types ask how much each column matters.
        importance = np.ones(POOL_WEIGHTS, np.float32)
        first_row, rows, columns = map(ctypes.c_int64, (0, 1, POOL_WEIGHTS))
        self.quantize(int(kind), values.ctypes, pool.ctypes, first_row, rows, columns, importance.ctypes)
        return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path, help="any llama.cpp's libggml-base, whose quantizers it uses")
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--layers", type=int, help="each of qwen3-30b takes 0.37 GB in Q4_K_M; the default is all")
    parser.add_argument("--weights", default="Q4_K_M", help="Q4_K_M, or a type of ggml such as Q8_0")
    parser.add_argument("--skew", type=float, default=0, help="1 gives a tenth of the experts a third of the tokens")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    shape = replace(shape, layers=arguments.layers or shape.layers)
    Model(shape, arguments.weights, skew=arguments.skew).write(arguments.out, arguments.library)


if __name__ == "__main__":
    main()
