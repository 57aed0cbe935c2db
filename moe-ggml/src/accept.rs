//! Which weights we take, and which nodes we run.

use crate::host::{Node, Op};
use crate::plugin::{Plugin, lock};
use crate::weights::{Form, Home};
use moe_kernels::{GgmlType, Result};

/// A smaller product gains less than it costs to leave the host's graph and come back.
const LEAST_DENSE_BYTES: usize = 64 << 10;
/// The most nodes from one that we accept back to its product: those of Kimi-K3's activation, after
/// a bias and a view.
const MOST_STEPS_BACK: usize = 7;

pub fn accepts(plugin: &Plugin, node: Node) -> bool {
    match node.op() {
        op if op.computes_nothing() => true,
        Op::MulMat | Op::MulMatId => accepts_product(plugin, node),
        // The first term is the sum so far, and the second a view of one choice. Any other sum
        // belongs to the host's graph, such as that with the residual.
        Op::Add => node.source(1).is_some_and(|term| {
            node.is_f32() && term.op() == Op::View && follows_experts(plugin, term)
        }),
        _ => follows_experts(plugin, node),
    }
}

/// Whether the node is one that a block may have, and leads back to a product with our experts.
fn follows_experts(plugin: &Plugin, mut node: Node) -> bool {
    for _ in 0..=MOST_STEPS_BACK {
        let earlier = match node.op() {
            Op::MulMatId => return accepts_product(plugin, node),
            // A block ends with its sum.
            Op::None | Op::Reshape | Op::MulMat | Op::Add | Op::Other => None,
            _ => node.source(0),
        };
        match earlier {
            Some(earlier) if node.is_f32() => node = earlier,
            _ => return false,
        }
    }
    false
}

fn accepts_product(plugin: &Plugin, node: Node) -> bool {
    let Some(weight) = node.source(0) else {
        return false;
    };
    match Home::of(weight) {
        Home::Elsewhere => false,
        Home::Ours(_) => Form::of_product(node).is_ok(),
        // F32 is packed only in a buffer that is marked as weights.
        Home::Undecided => {
            let form = Form::of_product(node);
            !weight.is_input() && form.is_ok_and(|form| form.ggml_type != GgmlType::F32)
        }
        Home::Offered => answer_offer(plugin, node, weight),
    }
}

/// Whether the weight of a made-up product should come to us. A yes is final.
fn answer_offer(plugin: &Plugin, product: Node, weight: Node) -> bool {
    let form = plugin
        .require_no_gpu()
        .and_then(|()| Form::of_product(product));
    let is_accepted = match product.op() {
        Op::MulMatId => takes_experts(plugin, weight, form),
        _ => form.is_ok_and(|form| takes_dense(plugin, weight, form)),
    };
    plugin.note_offer(is_accepted);
    is_accepted
}

fn takes_experts(plugin: &Plugin, weight: Node, form: Result<Form>) -> bool {
    let note = |why: &_| lock(&plugin.tally).note_left(&weight.name(), why);
    form.inspect_err(note).is_ok()
}

fn takes_dense(plugin: &Plugin, weight: Node, form: Form) -> bool {
    // Rounding a router's logits would change which experts run.
    if form.ggml_type == GgmlType::F32 || weight.name().contains("ffn_gate_inp") {
        return false;
    }
    let is_faster = || {
        // Without OpenMP, each product would wake one pool of threads and leave another. A GPU
        // takes the host's dense weights for long prompts. ggml's own tiles are untimed against ours.
        form.bytes() >= LEAST_DENSE_BYTES
            && plugin.host_threads.has_openmp()
            && !plugin.host.has_gpu()
            && !plugin.host.has_feature(c"AMX_INT8")
    };
    // An output head that is tied to the embeddings would be a second copy of them.
    let is_tied = weight.name() == "token_embd.weight";
    let by_default = || !is_tied && is_faster();
    plugin.settings.takes_dense.unwrap_or_else(by_default)
}
