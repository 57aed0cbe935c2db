//! Which kernel runs for which token count, by the switch points in the targets' tuning records.

use super::KernelTable;
use super::call::{MOST_TOKENS, Runnable};
use crate::base::{Error, Precision, Result};
use crate::simd::{Isa, Method, Target};
use std::sync::Arc;

/// One kernel that is to run at every token count.
#[derive(Clone, Copy, Debug)]
pub struct Forced {
    /// Its arithmetic.
    pub method: Method,
    /// `None` is the best that the instruction set has.
    pub target: Option<Target>,
}

/// The kernel for each token count of one format.
pub struct Selection {
    table: &'static KernelTable,
    isa: Isa,
    /// From one token on.
    by_tokens: Vec<Runnable>,
    /// Plain f32, for matrices whose range defeats the others.
    exact: Runnable,
}

impl Selection {
    /// Applies the switch points for a resolved `isa`, or runs one `forced` kernel for every count.
    pub fn new(
        table: &'static KernelTable,
        isa: Isa,
        precision: Precision,
        forced: Option<Forced>,
    ) -> Result<Self> {
        let all = |method| Runnable::all(table, method, isa);
        let missing =
            |method| Error::unsupported(format_args!("{table} has no {method} kernel for {isa}"));
        let exact = all(Method::F32)
            .next()
            .ok_or_else(|| missing(Method::F32))?;
        let mut selection = Self {
            table,
            isa,
            by_tokens: vec![exact; MOST_TOKENS],
            exact,
        };
        if let Some(Forced { method, target }) = forced {
            let found = all(method)
                .find(|found| target.is_none_or(|target| found.kernel().target == target));
            selection
                .by_tokens
                .fill(found.ok_or_else(|| missing(method))?);
            return Ok(selection);
        }
        for (_, method) in Method::NAMED {
            let is_allowed =
                precision == Precision::Fast || method.precision() == Precision::Accurate;
            if is_allowed && let Some(best) = all(method).next() {
                selection.switch_to(best);
            }
        }
        Ok(selection)
    }

    /// Gives `runnable` the token counts that its target's record claims for it.
    fn switch_to(&mut self, runnable: Runnable) {
        let kernel = runnable.kernel();
        let record = kernel.target.tuning().kernel(kernel.method);
        for switch in record
            .expect("a kernel is built only if it has a record")
            .switches
        {
            let counts = switch.from_tokens - 1..switch.to_tokens.min(MOST_TOKENS);
            for slot in &mut self.by_tokens[counts] {
                if switch
                    .replaces
                    .is_none_or(|beaten| beaten == slot.kernel().method)
                {
                    *slot = runnable;
                }
            }
        }
    }

    pub(super) fn table(&self) -> &'static KernelTable {
        self.table
    }

    pub(super) fn isa(&self) -> Isa {
        self.isa
    }

    pub(super) fn pick(&self, tokens: usize, needs_f32: bool) -> &Runnable {
        if needs_f32 {
            &self.exact
        } else {
            &self.by_tokens[tokens - 1]
        }
    }

    /// The set of encodings that any kernel which may run reads.
    pub(crate) fn encodings(&self) -> u8 {
        let kernels = self.by_tokens.iter().chain([&self.exact]);
        kernels.fold(0, |set, kernel| set | kernel.encoding().bit())
    }

    /// Each kernel in use, with the token count from which it runs.
    pub fn switches(&self) -> Vec<(usize, Method, Target)> {
        let kernels = self.by_tokens.iter().map(Runnable::kernel);
        let mut all: Vec<_> = (1..)
            .zip(kernels)
            .map(|(from, kernel)| (from, kernel.method, kernel.target))
            .collect();
        all.dedup_by_key(|&mut (_, method, _)| method);
        all
    }
}

/// How kernels are chosen for some matrices. Those of one format share their [`Selection`].
pub struct KernelChoice {
    isa: Isa,
    precision: Precision,
    forced: Option<Forced>,
    known: Vec<Arc<Selection>>,
}

impl KernelChoice {
    /// The best kernels of `isa` that keep the budget of `precision`.
    pub fn new(isa: Isa, precision: Precision) -> Result<Self> {
        Ok(Self {
            isa: isa.resolve()?,
            precision,
            forced: None,
            known: Vec::new(),
        })
    }

    /// Runs one entry of each table at every token count.
    pub fn force(self, forced: Option<Forced>) -> Self {
        Self {
            forced,
            known: Vec::new(),
            ..self
        }
    }

    pub(super) fn select(&mut self, table: &'static KernelTable) -> Result<Arc<Selection>> {
        if let Some(known) = self
            .known
            .iter()
            .find(|known| std::ptr::eq(known.table, table))
        {
            return Ok(known.clone());
        }
        let selection = Arc::new(Selection::new(
            table,
            self.isa,
            self.precision,
            self.forced,
        )?);
        self.known.push(selection.clone());
        Ok(selection)
    }
}
