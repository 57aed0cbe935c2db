"""Prints moe-gguf/src/grids.rs, from the codebooks of the `gguf` package."""

from importlib.metadata import distribution

import numpy as np
from gguf import quants

BOOKS = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
WORDS_PER_LINE = 8
INTRODUCTION = """\
//! The codebooks of ggml's IQ types. `xtask/gguf_codebooks.py` generates this file.
//!
//! An entry is four or eight weights. Each is a nibble that counts the book's levels from the lowest.
//! Byte `j` has weight `j` in its low nibble, and weight `4 + j` in its high one.
//!
//! The codebooks come from the `gguf` package of the ggml authors, under this licence:
//!"""


def words(name: str) -> list[int]:
    """The entries of one book."""
    book = getattr(quants, name)
    book.init_grid()
    entries = book.grid.reshape(book.grid_shape)
    ranks = np.searchsorted(np.unique(entries), entries)
    shifts = [8 * (weight % 4) + 4 * (weight // 4) for weight in range(entries.shape[1])]
    return [int(word) for word in (ranks << shifts).sum(axis=1)]


def main() -> None:
    print(INTRODUCTION)
    licence = distribution("gguf").read_text("licenses/LICENSE")
    assert licence is not None
    for line in licence.strip().splitlines():
        print(f"//! > {line}".rstrip())
    for name in BOOKS:
        entries = words(name)
        print(f"\n#[rustfmt::skip]\npub static {name}: [u32; {len(entries)}] = [")
        for start in range(0, len(entries), WORDS_PER_LINE):
            print("   ", *(f"0x{word:08x}," for word in entries[start : start + WORDS_PER_LINE]))
        print("];")


if __name__ == "__main__":
    main()
