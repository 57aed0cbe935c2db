//! The operations of ggml that we know. Their numbers change between versions, and their names do not.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A weight or an input.
    None,
    View,
    /// Any other new shape for the same memory.
    Reshape,
    MulMat,
    MulMatId,
    AddId,
    Add,
    Mul,
    Swiglu,
    SwigluOai,
    SwigluClamp,
    Geglu,
    GegluErf,
    Relu,
    Silu,
    Sigmoid,
    Tanh,
    Square,
    Scale,
    Clamp,
    Other,
}

impl Op {
    /// From what `ggml_op_desc` gives.
    pub fn named(name: &[u8]) -> Self {
        match name {
            b"NONE" => Self::None,
            b"VIEW" => Self::View,
            b"RESHAPE" | b"PERMUTE" | b"TRANSPOSE" => Self::Reshape,
            b"MUL_MAT" => Self::MulMat,
            b"MUL_MAT_ID" => Self::MulMatId,
            b"ADD_ID" => Self::AddId,
            b"ADD" => Self::Add,
            b"MUL" => Self::Mul,
            b"SWIGLU" => Self::Swiglu,
            b"SWIGLU_OAI" => Self::SwigluOai,
            b"SWIGLU_CLAMP" => Self::SwigluClamp,
            b"GEGLU" => Self::Geglu,
            b"GEGLU_ERF" => Self::GegluErf,
            b"RELU" => Self::Relu,
            b"SILU" => Self::Silu,
            b"SIGMOID" => Self::Sigmoid,
            b"TANH" => Self::Tanh,
            b"SQR" => Self::Square,
            b"SCALE" => Self::Scale,
            b"CLAMP" => Self::Clamp,
            _ => Self::Other,
        }
    }

    pub fn computes_nothing(self) -> bool {
        matches!(self, Self::None | Self::View | Self::Reshape)
    }
}
