//! Kernels: the products of a few strips of packed weights with a few encoded tokens.
//!
//! Each arithmetic is written once, generic over the format and the instruction set. `docs/architecture.md` states
//! the contract.
#![allow(unsafe_code)]
// Without the x86 modules only the f32 kernel is instantiated.
#![cfg_attr(not(x86_kernels), allow(dead_code, unused))]

mod bytes;
pub(crate) mod encode;
mod exact;
mod floats;
pub mod format;
mod panel;
mod stream;
pub mod switch;
pub mod table;
#[cfg(x86_kernels)]
mod tiles_bf16;
#[cfg(x86_kernels)]
mod tiles_int8;
#[cfg(x86_kernels)]
mod words;

pub(crate) use exact::Peaks;
pub(crate) use stream::even_runs;

use crate::cpu::{Isa, Target};
use crate::pack::layout::{Layout, STRIP};
use encode::{Encoding, Head};
use switch::Method;
use table::Codec;

/// The most tokens in a call.
pub(crate) const MOST_TOKENS: usize = 96;
/// The most strips in a call, times its tokens rounded up to a multiple of 32.
pub(crate) const MOST_PRODUCTS: usize = 8 * MOST_TOKENS;
/// Bytes of a call's scratch.
pub(crate) const SCRATCH_BYTES: usize = 352 << 10;

/// The most strips in a call with this many tokens.
pub(crate) fn most_strips(tokens: usize) -> usize {
    MOST_PRODUCTS / tokens.max(1).next_multiple_of(32)
}

/// One call of a kernel.
pub(crate) struct Call<'a> {
    pub layout: &'a Layout,
    /// Whole strips.
    pub weights: &'a [u8],
    /// The weights that this thread is likely to read next. They are only prefetched.
    pub next: *const u8,
    /// One record for each token, in the kernel's encoding.
    pub records: &'a [&'a [u8]],
    /// `[token][row]`. The kernel overwrites all of it.
    pub out: &'a mut [f32],
    pub scratch: &'a mut [u8],
}

impl Call<'_> {
    #[inline(always)]
    fn strips(&self) -> usize {
        self.weights.len() / self.layout.strip_bytes()
    }

    /// The panel that follows `index`, for a kernel that walks the first `count`.
    #[inline(always)]
    fn panel_after(&self, index: usize, count: usize) -> *const u8 {
        if index + 1 < count {
            self.panel(index + 1)
        } else {
            self.next
        }
    }

    /// The start of a panel. Past the last one come those of `next`.
    #[inline(always)]
    fn panel(&self, index: usize) -> *const u8 {
        let offset = index * self.layout.panel_bytes;
        match offset.checked_sub(self.weights.len()) {
            Some(beyond) => self.next.wrapping_add(beyond),
            None => self.weights.as_ptr().wrapping_add(offset),
        }
    }
}

/// One entry of a format's kernel table.
#[derive(Clone, Copy)]
pub struct Kernel {
    /// Its arithmetic.
    pub method: Method,
    /// The CPU features that it needs.
    pub target: Target,
    /// The CPU must have `target`, and the call must pass the checks in [`Runnable::run`].
    entry: unsafe fn(&mut Call),
}

/// A kernel that this CPU has been found to have.
#[derive(Clone, Copy)]
pub(crate) struct Runnable {
    kernel: Kernel,
    codec: &'static Codec,
    isa: Isa,
}

impl Runnable {
    /// The entry for `method` with the best target that `isa` allows, up to `cap`.
    fn find(codec: &'static Codec, method: Method, isa: Isa, cap: Target) -> Option<Self> {
        let usable = |kernel: &&Kernel| {
            kernel.method == method && kernel.target <= cap && isa.allows(kernel.target)
        };
        codec
            .kernels()
            .iter()
            .filter(usable)
            .max_by_key(|kernel| kernel.target)
            .map(|&kernel| Self { kernel, codec, isa })
    }

    pub fn encoding(&self) -> Encoding {
        self.kernel.method.encoding()
    }

    pub fn run(&self, mut call: Call) {
        let layout = call.layout;
        let strips = call.strips();
        let tokens = call.records.len();
        let record_bytes = self.encoding().record_bytes(layout.steps);
        assert!(
            self.codec.reads(layout)
                && layout.steps > 0
                && call.weights.len() == strips * layout.strip_bytes()
        );
        assert!((1..=MOST_TOKENS).contains(&tokens) && (1..=most_strips(tokens)).contains(&strips));
        assert!(call.out.len() == tokens * strips * STRIP && call.scratch.len() >= SCRATCH_BYTES);
        assert!(
            call.records
                .iter()
                .all(|record| record.len() >= record_bytes)
        );
        // SAFETY: `find` has checked the target, and the lines above the call.
        unsafe { (self.kernel.entry)(&mut call) };
        if call.records.iter().any(|record| Head::of(record).loud > 0) {
            (self.codec.add_loud)(self.isa, self.encoding(), &mut call);
        }
    }
}
