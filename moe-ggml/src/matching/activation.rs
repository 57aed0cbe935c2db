//! The activations of llama.cpp's `build_moe_ffn`, of one node or of several.

use super::pattern::Pattern;
use crate::host::{Node, Op};
use moe_core::Activation;

/// An activation, with the nodes that it reads.
pub struct Activated {
    pub activation: Activation,
    pub gate: Option<Node>,
    pub up: Node,
}

impl Pattern {
    /// The activation whose result is `node`.
    pub fn activation(&mut self, node: Node) -> Option<Activated> {
        // In a GLU, the first two parameters are its variant and the order of fused halves.
        let (alpha, limit) = (node.parameter(2), node.parameter(3));
        let activation = match node.op() {
            Op::Swiglu => Activation::Silu,
            Op::SwigluOai => Activation::SwigluOai { alpha, limit },
            Op::SwigluClamp => Activation::ClampedSwiglu { limit },
            Op::Geglu => Activation::GeluTanh,
            Op::GegluErf => Activation::Gelu,
            Op::Reglu => Activation::Relu,
            Op::Relu => return self.ungated(node, Op::Relu, Activation::ReluNoMul),
            Op::Silu => return self.ungated(node, Op::Silu, Activation::SiluNoMul),
            Op::Gelu => return self.ungated(node, Op::Gelu, Activation::GeluTanhNoMul),
            Op::Square => {
                let [relu] = self.take(node, Op::Square)?;
                return self.ungated(relu, Op::Relu, Activation::Relu2NoMul);
            }
            _ => {
                let [of_gate, of_up] = self.take(node, Op::Mul)?;
                return match of_gate.op() {
                    Op::Clamp => self.step(of_gate, of_up),
                    _ => self.situ(of_gate, of_up),
                };
            }
        };
        let [gate, up] = self.take(node, node.op())?;
        Some(Activated {
            activation,
            gate: Some(gate),
            up,
        })
    }

    fn ungated(&mut self, node: Node, op: Op, activation: Activation) -> Option<Activated> {
        let [up] = self.take(node, op)?;
        Some(Activated {
            activation,
            gate: None,
            up,
        })
    }

    /// The factors `min(silu(gate), limit)` and `clamp(up, ±limit)`.
    fn step(&mut self, of_gate: Node, of_up: Node) -> Option<Activated> {
        let [silu] = self.take(of_gate, Op::Clamp)?;
        let [gate] = self.take(silu, Op::Silu)?;
        let [up] = self.take(of_up, Op::Clamp)?;
        let bounds = |clamp: Node| [clamp.parameter(0), clamp.parameter(1)];
        let limit = of_up.parameter(1);
        let is_usual =
            bounds(of_gate) == [f32::NEG_INFINITY, limit] && bounds(of_up) == [-limit, limit];
        is_usual.then_some(Activated {
            activation: Activation::SwigluStep { limit },
            gate: Some(gate),
            up,
        })
    }

    /// The factors `soft_cap(gate)·σ(gate)`, and `up` with or without a soft cap.
    fn situ(&mut self, of_gate: Node, of_up: Node) -> Option<Activated> {
        let [capped, sigmoid] = self.take(of_gate, Op::Mul)?;
        let (gate, beta) = self.soft_cap(capped)?;
        let [also_gate] = self.take(sigmoid, Op::Sigmoid)?;
        let (up, linear_beta) = match of_up.op() {
            Op::Scale => self.soft_cap(of_up)?,
            _ => (of_up, f32::INFINITY),
        };
        (gate == also_gate).then_some(Activated {
            activation: Activation::Situ { beta, linear_beta },
            gate: Some(gate),
            up,
        })
    }

    /// Gives `x` and `cap` of `cap·tanh(x/cap)`.
    fn soft_cap(&mut self, node: Node) -> Option<(Node, f32)> {
        let [tanh] = self.take(node, Op::Scale)?;
        let [divided] = self.take(tanh, Op::Tanh)?;
        let [x] = self.take(divided, Op::Scale)?;
        let cap = node.parameter(0);
        // SCALE also adds its second parameter.
        let adds_nothing = node.parameter(1) == 0.0 && divided.parameter(1) == 0.0;
        (adds_nothing && divided.parameter(0) == 1.0 / cap).then_some((x, cap))
    }
}
