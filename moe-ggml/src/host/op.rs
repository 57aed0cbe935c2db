//! The operations of ggml that we know. Their numbers change between versions, and their names do not.

/// Gives each operation its name in `ggml_op_desc`, and the places of the parameters that we know it to have.
macro_rules! ops {
    ($($op:ident $name:literal $parameters:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Op {
            $($op,)*
            Other,
        }

        impl Op {
            pub fn named(name: &[u8]) -> Self {
                match name {
                    $($name => Self::$op,)*
                    _ => Self::Other,
                }
            }

            pub fn has_parameter(self, index: usize) -> bool {
                let known: &[usize] = match self {
                    $(Self::$op => &$parameters,)*
                    Self::Other => &[],
                };
                known.contains(&index)
            }
        }
    };
}

// A unary operation or a GLU has its variant first, which its name tells too.
ops! {
    Leaf b"NONE" [];
    // A view's offset takes two parameters.
    View b"VIEW" [0, 1];
    Reshape b"RESHAPE" [];
    Permute b"PERMUTE" [0, 1, 2, 3];
    Transpose b"TRANSPOSE" [];
    // The precision of the sums, a hint, and the least precision of the tokens.
    MulMat b"MUL_MAT" [0, 1, 3];
    MulMatId b"MUL_MAT_ID" [0, 3];
    AddId b"ADD_ID" [];
    Add b"ADD" [];
    Mul b"MUL" [];
    Div b"DIV" [];
    Repeat b"REPEAT" [];
    GetRows b"GET_ROWS" [];
    RmsNorm b"RMS_NORM" [0];
    Swiglu b"SWIGLU" [0];
    SwigluOai b"SWIGLU_OAI" [0, 2, 3];
    SwigluClamp b"SWIGLU_CLAMP" [0, 3];
    Geglu b"GEGLU" [0];
    GegluErf b"GEGLU_ERF" [0];
    Reglu b"REGLU" [0];
    Relu b"RELU" [0];
    Silu b"SILU" [0];
    Gelu b"GELU" [0];
    Sigmoid b"SIGMOID" [0];
    Tanh b"TANH" [0];
    Abs b"ABS" [0];
    Ceil b"CEIL" [0];
    Exp b"EXP" [0];
    Log b"LOG" [];
    Square b"SQR" [];
    Scale b"SCALE" [0, 1];
    Clamp b"CLAMP" [0, 1];
    Pool b"POOL_1D" [0, 1, 2, 3];
}

impl Op {
    pub fn computes_nothing(self) -> bool {
        matches!(
            self,
            Self::Leaf | Self::View | Self::Reshape | Self::Permute | Self::Transpose
        )
    }
}
