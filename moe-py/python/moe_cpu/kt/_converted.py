"""Reads the output of kt-kernel's converter for AMXINT8 and AMXINT4. ``docs/sglang.md`` describes the files."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from .._projection import Projection, matrix
from .._spec import Matrix

_BITS = {"AMXINT8": 8, "AMXINT4": 4}
# By bits: the rows of a band.
_BAND_ROWS = {8: 64, 4: 128}
_BLOCK_COLUMNS = 3584
_TILE_ROWS = 32
_TILE_ROW_BYTES = 64
# One converter has written all experts, so the first few show the order of the codes.
_CHECKED_EXPERTS = 4

# A projection's name, an expert, a part, and whether it is the scales.
_Key = tuple[str, int, int, bool]


class Converted:
    """The pieces of one layer in a folder, in either form. It is false if there are none."""

    def __init__(self, folder: Path, layer: int) -> None:
        self._place = f"{folder}: layer {layer}"
        self._pieces = _merged(folder, layer) or _loose(folder, layer)
        self._parts = 1 + max((part for _, _, part, _ in self._pieces), default=0)

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def matrices(self, method: str, experts: int, hidden: int, width: int, threads: int) -> list[Matrix]:
        """Gate, up and down of all experts, row by row."""
        stored = 1 + max(expert for _, expert, _, _ in self._pieces)
        if stored != experts:
            raise ValueError(f"{self._place}: expected {experts} experts, found {stored}")
        share = width // self._parts
        size = self._read(("up", 0, 0, False), None).nbytes
        fitting = [name for name, bits in _BITS.items() if 8 * size * self._parts == bits * hidden * width]
        if not fitting:
            expected = f"{self._parts} parts of {width} by {hidden} weights in 4 or 8 bits"
            raise ValueError(f"{self._place}: expected {expected}, found {size} bytes in each")
        if method not in fitting:
            raise ValueError(f"method: {method} does not fit these converted files; use --kt-method {fitting[0]}")
        bits = _BITS[method]
        unit = 8 * _TILE_ROW_BYTES // bits
        if hidden % unit or share % unit or width % self._parts:
            raise ValueError(f"{self._place}: expected sizes that are multiples of {unit}, found {hidden} and {share}")
        with ThreadPoolExecutor(threads) as pool:
            shapes = {"gate": (share, hidden), "up": (share, hidden), "down": (hidden, share)}
            return [self._matrix(name, experts, shape, bits, pool) for name, shape in shapes.items()]

    def _matrix(self, name: str, experts: int, shape: tuple[int, int], bits: int, pool: ThreadPoolExecutor) -> Matrix:
        """`shape` is that of one part. Down's parts lie side by side, and the others' one under another."""
        rows, columns = shape
        row_bytes = columns * bits // 8
        outer = (experts, rows, self._parts) if name == "down" else (experts, self._parts, rows)
        codes = torch.empty(*outer, row_bytes, dtype=torch.int8, device="cpu")
        scales = torch.empty(*outer, 1, dtype=torch.float32, device="cpu")
        axis_of_parts = 2 if name == "down" else 1

        # Inference mode does not reach other threads, and only it may write to tensors that were made in it.
        @torch.inference_mode()
        def fill(place: tuple[int, int]) -> None:
            expert, part = place
            own_codes = _untile(self._read((name, expert, part, False), rows * row_bytes), rows, bits)
            codes.select(axis_of_parts, part)[expert] = _pair_nibbles(own_codes) if bits == 4 else own_codes
            own = self._read((name, expert, part, True), 4 * rows).view(torch.float32)
            if expert < _CHECKED_EXPERTS and (count := _rows_without_a_peak(own_codes, own, bits)):
                raise ValueError(
                    f"{self._place}: {name} of expert {expert}: expected codes in the tile order of AMXINT{bits}, but "
                    f"in that order {count} of {rows} rows do not fit their scales; convert the model for that method"
                )
            # A code of 4 bits stands for the high half of a byte.
            scales.select(axis_of_parts, part)[expert, :, 0] = own * 2 ** (8 - bits)

        list(pool.map(fill, product(range(experts), range(self._parts))))
        joined = (2, 3) if name == "down" else (1, 2)
        packing = "signed" if bits == 4 else "plain"
        whole = Projection(codes.flatten(*joined), scales=scales.flatten(*joined), packing=packing, group_size=columns)
        result = matrix(f"{self._place}: {name}", whole, False)
        result.code = bits, False
        return result

    def _read(self, key: _Key, size: int | None) -> torch.Tensor:
        name, expert, part, is_scale = key
        what = f"{self._place}: the {'scales' if is_scale else 'weights'} of {name} of expert {expert}, part {part}"
        if key not in self._pieces:
            raise ValueError(f"{what} are missing")
        found = self._pieces[key]().flatten().view(torch.int8)
        if size not in (None, len(found)):
            raise ValueError(f"{what}: expected {size} bytes, found {len(found)}")
        return found


def _merged(folder: Path, layer: int) -> dict[_Key, Callable[[], torch.Tensor]]:
    pattern = re.compile(rf"blk\.{layer}\.ffn_(gate|up|down)_exps\.(\d+)\.numa\.(\d+)\.(weight|scale)")
    pieces: dict[_Key, Callable[[], torch.Tensor]] = {}
    for path in sorted(folder.glob("*.safetensors")):
        if not _may_hold(path, f'"blk.{layer}.ffn_'):
            continue
        from safetensors import SafetensorError, safe_open

        try:
            file: Any = safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{path}: {error}") from error
        for match in filter(None, map(pattern.fullmatch, file.keys())):
            key = match[1], int(match[2]), int(match[3]), match[4] == "scale"
            if key in pieces:
                raise ValueError(f"{path}: {match[0]} is in another file too")
            pieces[key] = partial(file.get_tensor, match[0])
    return pieces


def _may_hold(path: Path, text: str) -> bool:
    """Whether the header has this text. Parsing all headers for each layer would take minutes."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return text.encode() in file.read(min(length, 100 << 20))


