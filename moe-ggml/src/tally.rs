//! Which of a model's weights we run, for the one line that says so.
//!
//! The scheduler asks the CPU about every product as a context is made, so the count is whole before the
//! first graph runs, even where that graph comes in cuts.

use crate::host::{Node, Op};
use crate::matching::Product;
use crate::plugin::Watch;
use moe_core::host::Size;
use std::collections::{BTreeMap, HashMap};

#[derive(Clone, Copy, Default)]
struct Taken {
    tensors: usize,
    bytes: usize,
}

/// The weights that are new since the last summary.
#[derive(Default)]
struct News {
    experts: Taken,
    dense: Taken,
    /// The count of expert tensors that stay with the host, by reason.
    left: BTreeMap<String, usize>,
}

#[derive(Default)]
pub struct Tally {
    /// The buffer of each weight so far, by the weight's address.
    seen: HashMap<usize, usize>,
    news: Option<News>,
    last_summary: String,
}

impl Tally {
    /// Counts the constant `weight` of a product, unless it has been counted.
    pub fn note(&mut self, product: Node, weight: Node, watch: Watch) {
        let address = weight.data().addr();
        let is_with_cpu = weight.is_readable() || weight.is_repacked();
        if !is_with_cpu || self.seen.contains_key(&address) {
            return;
        }
        self.seen.insert(address, watch(weight));
        let news = self.news.get_or_insert_default();
        let has_experts = product.op() == Op::MulMatId;
        let reason = match Product::of(product) {
            Ok(product) if weight.is_readable() => {
                let taken = if has_experts {
                    &mut news.experts
                } else {
                    &mut news.dense
                };
                taken.tensors += 1;
                taken.bytes += product.weight.bytes();
                return;
            }
            Ok(_) => "llama.cpp repacked them before the plug-in was loaded".into(),
            Err(why) => why.to_string(),
        };
        if has_experts {
            *news.left.entry(reason).or_default() += 1;
        }
    }

    pub fn forget(&mut self, buffer: usize) {
        self.seen.retain(|_, own| *own != buffer);
    }

    /// Sums up a model that is new, if there is one.
    pub fn take_summary(&mut self) -> Option<String> {
        let News {
            experts,
            dense,
            left,
        } = self.news.take()?;
        let count = |kind: &str, Taken { tensors, bytes }| {
            format!("{tensors} {kind} tensors ({})", Size(bytes as u64))
        };
        let mut summary = format!("took {}", count("expert", experts));
        // Where ggml is as fast, it keeps the dense ones, which is no failure to report.
        if dense.tensors > 0 {
            summary += &format!(" and {}", count("dense", dense));
        }
        for (reason, tensors) in left {
            summary += &format!("; left {tensors} expert tensors, as {reason}");
        }
        // A host may load the same model many times over.
        (std::mem::replace(&mut self.last_summary, summary.clone()) != summary).then_some(summary)
    }
}
