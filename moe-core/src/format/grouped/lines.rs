//! The codes and the scales of a grouped panel, as [`Lines`].

use super::{AnyScales, ScaleKind, Scales};
use crate::base::Dtype;
use crate::format::{K_TILE, KTile, Layout, Lines};
use crate::simd::{LINE, Simd};

/// How far ahead of the codes the next are asked for.
const PREFETCH_BYTES: usize = 2048;

/// How a matrix holds its weights, if they are just codes in order, and perhaps scales.
#[derive(Clone, Copy, Debug)]
pub struct Grouping {
    /// The bits in a code.
    pub(crate) bits: usize,
    /// The rows and columns that share a scale. Either may exceed the matrix's own.
    pub(crate) block: [usize; 2],
    /// As the checkpoint had them.
    pub(crate) scale_dtype: Option<Dtype>,
    pub(super) scale_kind: ScaleKind,
}

impl Grouping {
    /// The codes from `column` on, which must start a word. Integers have the offset that their
    /// kernels expect, whatever the checkpoint's was.
    pub(crate) fn codes<'a>(&self, layout: &Layout, panel: &'a [u8], column: usize) -> Codes<'a> {
        let lines_per_block = layout.block_k_tiles * self.bits;
        let line = column * self.bits / 32;
        let in_block = line % lines_per_block;
        Codes {
            panel,
            at: layout.block_at(line / lines_per_block).start
                + layout.header_bytes
                + in_block * LINE,
            left_in_block: lines_per_block - in_block,
            lines_per_block,
            header_bytes: layout.header_bytes,
            has_nibbles: self.bits == 4,
        }
    }

    /// The scales as f32, from that of `column` on. The last is repeated.
    pub(crate) fn scales<'a>(
        &self,
        layout: &Layout,
        panel: &'a [u8],
        column: usize,
    ) -> GroupScales<'a> {
        let per_block = K_TILE.div_ceil(self.block[1]);
        let first_block = layout.block_at(0);
        GroupScales {
            blocks: &panel[first_block.start..],
            block_bytes: first_block.len(),
            per_block_log2: per_block.ilog2(),
            kind: self.scale_kind,
            group: column / self.block[1],
            last_group: layout.blocks() * per_block - 1,
        }
    }
}

pub struct Codes<'a> {
    panel: &'a [u8],
    at: usize,
    left_in_block: usize,
    lines_per_block: usize,
    header_bytes: usize,
    has_nibbles: bool,
}

impl Lines for Codes<'_> {
    #[inline(always)]
    fn next<S: Simd>(&mut self, s: S) -> S::V {
        s.prefetch_far(self.panel.as_ptr().wrapping_add(self.at + PREFETCH_BYTES));
        let words = s.load_bytes(bytes_at(self.panel, self.at));
        self.at += LINE;
        self.left_in_block -= 1;
        if self.left_in_block == 0 {
            self.at += self.header_bytes;
            self.left_in_block = self.lines_per_block;
        }
        if !self.has_nibbles {
            return words;
        }
        // A word has its codes in the order 0 4 1 5 2 6 3 7. Exchanging the middle nibbles of each
        // half gives 0 1 4 5 2 3 6 7, which leaves the middle bytes to exchange.
        let difference = s.and(s.xor(words, s.shr(words, 4)), s.splat_bits(0x00f0_00f0));
        let paired = s.xor(words, s.or(difference, s.shl(difference, 4)));
        s.pick_bytes(paired, [0, 2, 1, 3])
    }
}

pub struct GroupScales<'a> {
    blocks: &'a [u8],
    block_bytes: usize,
    per_block_log2: u32,
    kind: ScaleKind,
    group: usize,
    last_group: usize,
}

impl Lines for GroupScales<'_> {
    #[inline(always)]
    fn next<S: Simd>(&mut self, s: S) -> S::V {
        let group = self.group.min(self.last_group);
        self.group += 1;
        let block = group >> self.per_block_log2;
        let in_block = group - (block << self.per_block_log2);
        let at = in_block * self.kind.bytes();
        let k_tile = KTile {
            block: &self.blocks[block * self.block_bytes..],
            header_len: self.block_bytes,
            codes: &[],
            index: 0,
            variant: self.kind as u8,
        };
        match self.kind {
            // As NVFP4's decoder reads them, which the matrix's factor makes up for.
            ScaleKind::E4m3 => s.widen_e4m3(k_tile.header_bytes(at)),
            _ => AnyScales::read(s, k_tile, at),
        }
    }
}

#[inline(always)]
fn bytes_at<const COUNT: usize>(bytes: &[u8], at: usize) -> &[u8; COUNT] {
    bytes[at..].first_chunk().expect("within the panel")
}
