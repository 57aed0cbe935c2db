//! Picks the largest of a row of keys, without sorting and with few branches.

use moe_core::backend::{LANES, Simd};

/// The key of padding, and of experts in groups that were not kept.
pub const EXCLUDED: i32 = i32::MIN;
const NAN: i32 = EXCLUDED + 1;

/// Integers that compare as the floats do, with NaN lowest.
#[inline(always)]
pub fn keys_of<S: Simd>(s: S, values: S::V) -> S::V {
    // Adding zero makes -0 equal to 0.
    let values = s.add(values, s.zero());
    let ordered = s.xor(values, s.shr(s.shr_i32(values, 31), 1));
    s.select_greater_i32(
        s.abs(values),
        s.splat(f32::INFINITY),
        s.splat_bits(NAN as u32),
        ordered,
    )
}

/// Undoes [`keys_of`].
#[inline(always)]
pub fn value_of(key: i32) -> f32 {
    f32::from_bits(key as u32 ^ (key >> 31) as u32 >> 1)
}

#[inline(always)]
pub fn load<S: Simd>(s: S, keys: &[i32; LANES]) -> S::V {
    s.load_bytes(bytemuck::cast_ref(keys))
}

/// The largest two keys of a group. The second is [`EXCLUDED`] if there is only one.
#[inline(always)]
pub fn best_two<S: Simd>(s: S, keys: &[i32]) -> (i32, i32) {
    let ((vectors, rest), mut best) = (keys.as_chunks(), (EXCLUDED, EXCLUDED));
    if let [vector, others @ ..] = vectors {
        let (mut first, mut second) = (load(s, vector), s.splat_bits(EXCLUDED as u32));
        for vector in others {
            (first, second) = (
                s.max_i32(first, load(s, vector)),
                s.max_i32(second, s.min_i32(first, load(s, vector))),
            );
        }
        for distance in [8, 4, 2, 1] {
            let rival = s.swap(first, distance);
            let runner_up = s.max_i32(second, s.swap(second, distance));
            (first, second) = (
                s.max_i32(first, rival),
                s.max_i32(runner_up, s.min_i32(first, rival)),
            );
        }
        best = (s.to_i32s(first)[0], s.to_i32s(second)[0]);
    }
    for &key in rest {
        best = (best.0.max(key), best.1.max(best.0.min(key)));
    }
    best
}

/// How many of `keys` come before the one at `index`: those that are greater, and those that are
/// equal but earlier.
#[inline(always)]
pub fn rank<S: Simd>(s: S, keys: &[[i32; LANES]], index: usize) -> usize {
    let (key, mut rank) = (s.splat_bits(keys.as_flattened()[index] as u32), 0);
    for (at, vector) in keys.iter().enumerate() {
        let earlier = (1 << index.saturating_sub(at * LANES).min(LANES)) - 1;
        rank += (s.greater_i32(load(s, vector), key)
            | earlier & !s.greater_i32(key, load(s, vector)))
        .count_ones();
    }
    rank as usize
}

/// The [`rank`] of each of the first `count` keys of one vector among those keys, without a branch.
#[inline(always)]
pub fn ranks<S: Simd>(s: S, keys: &[i32; LANES], count: usize) -> [i32; LANES] {
    const LANE: [i32; LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    let (own, mut ranks) = (load(s, keys), s.zero());
    for index in 0..LANES {
        // Later lanes compare as one less, so that they lose a tie.
        let later = s.shr_i32(s.sub_i32(s.splat_bits(index as u32), load(s, &LANE)), 31);
        let rival = s.splat_bits(if index < count { keys[index] } else { EXCLUDED } as u32);
        ranks = s.select_greater_i32(
            rival,
            s.add_i32(own, later),
            s.add_i32(ranks, s.splat_bits(1)),
            ranks,
        );
    }
    s.to_i32s(ranks)
}

/// Fills `ids` with the places of the largest keys, best first. `shortlist` is scratch, twice as
/// long as `keys`.
#[inline(always)]
pub fn largest<S: Simd>(s: S, keys: &[[i32; LANES]], shortlist: &mut [i32], ids: &mut [i32]) {
    // The k-th largest of the 16 lanes' maxima is a bar that at least k keys clear, and seldom many
    // more.
    let mut maxima = s.splat_bits(NAN as u32);
    for vector in keys {
        maxima = s.max_i32(maxima, load(s, vector));
    }
    let mut greater = s.zero();
    for maximum in s.to_i32s(maxima) {
        greater = s.add_i32(
            greater,
            s.select_greater_i32(
                s.splat_bits(maximum as u32),
                maxima,
                s.splat_bits(1),
                s.zero(),
            ),
        );
    }
    let among_best = s.select_greater_i32(
        s.splat_bits(ids.len() as u32),
        greater,
        maxima,
        s.splat_bits(i32::MAX as u32),
    );
    let ones = s.splat_bits(u32::MAX);
    let bar = if ids.len() <= LANES {
        s.xor(s.peak_i32(s.xor(among_best, ones)), ones)
    } else {
        s.splat_bits(NAN as u32)
    };

    let (short_keys, places) = shortlist.split_at_mut(keys.len() * LANES);
    let mut count = 0;
    for (block, vectors) in keys.chunks(4).enumerate() {
        let mut clear = 0u64;
        for (at, vector) in vectors.iter().enumerate() {
            clear |= u64::from(!s.greater_i32(bar, load(s, vector)) as u16) << (at * LANES);
        }
        while clear != 0 {
            let place = 64 * block + clear.trailing_zeros() as usize;
            (short_keys[count], places[count]) = (keys.as_flattened()[place], place as i32);
            (count, clear) = (count + 1, clear & (clear - 1));
        }
    }
    let mut spare = 0;
    if count <= LANES {
        let ranks = ranks(s, &short_keys.as_chunks().0[0], count);
        for index in 0..LANES {
            *ids.get_mut(if index < count {
                ranks[index] as usize
            } else {
                usize::MAX
            })
            .unwrap_or(&mut spare) = places[index];
        }
        return;
    }
    let short_keys = &mut short_keys[..count.next_multiple_of(LANES)];
    short_keys[count..].fill(EXCLUDED);
    for index in 0..count {
        *ids.get_mut(rank(s, short_keys.as_chunks().0, index))
            .unwrap_or(&mut spare) = places[index];
    }
}
