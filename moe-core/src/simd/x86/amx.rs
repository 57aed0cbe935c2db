//! AMX tiles: permission, configuration and instructions. Stable Rust reaches them only through
//! `asm!`.
//!
//! The compiler never allocates tile registers, so their contents survive between these blocks.

use super::Amx;
use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;

/// Checks the CPU and the kernel, and asks for this process's permission to use tiles.
pub(super) fn request() -> Result<(), &'static str> {
    const BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    const TILE_STATE: u64 = 1 << 17 | 1 << 18;
    if !is_x86_feature_detected!("avx512f")
        || __cpuid_count(7, 0).edx & BF16_TILE_INT8 != BF16_TILE_INT8
    {
        return Err("this CPU lacks AMX");
    }
    // SAFETY: AVX-512 was detected, so the system has enabled XSAVE and with it this instruction.
    if unsafe { _xgetbv(0) } & TILE_STATE != TILE_STATE {
        return Err("the operating system has not enabled AMX tile state");
    }
    permission().inspect_err(|why| log::warn!("{why}; falling back to the slower AVX-512"))
}

#[cfg(target_os = "linux")]
fn permission() -> Result<(), &'static str> {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes two integers and touches no memory.
    if unsafe {
        libc::syscall(
            libc::SYS_arch_prctl,
            ARCH_REQ_XCOMP_PERM,
            XFEATURE_XTILEDATA,
        )
    } == 0
    {
        return Ok(());
    }
    Err(match std::io::Error::last_os_error().raw_os_error() {
        Some(libc::ENOSPC) => {
            "Linux refused permission to use AMX tiles: a thread's signal stack is too small"
        }
        _ => {
            "Linux refused permission to use AMX tiles (it needs version 5.16, and arch_prctl allowed)"
        }
    })
}

#[cfg(not(target_os = "linux"))]
fn permission() -> Result<(), &'static str> {
    Err("AMX tiles are used only on Linux")
}

impl Amx {
    /// For each unsigned byte, the upper byte of `byte · factor + offset`, in wrapping 16-bit arithmetic. Each two
    /// bytes have a factor and an offset of their own.
    #[inline(always)]
    pub fn scale_bytes(self, bytes: __m512i, factors: __m512i, offsets: __m512i) -> __m512i {
        const EVEN_BYTES: __mmask64 = 0x5555_5555_5555_5555;
        // SAFETY: a CPU with AMX has AVX-512 BW.
        unsafe {
            let even = _mm512_and_si512(bytes, _mm512_set1_epi16(0xff));
            let odd = _mm512_srli_epi16::<8>(bytes);
            let even = _mm512_add_epi16(_mm512_mullo_epi16(even, factors), offsets);
            let odd = _mm512_add_epi16(_mm512_mullo_epi16(odd, factors), offsets);
            // One masked shuffle moves the even results down, in beside the odd ones.
            let upper_bytes = _mm512_set4_epi32(0x0f0f_0d0d, 0x0b0b_0909, 0x0707_0505, 0x0303_0101);
            _mm512_mask_shuffle_epi8(odd, EVEN_BYTES, even, upper_bytes)
        }
    }
}

#[repr(C, align(64))]
#[derive(Default, PartialEq)]
struct Configuration {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Configuration {
    /// A palette of 0 releases the tiles.
    #[inline(always)]
    fn load(&self) {
        // SAFETY: only a guard calls this, with a record that it has checked or the CPU has written.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) self,
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(readonly, nostack, preserves_flags));
        }
    }
}

/// This thread's tiles, set up for 2x2 blocking: sums in 0 to 3, activations in 4 and 5, weights in
/// 6 and 7.
///
/// Any library may configure tiles, so a guard looks at what is there, and puts that back.
pub struct AmxGuard {
    /// `None` if the tiles were already as wanted.
    found: Option<Configuration>,
    one_thread: PhantomData<*const ()>,
}

impl AmxGuard {
    /// A tile has 1 to 16 `tokens`. One product takes `depth` bytes, 32 or 64, from each of them.
    #[inline(always)]
    pub fn configure(_proof: Amx, tokens: usize, depth: usize) -> Self {
        assert!((1..=16).contains(&tokens) && matches!(depth, 32 | 64));
        let tokens = tokens as u8;
        let depth = depth as u16;
        let weight_rows = (depth / 4) as u8;
        let mut wanted = Configuration::default();
        wanted.palette[0] = 1;
        wanted.row_bytes[..8].copy_from_slice(&[64, 64, 64, 64, depth, depth, 64, 64]);
        wanted.rows[..6].fill(tokens);
        wanted.rows[6..8].fill(weight_rows);
        let mut found = Configuration::default();
        // SAFETY: the proof covers the instruction and the permission, and the record is 64 bytes.
        unsafe {
            asm!("sttilecfg [{}]", in(reg) &raw mut found, options(nostack, preserves_flags))
        };
        let is_changed = found != wanted;
        if is_changed {
            wanted.load();
        }
        Self {
            found: is_changed.then_some(found),
            one_thread: PhantomData,
        }
    }

    /// Clears a tile.
    #[inline(always)]
    pub fn zero<const T: u8>(&self) {
        // SAFETY: the tiles are configured.
        unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) }
    }

    /// As [`Self::load`], for rows that are not to push others out of the first-level cache.
    ///
    /// # Safety
    /// Each row of the tile must be readable, `pitch` bytes after the last.
    #[inline(always)]
    pub unsafe fn stream<const T: u8>(&self, address: *const u8, pitch: usize) {
        // SAFETY: the tiles are configured, and each row of this tile can be read, `pitch` bytes after the last.
        unsafe {
            asm!("tileloaddt1 tmm{}, [{} + {}]", const T, in(reg) address, in(reg) pitch,
                options(readonly, nostack, preserves_flags));
        }
    }

    /// # Safety
    /// Every row of the tile, `pitch` bytes apart from `address`, must be readable.
    #[inline(always)]
    pub unsafe fn load<const T: u8>(&self, address: *const u8, pitch: usize) {
        // SAFETY: the tiles are configured, and each row of this tile can be read, `pitch` bytes after the last.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) address, in(reg) pitch,
                options(readonly, nostack, preserves_flags));
        }
    }

    /// # Safety
    /// Every row of the tile, `pitch` bytes apart from `address`, must be writable.
    #[inline(always)]
    pub unsafe fn store<const T: u8>(&self, address: *mut u8, pitch: usize) {
        // SAFETY: the tiles are configured, and each row of this tile can be written, `pitch` bytes after the last.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) address, in(reg) pitch, const T, options(nostack, preserves_flags));
        }
    }

    /// `SUM += X · W` on pairs of bf16.
    #[inline(always)]
    pub fn dot_bf16<const SUM: u8, const X: u8, const W: u8>(&self) {
        // SAFETY: the tiles are configured, with shapes that agree.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUM, const X, const W, options(nomem, nostack, preserves_flags))
        }
    }

    /// `SUM += X · W` on signed bytes.
    #[inline(always)]
    pub fn dot_i8<const SUM: u8, const X: u8, const W: u8>(&self) {
        // SAFETY: the tiles are configured, with shapes that agree.
        unsafe {
            asm!("tdpbssd tmm{}, tmm{}, tmm{}", const SUM, const X, const W, options(nomem, nostack, preserves_flags))
        }
    }
}

impl Drop for AmxGuard {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(found) = &self.found {
            found.load();
        }
    }
}
