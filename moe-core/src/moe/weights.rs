//! How the projections of a set of experts are arranged.

use crate::base::Result;
use crate::tensor::Projection;

/// The projections of one expert, or of a stack of them.
#[derive(Clone, Debug)]
pub struct Mlp<'a> {
    pub(crate) first: First<'a>,
    pub(crate) down: Projection<'a>,
}

/// The projections that read the hidden states.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)]
pub(crate) enum First<'a> {
    Separate(Projection<'a>, Projection<'a>),
    Fused {
        both: Projection<'a>,
        interleaved: bool,
    },
    Ungated(Projection<'a>),
}

impl<'a> Mlp<'a> {
    /// Gate and up as two projections of I outputs.
    pub fn separate(
        gate: impl Into<Projection<'a>>,
        up: impl Into<Projection<'a>>,
        down: impl Into<Projection<'a>>,
    ) -> Self {
        Self {
            first: First::Separate(gate.into(), up.into()),
            down: down.into(),
        }
    }

    /// One projection of 2·I outputs: all of gate, then all of up.
    pub fn halves(gate_up: impl Into<Projection<'a>>, down: impl Into<Projection<'a>>) -> Self {
        Self {
            first: First::Fused {
                both: gate_up.into(),
                interleaved: false,
            },
            down: down.into(),
        }
    }

    /// One projection of 2·I outputs: the even ones are gate, the odd ones up.
    pub fn interleaved(
        gate_up: impl Into<Projection<'a>>,
        down: impl Into<Projection<'a>>,
    ) -> Self {
        Self {
            first: First::Fused {
                both: gate_up.into(),
                interleaved: true,
            },
            down: down.into(),
        }
    }

    /// No gate, for an activation such as [`Relu2NoMul`](crate::Activation::Relu2NoMul).
    pub fn ungated(up: impl Into<Projection<'a>>, down: impl Into<Projection<'a>>) -> Self {
        Self {
            first: First::Ungated(up.into()),
            down: down.into(),
        }
    }

    pub(super) fn has_gate(&self) -> bool {
        !matches!(self.first, First::Ungated(_))
    }

    fn unstack(&self, expert: usize, count: usize) -> Result<Self> {
        let one = |projection: &Projection<'a>| projection.unstack(expert, count);
        let first = match &self.first {
            First::Separate(gate, up) => First::Separate(one(gate)?, one(up)?),
            First::Fused { both, interleaved } => First::Fused {
                both: one(both)?,
                interleaved: *interleaved,
            },
            First::Ungated(up) => First::Ungated(one(up)?),
        };
        Ok(Self {
            first,
            down: one(&self.down)?,
        })
    }
}

/// Gives one of the routed experts, from its index and their count.
type ExpertAt<'a> = dyn Fn(usize, usize) -> Result<Mlp<'a>> + Send + Sync + 'a;

/// Where a layer's weights come from. They are only read, and only until the layer is loaded.
pub struct Weights<'a> {
    pub(super) routed: Box<ExpertAt<'a>>,
    pub(crate) shared: Option<(Mlp<'a>, usize)>,
}

impl<'a> Weights<'a> {
    /// Every tensor has the experts along its first dimension.
    pub fn stacked(mlp: Mlp<'a>) -> Self {
        Self {
            routed: Box::new(move |expert, count| mlp.unstack(expert, count)),
            shared: None,
        }
    }

    /// Each expert has tensors of its own. `expert` is asked only for those that are loaded.
    pub fn per_expert(expert: impl Fn(usize) -> Result<Mlp<'a>> + Send + Sync + 'a) -> Self {
        Self {
            routed: Box::new(move |index, _| expert(index)),
            shared: None,
        }
    }

    /// Adds a shared expert of this width, which every token goes through.
    pub fn shared(self, mlp: Mlp<'a>, width: usize) -> Self {
        Self {
            shared: Some((mlp, width)),
            ..self
        }
    }
}

impl std::fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Weights")
            .field("shared", &self.shared)
            .finish_non_exhaustive()
    }
}
