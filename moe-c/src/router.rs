//! Top-k and grouped top-k.

use crate::arguments::{array, array_mut, create, optional_text, required};
use crate::status::{MoeStatus, status_of};
use moe_kernels::host::{choose, limits, within};
use moe_kernels::{Result, Router, Rule, Scoring};
use std::ffi::c_char;
use std::mem::MaybeUninit;

const SCORINGS: [(&str, Scoring); 4] = [
    ("softmax", Scoring::Softmax),
    ("sigmoid", Scoring::Sigmoid),
    ("sqrtsoftplus", Scoring::SqrtSoftplus),
    ("sparsemixer", Scoring::SparseMixer),
];

/// Turns each token's logits into its experts and their weights.
pub struct MoeRouter {
    router: Router,
    experts: usize,
    top_k: usize,
}

/// How experts are chosen and weighted.
#[repr(C)]
pub struct MoeRule {
    pub experts: usize,
    pub top_k: usize,
    /// "softmax", which is the default, "sigmoid", "sqrtsoftplus" or "sparsemixer".
    pub scoring: *const c_char,
    /// NULL, or [experts]. It is added to the scores when choosing, but not when weighting.
    pub bias: *const f32,
    /// Cuts the experts into this many runs, and chooses only from the best `kept_groups`. With a
    /// bias a group scores the sum of its best two experts, and without one its best.
    pub groups: usize,
    pub kept_groups: usize,
    /// Whether a token's weights are divided by their sum.
    pub renormalize: bool,
    /// What the weights are then multiplied by. The default is 1.
    pub scale: f32,
}

impl MoeRule {
    /// # Safety
    /// Its pointers must be null or what their fields say.
    unsafe fn rule(&self) -> Result<Rule> {
        let experts = within("number of experts", self.experts, limits::EXPERTS)?;
        let mut rule = Rule::new(experts, self.top_k).renormalize(self.renormalize);
        // SAFETY: the strings and arrays of a valid config are null or can be read.
        unsafe {
            if let Some(name) = optional_text("scoring", self.scoring)? {
                rule = rule.scoring(choose("scoring", name, &SCORINGS)?);
            }
            if !self.bias.is_null() {
                rule = rule.bias(array("bias", self.bias, &[experts])?);
            }
        }
        if (self.groups, self.kept_groups) != (0, 0) {
            rule = rule.groups(self.groups, self.kept_groups);
        }
        if self.scale != 0.0 {
            rule = rule.scale(self.scale);
        }
        Ok(rule)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_router_new(
    rule: Option<&MoeRule>,
    router: Option<&mut MaybeUninit<*mut MoeRouter>>,
) -> MoeStatus {
    create(router, || {
        let given = required("rule", rule)?;
        Ok(MoeRouter {
            // SAFETY: its pointers are as the header says.
            router: unsafe { given.rule() }?.build()?,
            experts: given.experts,
            top_k: given.top_k,
        })
    })
}

/// Reads `logits`, [tokens, experts], and writes `ids` and `weights`, both [tokens, top_k]. It runs
/// on the calling thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_router_route(
    router: Option<&MoeRouter>,
    tokens: usize,
    logits: *const f32,
    ids: *mut i32,
    weights: *mut f32,
) -> MoeStatus {
    status_of(|| {
        let router = required("router", router)?;
        let choices = [tokens, router.top_k];
        // SAFETY: the arrays are as the comment says.
        unsafe {
            let logits = array("logits", logits, &[tokens, router.experts])?;
            let ids = array_mut("ids", ids, &choices)?;
            let weights = array_mut("weights", weights, &choices)?;
            router.router.route(logits, ids, weights)
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_router_free(router: Option<Box<MoeRouter>>) {
    drop(router)
}
