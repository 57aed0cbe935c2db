//! Every target's primitives against the portable ones, which define them.

use super::*;
use proptest::prelude::*;
use std::io::Write;

type Bytes = [u8; LINE];
type Results = Vec<(&'static str, Vec<u8>)>;

/// The result of each primitive whose every bit is defined.
#[inline(always)]
fn results<S: Simd>(s: S, inputs: &[Bytes; 3]) -> Results {
    let a = s.load_bytes(&inputs[0]);
    let b = s.load_bytes(&inputs[1]);
    let c = s.load_bytes(&inputs[2]);
    // Floats made from integers are finite, and those made from odd ones are not zero.
    let x = s.float_from_i32(s.shr_i32(a, 8));
    let y = s.float_from_i32(s.or(s.shr_i32(b, 20), s.splat_bits(1)));
    // Without VNNI the sums are 16 bits wide, which nibbles cannot overflow.
    let nibbles = s.and(a, s.splat_bits(0x0f0f_0f0f));
    let byte_sums = s.dot_bytes(s.first_dot_bytes(nibbles, b), nibbles, c);
    let table = bytemuck::cast(*inputs[2].first_chunk::<16>().unwrap());
    let quarter = |first: u16| std::array::from_fn(|i| 199 * (64 * first + i as u16));
    // Clearing a bit of the exponent rules out NaN, whose payload is not defined.
    let finite_f16 = s.narrow_u16(s.and(a, s.splat_bits(0xfbff)));
    let (mut words, count) = ([s.zero(); 8], 1 + usize::from(inputs[2][0] % 8));
    // SAFETY: 16 rows that are two bytes apart end within a line, and there is room for eight words.
    unsafe { s.transpose(inputs[0].as_ptr(), 2, count, words.as_mut_ptr().cast()) };
    // Products and sums of such small whole numbers are exact, so fusing or reordering them changes no bit.
    let [p, q, r] = [a, b, c].map(|it| s.float_from_i32(s.shr_i32(it, 25)));
    let pairs = [s.merge_u16(s.shr(p, 16), q), s.merge_u16(s.shr(r, 16), p)];
    let lines = [inputs[2], inputs[1]];
    // SAFETY: the second of the two lines is readable.
    let dot_at = unsafe { s.dot_i16_at::<LINE>(a, lines.as_ptr().cast(), c) };
    let vectors = [
        ("mul_add", s.mul_add(p, q, r)),
        ("mul_sub", s.mul_sub(p, q, r)),
        ("dot_i16_at", dot_at),
        ("widen_u8", s.widen_u8(&s.narrow_u8(a))),
        ("widen_i8", s.widen_i8(&s.narrow_u8(a))),
        ("widen_u16", s.widen_u16(&s.narrow_u16(a))),
        ("widen_f16", s.widen_f16(&finite_f16)),
        (
            "widen_e4m3",
            s.widen_e4m3(&s.narrow_u8(a).map(|it| it % 128)),
        ),
        (
            "widen_low_f16",
            s.widen_low_f16(s.and(a, s.splat_bits(!0x400))),
        ),
        ("add", s.add(x, y)),
        ("sub", s.sub(x, y)),
        ("mul", s.mul(x, y)),
        ("div", s.div(x, y)),
        ("sqrt", s.sqrt(s.abs(x))),
        ("max", s.max(a, b)),
        ("min", s.min(a, b)),
        ("i32_from_float", s.i32_from_float(s.div(x, y))),
        ("xor", s.xor(a, b)),
        ("shl", s.shl(a, 5)),
        ("shr", s.shr(a, 5)),
        ("shr_i16", s.shr_i16(a, 5)),
        ("add_i32", s.add_i32(a, b)),
        ("sub_i32", s.sub_i32(a, b)),
        ("mul_i32", s.mul_i32(a, b)),
        ("max_i32", s.max_i32(a, b)),
        ("min_i32", s.min_i32(a, b)),
        ("add_i16", s.add_i16(a, b)),
        ("sub_i8", s.sub_i8(a, b)),
        ("keep_bytes_with", s.keep_bytes_with(a, 0x18)),
        ("transpose", words[usize::from(inputs[1][0] % 8)]),
        ("add_where_set", s.add_where_set(b, a, 0x8001_1004, 0x20)),
        ("scale_i16", s.scale_i16(a, b)),
        ("merge_u16", s.merge_u16(a, b)),
        ("join_u16", s.join_u16(a, b)),
        ("shuffle", s.shuffle(a, b)),
        ("lookup_nibbles", s.lookup_nibbles(table, a)),
        ("lookup_u16", s.lookup_u16(&[0, 1, 2, 3].map(quarter), a)),
        ("pick_bytes", s.pick_bytes(a, [3, ZERO_BYTE, 0, 1])),
        ("greater_i32", s.splat_bits(s.greater_i32(a, b))),
        ("select_greater_i32", s.select_greater_i32(a, b, c, x)),
        ("swap 1", s.swap(a, 1)),
        ("swap 2", s.swap(a, 2)),
        ("swap 4", s.swap(a, 4)),
        ("swap 8", s.swap(a, 8)),
        (
            "dot_bytes_widened",
            s.dot_bytes_widened(c, s.and(a, s.splat_bits(0x7f7f_7f7f)), b, 7),
        ),
        ("dot_i16", s.dot_i16(a, b, c)),
        ("dot_bytes", s.finish_dot_bytes(byte_sums, 7)),
    ];
    let mut vectors = vectors.to_vec();
    // These come last, since only the targets whose kernels use them have them.
    if matches!(
        S::TARGET,
        Target::Portable | Target::Avx512Bf16 | Target::Amx
    ) {
        vectors.push(("dot_bf16", s.dot_bf16(r, pairs[0], pairs[1])));
    }
    if matches!(S::TARGET, Target::Portable | Target::Amx) {
        // Many of `y` have 9 to 12 bits, so ties are common.
        vectors.push(("pack_bf16", s.pack_bf16(x, y)));
    }
    let mut results = Results::new();
    for (name, vector) in vectors {
        results.push((name, s.to_bytes(vector).to_vec()));
    }
    results
}

struct Compare([Bytes; 3]);

impl TargetVisitor for Compare {
    fn visit<S: Simd>(&mut self) {
        let Some(s) = S::detect() else { return };
        let found = s.enter(
            #[inline(always)]
            || results(s, &self.0),
        );
        for (found, expected) in found.iter().zip(&results(Portable, &self.0)) {
            assert_eq!(found, expected, "{}", S::TARGET);
        }
    }
}

#[test]
fn primitives_agree_with_the_portable_ones() {
    let config = crate::base::seeded(64);
    proptest!(config, |(inputs: [Bytes; 3])| visit_targets(&mut Compare(inputs)));
    for (name, target) in Target::NAMED {
        if let Err(why) = target.check() {
            writeln!(std::io::stderr(), "SKIPPED the primitives of {name}: {why}").unwrap();
        }
    }
}