def _loose(folder: Path, layer: int) -> dict[_Key, Callable[[], torch.Tensor]]:
    pattern = re.compile(r"_numa_(\d+)/INT[48]_(gate|up|down)_(\d+)_\d+Byte_(quant|scale)_\.kt")
    pieces: dict[_Key, Callable[[], torch.Tensor]] = {}
    for path in sorted(folder.glob(f"_layer_{layer}/_numa_*/*.kt")):
        if match := pattern.fullmatch(f"{path.parent.name}/{path.name}"):
            key = match[2], int(match[3]), int(match[1]), match[4] == "scale"
            if key in pieces:
                raise ValueError(f"{path}: another conversion has left a file for the same weights beside it")
            size = path.stat().st_size
            pieces[key] = partial(torch.from_file, str(path), size=size, dtype=torch.int8, device="cpu")
    return pieces


def _untile(tiled: torch.Tensor, rows: int, bits: int) -> torch.Tensor:
    """Put the bytes of a part in rows. They move as words of four."""
    words = tiled.view(torch.int32)
    result = torch.empty_like(words).view(rows, -1)
    row_words = result.shape[1]
    block_words = _BLOCK_COLUMNS * bits // 32
    # The last band may be lower than the others.
    edge = rows - rows % _BAND_ROWS[bits]
    for first, end in ((0, edge), (edge, rows)):
        if not (height := min(_BAND_ROWS[bits], end - first)):
            continue
        bands = words[first * row_words : end * row_words].view(-1, height * row_words)
        blocks = bands.split(height * block_words, dim=1)
        for block, place in zip(blocks, result[first:end].split(block_words, dim=1), strict=True):
            # Band, strip of 32 rows, tile, half of the strip, word, row.
            tiles = block.unflatten(1, (height // _TILE_ROWS, -1, 2, _TILE_ROW_BYTES // 4, _TILE_ROWS // 2))
            place.copy_(tiles.permute(0, 1, 3, 5, 2, 4).reshape(place.shape))
    return result.view(torch.int8)


def _rows_without_a_peak(codes: torch.Tensor, scales: torch.Tensor, bits: int) -> int:
    """Count the rows that lack the largest code, as many do if they have been put together in the wrong order.

    The converter scales each row so that its largest weight gets that code, with either sign.
    """
    largest = 2 ** (bits - 1) - 1
    values = codes if bits == 8 else torch.cat([codes << 4 >> 4, codes >> 4], 1)
    lowest, highest = values.aminmax(dim=1)
    # Such a scale never gives the one code below those, so these scales follow another rule, and show nothing.
    if (lowest < -largest).any():
        return 0
    return int(((highest < largest) & (lowest > -largest) & (scales != 0)).sum())


def _pair_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """A tile's row has 64 codes in its low nibbles, and the next 64 in its high ones. Put neighbours in one byte."""
    pairs = codes.unflatten(1, (-1, _TILE_ROW_BYTES)).view(torch.int16)
    low = pairs & 0x0F | pairs >> 4 & 0xF0
    high = pairs >> 4 & 0x0F | pairs >> 8 & 0xF0
    return torch.cat([low, high], -1).to(torch.int8).flatten(1)
