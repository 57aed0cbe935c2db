//! The type and shape of a tensor that we can pack.

use crate::host::{Node, Op, abi};
use moe_kernels::internal::{limits, within};
use moe_kernels::{Error, GgmlType, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Form {
    pub ggml_type: GgmlType,
    pub inputs: usize,
    pub outputs: usize,
    /// One for each expert.
    pub matrices: usize,
}

impl Form {
    pub fn of(weight: Node) -> Result<Self> {
        let ggml_type = GgmlType::from_id(weight.type_id())?;
        let [inputs, outputs, matrices, stacks] = weight.shape();
        let is_own = weight.op() == Op::None && weight.viewed().is_none();
        if !is_own || !weight.is_contiguous() || stacks != 1 {
            return Err(Error::unsupported("they are not plain stacks of matrices"));
        }
        Ok(Self {
            ggml_type,
            inputs: within("inputs", inputs, limits::WIDTH)?,
            outputs: within("outputs", outputs, limits::OUTPUTS)?,
            matrices: within("experts", matrices, limits::EXPERTS)?,
        })
    }

    /// That of the weight of a MUL_MAT or MUL_MAT_ID, if we can run that node.
    pub fn of_product(product: Node) -> Result<Self> {
        let unusual = || Error::unsupported("their product is not of the usual kind");
        let (weight, tokens) = match (product.op(), product.operands(), product.operands()) {
            (Op::MulMat, Some([weight, tokens]), _) if weight.shape()[2] == 1 => (weight, tokens),
            (Op::MulMatId, _, Some([weight, tokens, ids])) if ids.type_id() == abi::I32 => {
                (weight, tokens)
            }
            _ => return Err(unusual()),
        };
        match tokens.is_f32() && product.is_f32() && product.is_contiguous() {
            true => Self::of(weight),
            false => Err(unusual()),
        }
    }

    /// Of one matrix, as ggml stores it.
    pub fn matrix_bytes(self) -> usize {
        let blocks = self.inputs / self.ggml_type.block_weights();
        self.outputs * blocks * self.ggml_type.block_bytes()
    }

    pub fn bytes(self) -> usize {
        self.matrices * self.matrix_bytes()
    }
}
