//! The steps of a wrapper that take each token by itself, on the layer's threads.

use moe_core::host::{FloatSlice, FloatSliceMut};
use moe_core::{Experts, Result, Threads, Workspace};

/// Fewer values are done sooner than another worker can join.
const TASK_VALUES: usize = 1 << 15;

/// An RMS norm.
pub(crate) struct Norm {
    pub weights: Vec<f32>,
    pub epsilon: f64,
}

/// Works on tokens of one width.
#[derive(Clone, Copy)]
pub(super) struct PerToken<'a> {
    threads: &'a Threads,
    width: usize,
}

impl<'a> PerToken<'a> {
    pub fn beside(experts: &'a Experts, width: usize) -> Self {
        Self {
            threads: experts.threads(),
            width,
        }
    }

    /// Calls `work` with each token's index and values.
    fn each(
        self,
        workspace: &mut Workspace,
        values: &mut [f32],
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<()> {
        let tokens = values.len() / self.width;
        let least = TASK_VALUES / self.width;
        workspace.each_run(self.threads, tokens, least, [values], |run, [values]| {
            for (token, values) in run.zip(values.chunks_exact_mut(self.width)) {
                work(token, values);
            }
        })
    }

    /// Fills `values` with each token of `from` over its root mean square.
    pub fn widen_and_normalize(
        self,
        workspace: &mut Workspace,
        from: FloatSlice,
        epsilon: f64,
        values: &mut [f32],
    ) -> Result<()> {
        self.each(workspace, values, |token, to| {
            let from = from.slice(token * self.width..(token + 1) * self.width);
            from.copy_to(to);
            normalize(to, epsilon);
        })
    }

    pub fn multiply(self, workspace: &mut Workspace, values: &mut [f32], by: &[f32]) -> Result<()> {
        self.each(workspace, values, |_, token| multiply(token, by))
    }

    pub fn apply(self, workspace: &mut Workspace, norm: &Norm, values: &mut [f32]) -> Result<()> {
        self.each(workspace, values, |_, token| {
            normalize(token, norm.epsilon);
            multiply(token, &norm.weights);
        })
    }

    /// Writes `first + second` to `output`, and spoils `first`.
    pub fn sum_into(
        self,
        workspace: &mut Workspace,
        first: &mut [f32],
        second: &[f32],
        output: FloatSliceMut,
    ) -> Result<()> {
        let tokens = first.len() / self.width;
        let least = TASK_VALUES / self.width;
        let (dtype, output) = output.into_bytes();
        let columns = [bytemuck::cast_slice_mut(first), output];
        workspace.each_run(
            self.threads,
            tokens,
            least,
            columns,
            |run, [sums, output]| {
                let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
                for (sum, more) in sums.iter_mut().zip(&second[run.start * self.width..]) {
                    *sum += more;
                }
                let output = FloatSliceMut::from_bytes(dtype, output).expect("these were floats");
                output.copy_from(sums);
            },
        )
    }
}

fn normalize(token: &mut [f32], epsilon: f64) {
    // In f64 no square overflows, and several sums do not wait on each other.
    let mut sums = [0f64; 8];
    for values in token.chunks(sums.len()) {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum += f64::from(value).powi(2);
        }
    }
    let mean = sums.iter().sum::<f64>() / token.len() as f64;
    let factor = (mean + epsilon).sqrt().recip();
    for value in token {
        *value = (f64::from(*value) * factor) as f32;
    }
}

fn multiply(token: &mut [f32], weights: &[f32]) {
    for (value, weight) in token.iter_mut().zip(weights) {
        *value *= weight;
    }
}
