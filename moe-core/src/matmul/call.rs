//! The contract of a kernel, and the one checked gate that leads to all of them.
#![allow(unsafe_code)]

use super::encoding::{Encoding, Head};
use super::{Kernel, KernelTable, odd_panels};
use crate::format::{Layout, STRIP};
use crate::simd::{Isa, Method};

/// The most tokens in a call.
pub const MOST_TOKENS: usize = 96;
/// The most values that a call writes, with its tokens rounded up to a multiple of 32.
pub const MOST_OUTPUTS: usize = 8 * STRIP * MOST_TOKENS;
/// Bytes of a call's scratch.
pub const SCRATCH_BYTES: usize = 352 << 10;
/// Tasks are made small enough for each worker to have about this many, so that all end together.
const TASKS_PER_WORKER: usize = 6;

/// The most strips in a call with this many tokens.
fn most_strips(tokens: usize) -> usize {
    MOST_OUTPUTS / STRIP / tokens.max(1).next_multiple_of(32)
}

/// The strips in each task of a phase that multiplies `strips` in all, by up to `tokens` at a time.
pub fn strips_per_task(strips: usize, tokens: usize, workers: usize) -> usize {
    (strips / (TASKS_PER_WORKER * workers)).clamp(1, most_strips(tokens))
}

/// One call of a kernel. It is *checked* once [`Runnable::run`] has passed it.
pub(super) struct Call<'a> {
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

#[cfg_attr(not(x86_kernels), allow(dead_code))]
impl Call<'_> {
    #[inline(always)]
    pub fn strips(&self) -> usize {
        self.weights.len() / self.layout.strip_bytes()
    }

    /// The panel that follows `index`, for a kernel that walks the first `count`.
    #[inline(always)]
    pub fn panel_after(&self, index: usize, count: usize) -> *const u8 {
        if index + 1 < count {
            self.panel(index + 1)
        } else {
            self.next
        }
    }

    /// The start of a panel. Past the last one come those of `next`.
    #[inline(always)]
    pub fn panel(&self, index: usize) -> *const u8 {
        let offset = index * self.layout.panel_bytes;
        match offset.checked_sub(self.weights.len()) {
            Some(beyond) => self.next.wrapping_add(beyond),
            None => self.weights.as_ptr().wrapping_add(offset),
        }
    }
}

/// A kernel that this CPU has been found to have.
#[derive(Clone, Copy)]
pub struct Runnable {
    kernel: &'static Kernel,
    table: &'static KernelTable,
    isa: Isa,
}

impl Runnable {
    /// The table's entries for `method` that a resolved `isa` can run here, best first.
    pub(super) fn all(
        table: &'static KernelTable,
        method: Method,
        isa: Isa,
    ) -> impl Iterator<Item = Self> {
        let available = isa.targets().iter().filter(|target| target.check().is_ok());
        available.filter_map(move |&target| {
            let is_wanted = |kernel: &&Kernel| kernel.method == method && kernel.target == target;
            let kernel = table.kernels().iter().find(is_wanted)?;
            Some(Self { kernel, table, isa })
        })
    }

    pub(super) fn kernel(&self) -> &'static Kernel {
        self.kernel
    }

    pub fn encoding(&self) -> Encoding {
        self.kernel.encoding
    }

    /// `odd_panels` are counted from the first of the call.
    pub(super) fn run(&self, mut call: Call, odd_panels: impl Iterator<Item = usize>) {
        let layout = call.layout;
        let strips = call.strips();
        let tokens = call.records.len();
        let record_bytes = self.encoding().record_bytes(layout.steps);
        assert!((self.table.reads)(layout) && layout.steps > 0);
        assert!(call.weights.len() == strips * layout.strip_bytes());
        assert!((1..=MOST_TOKENS).contains(&tokens));
        assert!((1..=most_strips(tokens)).contains(&strips));
        assert!(call.out.len() == tokens * strips * STRIP);
        assert!(call.scratch.len() >= SCRATCH_BYTES);
        assert!(
            call.records
                .iter()
                .all(|record| record.len() >= record_bytes)
        );
        // SAFETY: `all` has found that the CPU has the target, and the lines above check the call.
        unsafe { (self.kernel.entry)(&mut call) };
        if self.kernel.method != Method::F32 {
            for panel in odd_panels {
                odd_panels::multiply(self.isa, self.table, self.encoding(), &mut call, panel);
            }
        }
        if call
            .records
            .iter()
            .any(|record| Head::of(record).outliers > 0)
        {
            (self.table.add_outliers)(self.isa, self.encoding(), &mut call);
        }
    }
}
