//! Reading a packed panel, and asking for the bytes that come next.

use super::format::{Format, power_of_two};
use crate::pack::layout::{Layout, Scale};
use crate::simd::{LANES, LINE, Simd};

/// Repeats a block for each listed value of a constant. The compiler unrolls long loops only when it cares to.
macro_rules! unroll {
    ($index:ident in [$($value:literal)*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}
pub(super) use unroll;

/// A group's scales as f32 and its zero points as i32.
pub(super) struct Header<S: Simd> {
    pub scales: S::V,
    pub zeros: S::V,
}

impl<S: Simd> Header<S> {
    /// # Safety
    /// `at` must point to a group of a panel with this layout.
    #[inline(always)]
    pub unsafe fn read<F: Format>(s: S, layout: &Layout, at: *const u8) -> Self {
        // SAFETY: each arm reads exactly the bytes that the layout gives it.
        unsafe {
            let scales = match layout.scale {
                _ if F::BITS > 8 => s.splat(1.0),
                Scale::Bf16 => s.shl(s.widen_u16(&*at.cast()), 16),
                Scale::F16 => s.widen_f16(&*at.cast()),
                // Byte 0 is 2^-127, which is not a normal float.
                Scale::E8m0 => s.max_i32(s.shl(s.widen_u8(&*at.cast()), 23), s.splat_bits(1 << 22)),
                Scale::F32 => s.read(at),
                Scale::Shared => s.read_splat(at),
                Scale::None => s.splat(1.0),
            };
            let zeros = if F::ZEROS {
                s.widen_u8(&*at.add(layout.header - LANES).cast())
            } else {
                s.zero()
            };
            Self { scales, zeros }
        }
    }
}

/// The words that hold column `k`, counted from `codes`.
///
/// # Safety
/// `codes` must point to a line of format `F`, in a step that has that column.
#[inline(always)]
pub(super) unsafe fn words_of<S: Simd, F: Format>(s: S, codes: *const u8, k: usize) -> S::V {
    // SAFETY: the caller's duty.
    unsafe { s.read(codes.add(k * F::BITS / 32 * LINE)) }
}

/// The true values of the codes in column `k`.
///
/// # Safety
/// As for [`words_of`].
#[inline(always)]
pub(super) unsafe fn values_of<S: Simd, F: Format>(
    s: S,
    codes: *const u8,
    zeros: S::V,
    k: usize,
) -> S::V {
    // SAFETY: the caller's duty.
    let shifted = F::float(
        s,
        unsafe { words_of::<S, F>(s, codes, k) },
        zeros,
        k % (32 / F::BITS),
    );
    if F::SHIFT == 0 {
        shifted
    } else {
        s.mul(shifted, s.splat(power_of_two(-F::SHIFT)))
    }
}

/// Walks the steps of a panel without dividing.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    pub header: *const u8,
    pub codes: *const u8,
    /// Steps left in this group, this one included.
    left: usize,
}

impl Walk {
    #[inline(always)]
    pub fn new(layout: &Layout, panel: *const u8, step: usize) -> Self {
        let group = step / layout.group_steps;
        Self {
            header: panel.wrapping_add(layout.header_at(group)),
            codes: panel.wrapping_add(layout.codes_at(group, step)),
            left: (group + 1) * layout.group_steps - step,
        }
    }

    /// Moves on one step, and says whether that starts a group.
    #[inline(always)]
    pub fn advance<F: Format>(&mut self, layout: &Layout) -> bool {
        self.codes = self.codes.wrapping_add(F::BITS * LINE);
        self.left -= 1;
        let fresh = self.left == 0;
        if fresh {
            (self.header, self.left) = (self.codes, layout.group_steps);
            self.codes = self.codes.wrapping_add(layout.header);
        }
        fresh
    }
}

/// Prefetches one stream of bytes for each panel in use, a little at a time, so that memory never idles.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    at: usize,
    stride: usize,
    /// From the first stream to the second.
    gap: usize,
    /// On reaching `end`, the stream goes on at `then`.
    end: usize,
    then: usize,
}

impl Ahead {
    /// Covers `bytes` from `at` in `fetches` calls of [`Self::fetch`], as far as that skips no line.
    #[inline(always)]
    pub fn new(at: *const u8, gap: usize, bytes: usize, fetches: usize) -> Self {
        Self {
            at: at.addr(),
            stride: bytes.div_ceil(fetches).min(LINE),
            gap,
            end: usize::MAX,
            then: 0,
        }
    }

    #[inline(always)]
    pub fn turning(self, end: *const u8, then: *const u8) -> Self {
        Self {
            end: end.addr(),
            then: then.addr(),
            ..self
        }
    }

    #[inline(always)]
    pub fn fetch<S: Simd, const STREAMS: usize>(&mut self, s: S) {
        for stream in 0..STREAMS {
            s.prefetch(std::ptr::without_provenance(
                self.at.wrapping_add(stream * self.gap),
            ));
        }
        self.at = self.at.wrapping_add(self.stride);
    }

    /// As [`Self::fetch`] on two streams, for bytes that would crowd the first-level cache until they are wanted.
    #[inline(always)]
    pub fn fetch_far<S: Simd>(&mut self, s: S) {
        s.prefetch_far(std::ptr::without_provenance(self.at));
        s.prefetch_far(std::ptr::without_provenance(self.at.wrapping_add(self.gap)));
        self.at = self.at.wrapping_add(self.stride);
    }

    /// Called at least once a step.
    #[inline(always)]
    pub fn turn(&mut self) {
        if self.at >= self.end {
            (self.at, self.end) = (self.then, usize::MAX);
        }
    }
}
