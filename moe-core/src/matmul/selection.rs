//! Which kernel runs for which token count, by the switch points in the targets' tunings.

use super::KernelTable;
use super::call::{MOST_TOKENS, Runnable};
use super::encoding::{Encoding, Residuals};
use crate::base::{Dtype, Error, Precision, Result};
use crate::format::{K_TILE, Layout};
use crate::simd::{Isa, Matrices, Method, Target};
use std::cell::RefCell;
use std::sync::Arc;

/// One kernel that is to be the usual one at every token count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forced {
    /// The arithmetic to use.
    pub method: Method,
    /// `None` is the best that the instruction set has.
    pub target: Option<Target>,
}

/// How wide the kernels of a pass are. A token goes on to the next tier if one has rounded it too
/// much.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The fastest that the precision allows, for hidden states that come as bf16.
    Usual,
    /// The fastest kernels for hidden states in f32 or f16. In `accurate`, none of them rounds to bf16: where rows are
    /// correlated, that error is a single term, and the budget does not cover its margin.
    UsualOfF32,
    /// The [wide](Method::is_wide) one that is fastest for one token. It takes any number, so that
    /// a token's bits do not depend on how many others came this far.
    Wide,
    /// Plain f32.
    Exact,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Usual, Self::UsualOfF32, Self::Wide, Self::Exact];

    /// The tiers to try in turn on hidden states of this type. Wide kernels are no help if the usual ones
    /// are all wide.
    pub fn ladder(has_narrow_kernels: bool, hidden: Dtype) -> &'static [Self] {
        match (has_narrow_kernels, hidden) {
            (true, Dtype::BF16) => &[Self::Usual, Self::Wide, Self::Exact],
            (true, _) => &[Self::UsualOfF32, Self::Wide, Self::Exact],
            (false, _) => &[Self::Usual, Self::Exact],
        }
    }

    /// Whether a token's first pass runs on this tier.
    #[inline]
    pub fn is_first(self) -> bool {
        matches!(self, Self::Usual | Self::UsualOfF32)
    }
}

/// How a layer keeps its error budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Guarantee {
    /// Each token's error is estimated, from tables that are made once from the weights.
    #[default]
    Estimated,
    /// No kernel rounds an operand, so nothing needs to be known of the weights. Their owner may then change
    /// them between calls. It is for floats in place.
    Unrounded,
    /// No budget is kept, as in ggml's own kernels.
    None,
}

impl Guarantee {
    /// A method that the estimate does not cover runs only where no budget is kept.
    fn admits(self, method: Method) -> bool {
        self == Self::None || method.has_estimate()
    }
}

/// The kernel for each tier and token count of one format.
pub struct Selection {
    table: &'static KernelTable,
    isa: Isa,
    precision: Precision,
    guarantee: Guarantee,
    has_long_groups: bool,
    /// For each of the two first tiers, the kernel for each count of tokens, from one on.
    usual: [Vec<Runnable>; 2],
    wide: Runnable,
    exact: Runnable,
    /// For each tier, the set of encodings that its kernels read.
    encodings: [u16; Tier::ALL.len()],
    has_narrow_kernels: bool,
    uses_tiles: bool,
}

