//! The thread's float mode. A host may have set it to flush subnormals or to round another way, on
//! some of its threads, and then a result would depend on which thread took a task.
#![allow(unsafe_code)]

/// Calls `body` with subnormals kept and rounding to nearest, then restores the thread's own mode.
#[inline]
pub fn with_default_float_mode<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    let _guard = x86::DefaultMode::enter();
    apart(body)
}

/// The compiler takes arithmetic to be independent of the mode, but moves none out of a call.
#[inline(never)]
fn apart<R>(body: impl FnOnce() -> R) -> R {
    std::hint::black_box(body())
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;

    /// MXCSR at reset: exceptions masked, rounding to nearest, no flushing.
    const DEFAULT: u32 = 0x1f80;
    /// The bits of MXCSR that only record past exceptions.
    const STICKY_FLAGS: u32 = 0x3f;

    /// Holds the mode to go back to.
    pub struct DefaultMode(u32);

    impl DefaultMode {
        /// Gives `None` if the mode is the default already. Setting it costs more than reading it.
        #[inline]
        pub fn enter() -> Option<Self> {
            let mut found = 0u32;
            // SAFETY: every x86-64 CPU has the instruction, which writes the four bytes of `found`.
            unsafe {
                asm!("stmxcsr [{}]", in(reg) &raw mut found, options(nostack, preserves_flags))
            };
            if found & !STICKY_FLAGS == DEFAULT {
                return None;
            }
            // SAFETY: this is the mode that Rust assumes.
            unsafe { set(DEFAULT) };
            Some(Self(found))
        }
    }

    impl Drop for DefaultMode {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: the value was read from this register, and the thread ran with it before.
            unsafe { set(self.0) };
        }
    }

    /// # Safety
    /// `mode` must be a valid MXCSR that the code which follows can run with.
    #[inline]
    unsafe fn set(mode: u32) {
        // SAFETY: the instruction reads the four bytes of `mode`, which has no reserved bit set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}
