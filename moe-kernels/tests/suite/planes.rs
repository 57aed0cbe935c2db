//! A format that core knows nothing of, with bit planes, two levels of scales and float minimums.
//!
//! A stored block has 256 weights in groups of 16:
//! `weight = scale · factor · code - minimum · offset`.
//!
//! ```text
//! scale, minimum    f16 each
//! factors, offsets  a byte each for each group
//! low plane         the low 4 bits of each code, low nibble first
//! high plane        the fifth bit of each code, lowest bit first
//! ```

use crate::*;
use moe_kernels::backend::*;
use moe_kernels::testing::sample::{Draw, Owned, Sample, Subject, Variant};
use std::sync::LazyLock;

const COLUMNS: usize = 256;
const GROUP: usize = 16;
const GROUPS: usize = COLUMNS / GROUP;
const BYTES_AT: usize = 4;
const LOW_PLANE_AT: usize = BYTES_AT + 2 * GROUPS;
const HIGH_PLANE_AT: usize = LOW_PLANE_AT + COLUMNS / 2;
const STORED_BYTES: usize = HIGH_PLANE_AT + COLUMNS / 8;

/// With `TUNED` it tells the kernels of its groups. Without, it has only the decoder that is
/// required.
///
/// A packed header is the stored one, lane by lane. A K tile has four lines of nibbles and one of
/// bits.
pub struct Planes<const TUNED: bool>;

impl<const TUNED: bool> Planes<TUNED> {
    #[inline(always)]
    fn scale_and_minimum<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        let group = (k_tile.index * K_TILE + column) / GROUP;
        let factor = s.widen_u8(k_tile.header_bytes(LANES * (BYTES_AT + group)));
        let offset = s.widen_u8(k_tile.header_bytes(LANES * (BYTES_AT + GROUPS + group)));
        let scale = s.mul(
            s.widen_f16(k_tile.header_bytes(0)),
            s.float_from_i32(factor),
        );
        let minimum = s.mul(
            s.widen_f16(k_tile.header_bytes(2 * LANES)),
            s.float_from_i32(offset),
        );
        Group {
            minimum: s.sub(s.zero(), minimum),
            ..Group::scaled(s, scale)
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        let low = bare_nibbles(s, k_tile.line(s, quad / 2), quad % 2);
        let high = s.and(
            s.shr(k_tile.line(s, 4), quad as u32),
            s.splat_bits(0x0101_0101),
        );
        s.or(low, s.shl(high, 4))
    }
}

impl<const TUNED: bool> Format for Planes<TUNED> {
    const BLOCK: Block = Block::Fixed {
        columns: COLUMNS,
        header_bytes: LANES * LOW_PLANE_AT,
    };
    const K_TILE_BYTES: usize = 5 * LINE;
    const GROUP: usize = if TUNED { GROUP } else { WHOLE_BLOCK };
    const HAS_MINIMUM: bool = TUNED;

    #[inline(always)]
    fn value<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, column: usize) -> S::V {
        let shifted = s.shr(Self::quad(s, k_tile, column / 4), 8 * (column % 4) as u32);
        let code = s.float_from_i32(s.and(shifted, s.splat_bits(31)));
        if TUNED {
            return code;
        }
        let group = Self::scale_and_minimum(s, k_tile, column);
        s.add(s.mul(code, group.scale), group.minimum)
    }

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        if TUNED {
            Self::scale_and_minimum(s, k_tile, column)
        } else {
            Group::scaled(s, s.splat(1.0))
        }
    }
}

impl ByteFormat for Planes<true> {
    const LARGEST_UNSIGNED: usize = 31;

    #[inline(always)]
    fn unsigned_offset<S: Simd>(s: S, _: &Group<S>) -> S::V {
        s.zero()
    }

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        Self::quad(s, k_tile, quad)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, quad: usize) -> S::V {
        Self::quad(s, k_tile, quad)
    }
}

/// The place in a packed header of a byte of the stored one.
fn header_place(lane: usize, byte: usize) -> usize {
    if byte < BYTES_AT {
        byte / 2 * 2 * LANES + 2 * lane + byte % 2
    } else {
        byte * LANES + lane
    }
}

/// For each plane of a column: its bits, their first in the stored block, and their first in the
/// K tiles.
fn plane_places(lane: usize, column: usize) -> [[usize; 3]; 2] {
    let quad = column % K_TILE / 4;
    let byte = column / K_TILE * 5 * LINE + 4 * lane + column % 4;
    [
        [
            4,
            8 * LOW_PLANE_AT + 4 * column,
            8 * (byte + quad / 2 * LINE) + quad % 2 * 4,
        ],
        [1, 8 * HIGH_PLANE_AT + column, 8 * (byte + 4 * LINE) + quad],
    ]
}

fn copy_bits(bits: usize, from: &[u8], from_bit: usize, to: &mut [u8], to_bit: usize) {
    to[to_bit / 8] |= (from[from_bit / 8] >> (from_bit % 8) & ((1 << bits) - 1)) << (to_bit % 8);
}

impl<const TUNED: bool> BlockFormat for Planes<TUNED> {
    type Packed = Self;
    const STORED_BYTES: usize = STORED_BYTES;

    fn pack(stored: &[u8], lane: usize, header: &mut [u8], k_tiles: &mut [u8]) {
        (0..LOW_PLANE_AT).for_each(|byte| header[header_place(lane, byte)] = stored[byte]);
        for [bits, in_stored, in_k_tiles] in
            (0..COLUMNS).flat_map(|column| plane_places(lane, column))
        {
            copy_bits(bits, stored, in_stored, k_tiles, in_k_tiles);
        }
    }
}