impl Selection {
    /// Applies the switch points to a choice of kernels. Some switches are only for matrices whose
    /// scales each cover whole tiles of 64 columns.
    pub fn new(
        table: &'static KernelTable,
        has_long_groups: bool,
        choice: &KernelChoice,
    ) -> Result<Self> {
        let KernelChoice {
            isa,
            precision,
            forced,
            guarantee,
            ..
        } = *choice;
        let find = |method, target: Option<Target>| {
            let is_wanted = |found: &Runnable| target.is_none_or(|it| it == found.kernel().target);
            let missing = || format!("{table} has no {method} kernel for {isa}");
            let found = Runnable::all(table, method, isa).find(is_wanted);
            found.ok_or_else(|| Error::unsupported(missing()))
        };
        let exact = find(Method::F32, None)?;
        let holds_for = |matrices| match matrices {
            Matrices::All => true,
            Matrices::WithLongGroups => has_long_groups,
            Matrices::WithShortGroups => table.group < K_TILE,
            Matrices::WithoutShortGroups => table.group >= K_TILE,
            Matrices::SlowToDecode => table.is_slow_to_decode,
            Matrices::WithShortI16Decoder => table.has_short_i16_decoder,
            Matrices::InPlace => table.in_place.is_some(),
        };
        let fastest = |is_allowed: &dyn Fn(Method) -> bool| {
            let mut by_tokens = vec![exact; MOST_TOKENS];
            for (_, method) in Method::NAMED {
                if is_allowed(method)
                    && let Some(best) = Runnable::all(table, method, isa).next()
                {
                    switch_to(&mut by_tokens, best, holds_for);
                }
            }
            // In place, a few tokens gain more from not being staged than from a better method or target, unless that
            // one needs no staging either.
            let mut of_one_token = Runnable::all(table, by_tokens[0].kernel().method, isa);
            if let Some(direct) = of_one_token.find(|it| it.direct_tokens() > 0) {
                for (tokens, slot) in (1..=direct.direct_tokens()).zip(&mut by_tokens) {
                    if slot.direct_tokens() < tokens {
                        *slot = direct;
                    }
                }
            }
            by_tokens
        };
        if let Some(Forced { method, .. }) = forced.filter(|it| !guarantee.admits(it.method)) {
            return Err(Error::unsupported(format_args!(
                "{method} keeps no error budget"
            )));
        }
        let is_allowed = |method: Method| match guarantee {
            _ if !guarantee.admits(method) => false,
            // Tiles restore the residuals of their inputs, but round any weights that do not fit.
            Guarantee::Unrounded => {
                method == Method::F32
                    || table.fits_bf16 && matches!(method, Method::Bf16 | Method::AmxBf16)
            }
            _ if choice.is_wide => method.is_wide(),
            _ => precision == Precision::Fast || method.precision() == Precision::Accurate,
        };
        let may_round_f32 = match guarantee {
            Guarantee::Estimated => precision == Precision::Fast,
            Guarantee::Unrounded => false,
            Guarantee::None => true,
        };
        let usual = match forced {
            Some(Forced { method, target }) => {
                let forced = vec![find(method, target)?; MOST_TOKENS];
                [forced.clone(), forced]
            }
            None => [
                fastest(&is_allowed),
                fastest(&|method| is_allowed(method) && (may_round_f32 || method != Method::Bf16)),
            ],
        };
        let methods = || usual.iter().flatten().map(|it| it.kernel().method);
        let wide = fastest(&Method::is_wide)[0];
        let encodings = |kernels: &[Runnable]| {
            let bits = kernels.iter().map(|kernel| kernel.encoding().bit());
            bits.fold(0, |set, bit| set | bit)
        };
        Ok(Self {
            table,
            isa,
            precision,
            guarantee,
            encodings: [&usual[0][..], &usual[1], &[wide], &[exact]].map(encodings),
            has_long_groups,
            has_narrow_kernels: methods().any(|method| !method.is_wide()),
            uses_tiles: methods().any(Method::uses_tiles),
            usual,
            wide,
            exact,
        })
    }

    pub(crate) fn table(&self) -> &'static KernelTable {
        self.table
    }

    pub(super) fn isa(&self) -> Isa {
        self.isa
    }

    pub(crate) fn precision(&self) -> Precision {
        self.precision
    }

    #[inline]
    pub(crate) fn guarantee(&self) -> Guarantee {
        self.guarantee
    }

    /// What becomes of the bits that bf16 cannot hold, of hidden states or else of an expert's activations.
    #[inline]
    pub(crate) fn residuals(&self, of_activations: bool) -> Residuals {
        match (self.guarantee, self.precision) {
            (Guarantee::Unrounded, _) => Residuals::Restored,
            // Activations are never exact in bf16, so residuals would double every product.
            _ if of_activations => Residuals::Dropped,
            (Guarantee::Estimated, Precision::Accurate) => Residuals::Restored,
            // The other kernels there round tokens to 8 bits.
            (Guarantee::None, Precision::Fast) => Residuals::Dropped,
            _ => Residuals::RestoredIfWeightsAreRounded,
        }
    }

    /// The first tier of down, whatever the hidden states were. The estimate covers its rounding to bf16.
    #[inline]
    pub(super) fn tier_of_activations(&self) -> Tier {
        match self.guarantee {
            Guarantee::Unrounded => Tier::UsualOfF32,
            _ => Tier::Usual,
        }
    }

    #[inline]
    pub(super) fn pick(&self, tier: Tier, tokens: usize) -> &Runnable {
        match tier {
            Tier::Usual | Tier::UsualOfF32 => {
                &self.usual[tier as usize][tokens.min(MOST_TOKENS) - 1]
            }
            Tier::Wide => &self.wide,
            Tier::Exact => &self.exact,
        }
    }

    /// The set of encodings that the kernels of a tier read.
    pub(crate) fn encodings(&self, tier: Tier) -> u16 {
        self.encodings[tier as usize]
    }

    /// Whether a kernel of any tier reads `encoding`.
    pub(super) fn may_read(&self, encoding: Encoding) -> bool {
        self.encodings.iter().any(|set| set & encoding.bit() != 0)
    }

    /// Whether some usual kernel is not [wide](Method::is_wide).
    pub(crate) fn has_narrow_kernels(&self) -> bool {
        self.has_narrow_kernels
    }

    /// Whether any kernel runs on tiles.
    pub(crate) fn uses_tiles(&self) -> bool {
        self.uses_tiles
    }

    /// Whether any usual kernel is not the exact one.
    pub(super) fn rounds(&self) -> bool {
        self.encodings(Tier::Usual) != self.encodings(Tier::Exact)
    }

    /// Each usual kernel, with the token count from which it runs on hidden states in bf16.
    pub fn switches(&self) -> Vec<(usize, Method, Target)> {
        let kernels = self.usual[0].iter().map(Runnable::kernel);
        let mut all: Vec<_> = (1..)
            .zip(kernels)
            .map(|(from, kernel)| (from, kernel.method, kernel.target))
            .collect();
        all.dedup_by_key(|&mut (_, method, _)| method);
        all
    }
}

