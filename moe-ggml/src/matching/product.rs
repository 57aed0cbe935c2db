//! The products with a weight that we run: MUL_MAT and MUL_MAT_ID.

use crate::host::{Node, Op, abi};
use crate::plugin::Plugin;
use moe_core::host::{limits, within};
use moe_core::{Error, GgmlType, Precision, Result};

/// A smaller dense product is over before our kernels have gained what it takes to start them.
const LEAST_DENSE_BYTES: usize = 64 << 10;

// The precisions that a product may ask for, from the finest on. Zero asks for none.
const F32: u32 = 10;
const BF16: u32 = 15;
const F16: u32 = 20;
const Q8: u32 = 30;
const Q4: u32 = 40;

/// A stack of matrices in a type that we read.
#[derive(Clone, Copy)]
pub struct Weight {
    pub node: Node,
    pub ggml_type: GgmlType,
    pub inputs: usize,
    pub outputs: usize,
    /// One for each expert.
    pub matrices: usize,
}

impl Weight {
    fn of(node: Node) -> Result<Self> {
        let ggml_type = GgmlType::from_id(node.type_id())?;
        let [inputs, outputs, matrices, stacks] = node.shape();
        let weight = Self {
            node,
            ggml_type,
            inputs: within("inputs", inputs, limits::WIDTH)?,
            outputs: within("outputs", outputs, limits::OUTPUTS)?,
            matrices: within("experts", matrices, limits::EXPERTS)?,
        };
        // With our own sizes, this also shows that the host means the same by the type's number.
        let strides = [
            ggml_type.block_bytes(),
            weight.row_bytes(),
            weight.matrix_bytes(),
        ];
        let is_own = node.is_plain(Op::Leaf) && node.viewed().is_none();
        match is_own && stacks == 1 && node.strides()[..3] == strides {
            true => Ok(weight),
            false => Err(Error::unsupported("they are not plain stacks of matrices")),
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.inputs / self.ggml_type.block_weights() * self.ggml_type.block_bytes()
    }

    pub fn matrix_bytes(&self) -> usize {
        self.outputs * self.row_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.matrices * self.matrix_bytes()
    }

    fn is_wanted_as_dense(&self) -> bool {
        let plugin = Plugin::get();
        // ggml's own tiles are untimed against ours.
        let is_faster = || self.bytes() >= LEAST_DENSE_BYTES && !plugin.host_has_amx;
        self.matrices == 1
            && self.ggml_type != GgmlType::F32
            && plugin.settings.takes_dense.unwrap_or_else(is_faster)
            // Rounding a router's logits would change which experts run.
            && !self.node.name().contains("ffn_gate_inp")
    }
}

#[derive(Clone, Copy)]
pub struct Product {
    pub node: Node,
    pub weight: Weight,
    pub input: Node,
    /// `None` in a dense product.
    pub ids: Option<Node>,
    pub precision: Precision,
}

impl Product {
    /// The node as a product that we take, or why it is none. This reads no data, so the answer is the same
    /// while llama.cpp loads a model, while it sizes its graphs, and when it runs them.
    pub fn of(node: Node) -> Result<Self> {
        let unusual = || Error::unsupported("their product is not of the usual kind");
        let op = node.op();
        let (weight, input, ids) = match (op, node.operands(), node.operands()) {
            (Op::MulMat, Some([weight, input]), _) => (weight, input, None),
            (Op::MulMatId, _, Some([weight, input, ids])) => (weight, input, Some(ids)),
            _ => return Err(unusual()),
        };
        let weight = Weight::of(weight)?;
        let fits_ids = |ids: Node| {
            let [_, rows, _, stacks] = input.shape();
            ids.type_id() == abi::I32 && [1, ids.shape()[0]].contains(&rows) && stacks == 1
        };
        let [of_sums, hint, of_tokens] = [0, 1, 3].map(|index| node.integer_parameter(index));
        let precision = match of_tokens {
            0 | Q8 | Q4 => Plugin::get().settings.precision,
            F32 | BF16 | F16 => Precision::Accurate,
            _ => return Err(unusual()),
        };
        // Our sums are in f32, which is the finest that can be asked for.
        let is_usual = node.is_plain(op)
            && [0, F32, BF16, F16].contains(&of_sums)
            && hint == 0
            && input.is_f32()
            && node.is_f32()
            && node.is_contiguous()
            && ids.map_or_else(|| weight.is_wanted_as_dense(), fits_ids);
        let product = Self {
            node,
            weight,
            input,
            ids,
            precision,
        };
        is_usual.then_some(product).ok_or_else(unusual)
    }

    /// [`Self::of`], for a node of a graph that is about to run.
    pub fn to_run(node: Node) -> Option<Self> {
        let is_product = matches!(node.op(), Op::MulMat | Op::MulMatId) && node.is_work();
        let product = is_product.then(|| Self::of(node).ok())??;
        product.weight.node.is_readable().then_some(product)
    }
}
