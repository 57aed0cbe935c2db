//! The vector primitives: one trait, implemented once for each target.
#![allow(unsafe_code)]

use super::{Target, Tuning};

/// Lanes in a vector, and so rows in a panel of weights.
pub const LANES: usize = 16;
/// Bytes in a vector, and in a cache line.
pub const LINE: usize = 64;
/// In [`Simd::pick_bytes`], gives a zero byte.
pub const ZERO_BYTE: u8 = 0x80;

/// An array that starts at a cache line, so that none of its vectors straddles two.
#[repr(C, align(64))]
pub struct Aligned<T>(pub T);

/// A proof that the CPU has an instruction set, and the operations on its vectors.
///
/// Vectors are untyped. Operations without a suffix treat lanes as `f32`; the others say what they
/// see.
#[allow(missing_docs)]
pub trait Simd: Copy + Send + Sync + 'static {
    type V: Copy;
    const TARGET: Target;
    /// The target's tile shapes and switch points.
    const TUNING: &'static Tuning = Self::TARGET.tuning();
    /// Whether [`Self::dot_bytes`] sums in 32 bits rather than as two i16.
    const WIDE_DOT: bool;
    /// The longest table of [`Self::lookup_u16`], which is 0 on a target that would load each entry.
    const MOST_PERMUTED_ENTRIES: usize = 0;

    /// The proof, unchecked.
    ///
    /// # Safety
    /// `Self::TARGET.check()` must have succeeded.
    unsafe fn assume() -> Self;

    /// The proof, if this CPU has the instruction set.
    fn detect() -> Option<Self> {
        // SAFETY: the check has just succeeded.
        Self::TARGET
            .check()
            .ok()
            .map(|()| unsafe { Self::assume() })
    }

    /// Calls `body`, which must be `#[inline(always)]`, in a function of its own with the features
    /// turned on.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    /// Runs a few instructions that are used hundreds of times in one kernel. What is `#[inline(always)]` is
    /// copied before it is optimised, and then each copy is. This is optimised once and then inlined, provided
    /// that it comes to a few dozen instructions at most.
    #[inline(always)]
    fn leaf<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn splat_bits(self, bits: u32) -> Self::V;
    fn load_bytes(self, bytes: &[u8; LINE]) -> Self::V;
    fn to_bytes(self, v: Self::V) -> [u8; LINE];
    /// Zero-extends 16 bytes.
    fn widen_u8(self, bytes: &[u8; 16]) -> Self::V;
    /// Sign-extends 16 bytes.
    fn widen_i8(self, bytes: &[u8; 16]) -> Self::V;
    /// Zero-extends 16 u16.
    fn widen_u16(self, bytes: &[u8; 32]) -> Self::V;
    fn widen_f16(self, bytes: &[u8; 32]) -> Self::V;
    /// 16 E4M3 numbers without a sign, over 256. Their bits are those of an f16, seven places down.
    fn widen_e4m3(self, bytes: &[u8; 16]) -> Self::V;
    /// The low byte of each lane.
    fn narrow_u8(self, v: Self::V) -> [u8; 16];
    /// The low u16 of each lane.
    fn narrow_u16(self, v: Self::V) -> [u8; 32];

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    fn sqrt(self, v: Self::V) -> Self::V;
    /// `a·b + c`, fused where the CPU can.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `a·b - c`, fused where the CPU can.
    fn mul_sub(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    fn float_from_i32(self, v: Self::V) -> Self::V;
    /// Rounds to nearest, ties to even.
    fn i32_from_float(self, v: Self::V) -> Self::V;

    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor(self, a: Self::V, b: Self::V) -> Self::V;
    fn shl(self, v: Self::V, bits: u32) -> Self::V;
    fn shr(self, v: Self::V, bits: u32) -> Self::V;
    fn shr_i32(self, v: Self::V, bits: u32) -> Self::V;
    fn shr_i16(self, v: Self::V, bits: u32) -> Self::V;
    fn add_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub_i32(self, a: Self::V, b: Self::V) -> Self::V;
    /// Multiplies i32 lanes, wrapping on overflow.
    fn mul_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn max_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn min_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn add_i16(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub_i8(self, a: Self::V, b: Self::V) -> Self::V;
    /// Keeps each byte that has any of `bits` set, and clears the others. `bits` is below 128.
    fn keep_bytes_with(self, v: Self::V, bits: u8) -> Self::V;
    /// Adds `amount` to each byte of `sum` whose byte of `v` has its bit set. Each byte of `bits` is a single
    /// bit, for the same byte of every lane.
    fn add_where_set(self, sum: Self::V, v: Self::V, bits: u32, amount: u8) -> Self::V;
    /// `round(a·b / 2^15)` on i16.
    fn scale_i16(self, a: Self::V, b: Self::V) -> Self::V;
    /// The low u16 of each lane of `low`, with the high u16 of `high`.
    fn merge_u16(self, low: Self::V, high: Self::V) -> Self::V;
    /// Looks each byte of `index` up in the same 16 bytes of `table`. A set top bit gives zero.
    fn shuffle(self, table: Self::V, index: Self::V) -> Self::V;
    /// Bit `i` is set where lane `i` of `a` is greater.
    fn greater_i32(self, a: Self::V, b: Self::V) -> u32;
    /// `yes` where `a` is greater than `b`, otherwise `no`.
    fn select_greater_i32(self, a: Self::V, b: Self::V, yes: Self::V, no: Self::V) -> Self::V;
    /// Exchanges lanes that are `distance` apart: 1, 2, 4 or 8.
    fn swap(self, v: Self::V, distance: usize) -> Self::V;

    /// Adds to each i32 lane the two products of its i16. Wraps.
    fn dot_i16(self, sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
    /// Adds to each lane the four products of its bytes. See [`Self::WIDE_DOT`].
    fn dot_bytes(self, sum: Self::V, unsigned: Self::V, signed: Self::V) -> Self::V;
    /// [`Self::dot_bytes`] onto zero.
    fn first_dot_bytes(self, unsigned: Self::V, signed: Self::V) -> Self::V;
    /// A sum from [`Self::dot_bytes`] as i32 lanes, times `2^shift`.
    fn finish_dot_bytes(self, sum: Self::V, shift: u32) -> Self::V;

    /// Adds to each i32 lane the four products of its bytes, times `2^shift`. Each two must fit an i16.
    #[inline(always)]
    fn dot_bytes_widened(
        self,
        sum: Self::V,
        unsigned: Self::V,
        signed: Self::V,
        shift: u32,
    ) -> Self::V {
        self.add_i32(
            sum,
            self.finish_dot_bytes(self.first_dot_bytes(unsigned, signed), shift),
        )
    }

    /// Gives `v` back, but makes the compiler have it in a register by this point of the program.
    /// With few registers it otherwise works ahead, and then keeps a kernel's sums in memory.
    #[inline(always)]
    fn anchor(self, v: Self::V) -> Self::V {
        v
    }

    /// Gives `address` back, but keeps the compiler from knowing how it was calculated.
    #[inline(always)]
    fn anchor_address(self, address: usize) -> usize {
        address
    }

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// As [`Self::prefetch`], into the second-level cache.
    #[inline(always)]
    fn prefetch_far(self, _address: *const u8) {}

    /// Stores a vector without fetching its line, or keeping it in any cache. The thread must call
    /// [`Self::finish_streaming`] before anything reaches that line again.
    ///
    /// # Safety
    /// `address` must be the start of a writable line, and the above must be kept to.
    #[inline(always)]
    unsafe fn write_streaming(self, address: *mut u8, v: Self::V) {
        // SAFETY: a line can be written at `address`.
        unsafe { self.write(address, v) }
    }

    /// Puts this thread's streaming stores in order with its other accesses.
    #[inline(always)]
    fn finish_streaming(self) {}

    /// Adds to each f32 lane the two products of its pair of bf16.
    #[inline(always)]
    fn dot_bf16(self, sum: Self::V, a: Self::V, b: Self::V) -> Self::V {
        let high = self.splat_bits(0xffff_0000);
        let sum = self.mul_add(self.and(a, high), self.and(b, high), sum);
        self.mul_add(self.shl(a, 16), self.shl(b, 16), sum)
    }

    /// 16 bf16 as f32, of which each is the upper half.
    #[inline(always)]
    fn widen_bf16(self, bytes: &[u8; 32]) -> Self::V {
        self.shl(self.widen_u16(bytes), 16)
    }

    /// The f16 in the low half of each lane.
    #[inline(always)]
    fn widen_low_f16(self, v: Self::V) -> Self::V {
        self.widen_f16(&self.narrow_u16(v))
    }

    /// The high u16 of each lane of `first`, and above it the low u16 of `second`.
    #[inline(always)]
    fn join_u16(self, first: Self::V, second: Self::V) -> Self::V {
        self.pick_bytes(self.merge_u16(second, first), [2, 3, 0, 1])
    }

    /// Looks the low nibble of each byte up in `table`.
    #[inline(always)]
    fn lookup_nibbles(self, table: [i8; 16], index: Self::V) -> Self::V {
        self.shuffle(
            self.load_bytes(&bytemuck::cast([table; 4])),
            self.and(index, self.splat_bits(0x0f0f_0f0f)),
        )
    }

    /// Looks each u16 up in `table`, whose length is a power of two. Higher bits of an index are ignored.
    #[inline(always)]
    fn lookup_u16(self, table: &[[u16; 64]], index: Self::V) -> Self::V {
        let table = table.as_flattened();
        let indices: [u16; LINE / 2] = bytemuck::cast(self.to_bytes(index));
        self.load_bytes(&bytemuck::cast(
            indices.map(|it| table[usize::from(it) % table.len()]),
        ))
    }

    /// Rebuilds each lane from its own bytes, lowest first. `ZERO_BYTE` gives zero.
    #[inline(always)]
    fn pick_bytes(self, v: Self::V, bytes: [u8; 4]) -> Self::V {
        // A shuffle counts bytes from the start of each 16, so add each lane's place among those.
        const STARTS: [[u32; 4]; 4] = [[0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c]; 4];
        let index = self.or(
            self.load_bytes(&bytemuck::cast(STARTS)),
            self.splat_bits(u32::from_le_bytes(bytes)),
        );
        self.shuffle(v, index)
    }

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat_bits(0)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::V {
        self.splat_bits(value.to_bits())
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::V {
        self.load_bytes(bytemuck::cast_ref(values))
    }

    #[inline(always)]
    fn to_floats(self, v: Self::V) -> [f32; LANES] {
        bytemuck::cast(self.to_bytes(v))
    }

    #[inline(always)]
    fn to_i32s(self, v: Self::V) -> [i32; LANES] {
        bytemuck::cast(self.to_bytes(v))
    }

    #[inline(always)]
    fn abs(self, v: Self::V) -> Self::V {
        self.and(v, self.splat_bits(0x7fff_ffff))
    }

    /// The nearest bf16 in the high half of each lane, ties to even; the low half is arbitrary.
    #[inline(always)]
    fn round_bf16(self, v: Self::V) -> Self::V {
        // Adding just under half carries from above a tie, and an odd value adds the one more.
        let odd = self.and(self.shr(v, 16), self.splat_bits(1));
        self.add_i32(self.add_i32(v, self.splat_bits(0x7fff)), odd)
    }

    /// The nearest bf16 of each lane of `low` and `high`, as pairs. Ties go to even, and subnormals
    /// may become zero.
    #[inline(always)]
    fn pack_bf16(self, low: Self::V, high: Self::V) -> Self::V {
        self.merge_u16(self.shr(self.round_bf16(low), 16), self.round_bf16(high))
    }

    /// The sum of all lanes.
    #[inline(always)]
    fn total(self, mut v: Self::V) -> f32 {
        for distance in [8, 4, 2, 1] {
            v = self.add(v, self.swap(v, distance));
        }
        self.to_floats(v)[0]
    }

    /// The largest lane, in every lane.
    #[inline(always)]
    fn peak_i32(self, mut v: Self::V) -> Self::V {
        for distance in [8, 4, 2, 1] {
            v = self.max_i32(v, self.swap(v, distance));
        }
        v
    }

    /// Loads a vector.
    ///
    /// # Safety
    /// 64 bytes at `address` must be readable.
    #[inline(always)]
    unsafe fn read(self, address: *const u8) -> Self::V {
        // SAFETY: 64 bytes can be read at `address`, and byte arrays need no alignment.
        self.load_bytes(unsafe { &*address.cast() })
    }

    /// Transposes some `words` of 16 rows that lie `pitch` bytes apart: line `i` of `to` gets word `i` of each.
    ///
    /// # Safety
    /// 32 bytes must be readable at `first`, and at the same place in each of the other rows. There are at most eight
    /// `words`, and `to` must have space for a line of each.
    unsafe fn transpose(self, first: *const u8, pitch: usize, words: usize, to: *mut u8);

    /// [`Self::dot_i16`] of `b` and the vector `OFFSET` bytes from `address`, which takes no register
    /// where a product can read memory itself.
    ///
    /// # Safety
    /// 64 bytes there must be readable.
    #[inline(always)]
    unsafe fn dot_i16_at<const OFFSET: usize>(
        self,
        sum: Self::V,
        address: *const u8,
        b: Self::V,
    ) -> Self::V {
        // SAFETY: 64 bytes can be read at `address + OFFSET`.
        self.dot_i16(sum, unsafe { self.read(address.add(OFFSET)) }, b)
    }

    /// Loads 32 bits into every lane.
    ///
    /// # Safety
    /// 4 bytes at `address` must be readable.
    #[inline(always)]
    unsafe fn read_splat(self, address: *const u8) -> Self::V {
        // SAFETY: 4 bytes can be read at `address`, and the read needs no alignment.
        self.splat_bits(unsafe { address.cast::<u32>().read_unaligned() })
    }

    /// Stores a vector.
    ///
    /// # Safety
    /// 64 bytes at `address` must be writable.
    #[inline(always)]
    unsafe fn write(self, address: *mut u8, v: Self::V) {
        // SAFETY: 64 bytes, the size of every target's vector, can be written at `address`, and the write needs no
        // alignment.
        unsafe { address.cast::<Self::V>().write_unaligned(v) }
    }
}