/// Gives `runnable` the token counts that its target's tuning assigns to it.
fn switch_to(by_tokens: &mut [Runnable], runnable: Runnable, holds_for: impl Fn(Matrices) -> bool) {
    let kernel = runnable.kernel();
    let tuning = kernel.target.tuning().kernel(kernel.method);
    let tuning = tuning.expect("a kernel is built only if its target lists it");
    for switch in tuning.switches {
        if !holds_for(switch.matrices) {
            continue;
        }
        let counts = switch.from_tokens - 1..switch.to_tokens.min(MOST_TOKENS);
        for slot in &mut by_tokens[counts] {
            let so_far = slot.kernel().method;
            if switch.replaces.is_none_or(|beaten| beaten == so_far) {
                *slot = runnable;
            }
        }
    }
}

/// How kernels are chosen for some matrices. Those of one format share their [`Selection`].
#[derive(Clone, Copy, PartialEq)]
pub struct KernelChoice {
    isa: Isa,
    precision: Precision,
    forced: Option<Forced>,
    is_wide: bool,
    guarantee: Guarantee,
}

impl KernelChoice {
    /// The best kernels of `isa` that keep the budget of `precision`.
    pub fn new(isa: Isa, precision: Precision) -> Result<Self> {
        Ok(Self {
            isa: isa.resolve()?,
            precision,
            forced: None,
            is_wide: false,
            guarantee: Guarantee::Estimated,
        })
    }

    /// Runs one entry of each table at every token count.
    pub fn force(self, forced: Option<Forced>) -> Self {
        Self { forced, ..self }
    }

    /// Sets how the budget is kept.
    pub fn guarantee(self, guarantee: Guarantee) -> Self {
        Self { guarantee, ..self }
    }

    /// Keeps to the [wide](Method::is_wide) kernels.
    pub(crate) fn only_wide(self, is_wide: bool) -> Self {
        Self { is_wide, ..self }
    }

    /// A matrix in place comes of the plan for a packed one, whose table has no kernel without an estimate to force.
    pub(super) fn for_packed(self) -> Self {
        let is_checked = self.guarantee != Guarantee::None;
        self.force((self.forced).filter(|it| is_checked || it.method.has_estimate()))
    }

    pub(super) fn is_unrounded(&self) -> bool {
        self.guarantee == Guarantee::Unrounded
    }

    /// Matrices share their selection, and a layer that is made for each call finds its own again.
    pub(super) fn select(
        &self,
        table: &'static KernelTable,
        layout: &Layout,
    ) -> Result<Arc<Selection>> {
        thread_local! {
            static KNOWN: RefCell<Vec<(KernelChoice, Arc<Selection>)>> = RefCell::default();
        }
        let has_long_groups = table.has_long_groups(layout);
        KNOWN.with_borrow_mut(|known| {
            let fits = |(choice, it): &&(Self, Arc<Selection>)| {
                std::ptr::eq(it.table, table)
                    && it.has_long_groups == has_long_groups
                    && choice == self
            };
            if let Some((_, selection)) = known.iter().find(fits) {
                return Ok(selection.clone());
            }
            let selection = Arc::new(Selection::new(table, has_long_groups, self)?);
            known.push((*self, selection.clone()));
            Ok(selection)
        })
    }
}
