//! Libraries that the process has already loaded.

use moe_core::{Error, Result};
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_void};
use std::num::NonZeroUsize;

/// Only libggml itself has this, and it depends on the library with all the others.
const MARK_OF_GGML: &CStr = c"ggml_backend_register";

const NO_GGML: &str = "this program has ggml built into itself, where a plug-in cannot reach it. Use a \
    llama.cpp with a shared libggml, such as an official release, or one built with -DBUILD_SHARED_LIBS=ON. \
    Of Ollama, use a version that runs llama-server, as those since mid-2026 do";

/// A handle that is never closed, so whatever is found through it stays in memory.
pub struct Library(*mut c_void);

impl Library {
    /// The program, with all that it links to.
    pub fn global() -> Self {
        Self(libc::RTLD_DEFAULT)
    }

    fn loaded_from(path: &CStr) -> Option<Self> {
        // SAFETY: the path ends in a zero, and with `RTLD_NOLOAD` nothing new is loaded.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self(handle))
    }

    /// The one libggml. A host may have loaded it privately, and under a name with a hash.
    pub fn of_ggml() -> Result<Self> {
        if Self::global().has_ggml() {
            return Ok(Self::global());
        }
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let paths = maps
            .lines()
            .filter_map(|line| Some(&line[line.find('/')?..]));
        let paths: BTreeSet<&str> = paths.filter(|path| path.contains("/libggml")).collect();
        let opened = paths
            .into_iter()
            .filter_map(|path| Self::loaded_from(&CString::new(path).ok()?));
        let mut copies: Vec<Self> = opened.filter(Self::has_ggml).collect();
        copies.sort_by_key(|copy| copy.address(MARK_OF_GGML));
        copies.dedup_by_key(|copy| copy.address(MARK_OF_GGML));
        match copies.len() {
            1 => Ok(copies.remove(0)),
            0 => Err(Error::unsupported(NO_GGML)),
            count => Err(Error::unsupported(format_args!(
                "this process has loaded {count} copies of libggml, and we can serve only one; run the \
                 model in a process that has no other"
            ))),
        }
    }

    fn has_ggml(&self) -> bool {
        self.address(MARK_OF_GGML).is_some()
    }

    /// The address of a symbol of this library, or of one that it depends on.
    fn address(&self, name: &CStr) -> Option<NonZeroUsize> {
        // SAFETY: the handle is open, and the name ends in a zero.
        NonZeroUsize::new(unsafe { libc::dlsym(self.0, name.as_ptr()) } as usize)
    }

    /// # Safety
    /// `F` must be the type of a pointer to the function.
    pub unsafe fn function<F>(&self, name: &str) -> Result<F> {
        let address = CString::new(name).ok().and_then(|it| self.address(&it));
        let address =
            address.ok_or_else(|| Error::unsupported(format_args!("ggml lacks {name}")))?;
        // SAFETY: `F` is the pointer type of the function that has this name.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}