static PLAIN: LazyLock<KernelTable> =
    LazyLock::new(|| KernelTable::of::<Planes<false>>("planes").build());
static TUNED: LazyLock<KernelTable> =
    LazyLock::new(|| KernelTable::of::<Planes<true>>("planes").bytes().build());

impl<const IS_TUNED: bool> Backend for Planes<IS_TUNED> {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        if view.stated.format != Some("planes") {
            return Err(view.refuse("format", "planes", "another"));
        }
        Ok(Source::new(
            if IS_TUNED { &TUNED } else { &PLAIN },
            view.blocks::<Self>()?,
        ))
    }
}

/// Written from the definition above.
fn sample(draw: &mut Draw, [rows, columns]: [usize; 2]) -> Sample {
    let codes = draw.codes(rows * columns, 5, |normal| {
        (normal * 6.0 + 16.0).clamp(0.0, 31.0) as u32
    });
    let mut bytes = Vec::new();
    let mut weights = Vec::new();
    for codes in codes.chunks(COLUMNS) {
        let size = (0.6 + 0.8 * draw.rng.unit()) / (300.0 * (columns as f32).sqrt());
        let [scale, minimum] = [size, 15.5 * size].map(f16::from_f32);
        let factors = [(); GROUPS].map(|()| 35 + draw.rng.below(28) as u8);
        let offsets = factors.map(|factor| factor - 2 + draw.rng.below(5) as u8);
        bytes.extend([scale.to_le_bytes(), minimum.to_le_bytes()].as_flattened());
        bytes.extend([factors, offsets].as_flattened());
        bytes.extend(
            Owned::packed(Dtype::U8, 4, [1, COLUMNS], |_, column| codes[column] & 15).bytes,
        );
        bytes.extend(
            Owned::packed(Dtype::U8, 1, [1, COLUMNS], |_, column| codes[column] >> 4).bytes,
        );
        for (column, &code) in codes.iter().enumerate() {
            let group = column / GROUP;
            let product = scale.to_f32() * f32::from(factors[group]) * code as f32;
            weights.push(product - minimum.to_f32() * f32::from(offsets[group]));
        }
    }
    let blocks = Owned {
        dtype: Dtype::U8,
        shape: vec![rows, bytes.len() / rows],
        bytes,
    };
    let stated = QuantConfig {
        format: Some("planes"),
        ..Default::default()
    };
    Sample::new(
        vec![("planes", blocks)],
        stated,
        [rows, columns],
        |row, column| weights[row * columns + column],
    )
}

const VARIANTS: &[Variant] = &[Variant {
    name: "planes",
    config: r#"{"quant_method":"planes"}"#,
    make: sample,
}];

pub fn subjects() -> [Subject; 2] {
    let subject = |backend, table| Subject {
        name: "planes",
        backend,
        tables: vec![table],
        variants: VARIANTS,
        input_multiple: COLUMNS,
    };
    [
        subject(&Planes::<false> as &dyn Backend, &*PLAIN),
        subject(&Planes::<true>, &*TUNED),
    ]
}

#[test]
fn the_required_decoder_alone_has_kernels_for_every_instruction_set() {
    use moe_kernels::backend::Target;
    let has = |table: &KernelTable, target| {
        table
            .kernels()
            .iter()
            .any(|kernel| kernel.target() == target)
    };
    // A build without the x86 modules has only the portable target.
    let built = testing::subjects()[0].tables[0];
    for isa in Isa::all() {
        let serves = |table| {
            Target::NAMED
                .iter()
                .any(|&(_, target)| Isa::of(target) == isa && has(table, target))
        };
        assert_eq!(serves(&PLAIN), serves(built), "{isa}");
    }
}

#[test]
fn its_experts_run_in_any_number_of_parts() {
    let samples = SampleExperts::new(&VARIANTS[0], 1, 3, 256, 768);
    let weights = samples.weights(Activation::Silu);
    let hidden = Rng(1).normals(256);
    let expected = samples.expected(Activation::Silu, &hidden, &[2], &[1.0]);
    let plan = |parts| {
        Config::new(3, 1, 256, 768)
            .options(Options::new().parts(parts))
            .plan()
            .unwrap()
    };
    for parts in [1, 2, 5] {
        let checked = plan(parts).check(&Planes::<true>, &weights).unwrap();
        assert!((checked.weight_bytes() as f64) < 1.03 * checked.source_bytes() as f64);
        let mut output = [0f32; 256];
        let batch = Batch::new(&hidden, &[2], &[1.0]);
        checked
            .load()
            .unwrap()
            .forward(&mut Workspace::new(), batch, &mut output)
            .unwrap();
        assert_accurate(Errors::of(&output, &expected, 256), parts);
    }
}

#[test]
fn broken_blocks_are_refused() {
    let mut sample = sample(&mut Draw::new(1), [20, 512]);
    let load = |sample: &Sample, inputs| {
        LinearConfig::new(inputs, 20)
            .check(&Planes::<true>, sample.projection())?
            .load()
    };
    assert_refused(
        load(&sample, 500),
        &["planes", "whole blocks of 256", "500"],
    );
    let minimum = (2 * 17 + 1) * STORED_BYTES + 2;
    sample.tensors[0].1.bytes[minimum..][..2].copy_from_slice(&f16::INFINITY.to_le_bytes());
    assert_refused(
        load(&sample, 512),
        &["planes", "finite weights", "output 17"],
    );
}
