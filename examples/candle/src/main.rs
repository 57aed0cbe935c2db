//! A MoE block of candle tensors on moe-kernels, checked against the loop over experts that
//! candle's models use.
//!
//!     cargo run --release --manifest-path examples/candle/Cargo.toml

use candle_core::{D, DType, Device, Tensor};
use moe_bf16::{Batch, Bf16, Config, Experts, Mlp, Options, Threads, Weights, Workspace};
use std::time::Instant;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

// The shape of Qwen3-30B-A3B, with half its experts: 1.1 GiB in f32, as candle has no BF16 product
// on CPUs.
const EXPERTS: usize = 64;
const TOP_K: usize = 8;
const HIDDEN: usize = 2048;
const WIDTH: usize = 768;

struct Block {
    router: Tensor,
    /// Gate, up and down, each `[experts, outputs, inputs]`.
    weights: [Tensor; 3],
}

impl Block {
    fn pack(&self) -> Result<Experts> {
        let values = self
            .weights
            .iter()
            .map(|weight| weight.flatten_all()?.to_vec1::<f32>())
            .collect::<candle_core::Result<Vec<_>>>()?;
        let [gate, up, down] =
            [0, 1, 2].map(|at| moe_bf16::Tensor::new(&values[at], self.weights[at].dims()));
        // candle runs on rayon, so the experts use that pool too.
        let config = Config::new(EXPERTS, TOP_K, HIDDEN, WIDTH)
            .options(Options::new().threads(Threads::rayon()));
        Ok(config
            .plan()?
            .check(&Bf16, &Weights::stacked(Mlp::separate(gate?, up?, down?)))?
            .load()?)
    }

    fn with_moe_kernels(
        &self,
        experts: &Experts,
        workspace: &mut Workspace,
        x: &Tensor,
    ) -> Result<Tensor> {
        let logits = x
            .matmul(&self.router.t()?)?
            .flatten_all()?
            .to_vec1::<f32>()?;
        let pairs = x.dim(0)? * TOP_K;
        let mut ids = vec![0; pairs];
        let mut weights = vec![0.0; pairs];
        let mut output = vec![0f32; x.elem_count()];
        moe_router::Rule::new(EXPERTS, TOP_K)
            .renormalize(true)
            .build()?
            .route(&logits, &mut ids, &mut weights)?;
        experts.forward(
            workspace,
            Batch::new(&x.flatten_all()?.to_vec1::<f32>()?, &ids, &weights),
            &mut output,
        )?;
        Ok(Tensor::from_vec(output, x.shape(), x.device())?)
    }

    fn with_candle(&self, x: &Tensor) -> Result<Tensor> {
        let logits = x.matmul(&self.router.t()?)?;
        let ids = logits
            .arg_sort_last_dim(false)?
            .narrow(D::Minus1, 0, TOP_K)?
            .contiguous()?;
        let chosen = logits.gather(&ids, D::Minus1)?.exp()?;
        let shares = chosen
            .broadcast_div(&chosen.sum_keepdim(D::Minus1)?)?
            .flatten_all()?
            .to_vec1::<f32>()?;
        let mut rows = vec![(Vec::new(), Vec::new()); EXPERTS];
        let mut output = x.zeros_like()?;
        for (pair, id) in ids.flatten_all()?.to_vec1::<u32>()?.into_iter().enumerate() {
            rows[id as usize].0.push((pair / TOP_K) as u32);
            rows[id as usize].1.push(shares[pair]);
        }
        for (expert, (tokens, shares)) in rows
            .into_iter()
            .enumerate()
            .filter(|(_, (tokens, _))| !tokens.is_empty())
        {
            let linear =
                |input: &Tensor, which: usize| input.matmul(&self.weights[which].get(expert)?.t()?);
            let tokens = Tensor::new(tokens, x.device())?;
            let shares = Tensor::new(shares, x.device())?.unsqueeze(1)?;
            let input = x.index_select(&tokens, 0)?;
            let result = linear(&(linear(&input, 0)?.silu()? * linear(&input, 1)?)?, 2)?;
            output = output.index_add(&tokens, &result.broadcast_mul(&shares)?, 0)?;
        }
        Ok(output)
    }
}

fn main() -> Result<()> {
    let random = |shape: &[usize], size: f32| Tensor::rand(-size, size, shape, &Device::Cpu);
    let weights = [
        random(&[EXPERTS, WIDTH, HIDDEN], 0.04)?,
        random(&[EXPERTS, WIDTH, HIDDEN], 0.04)?,
        random(&[EXPERTS, HIDDEN, WIDTH], 0.06)?,
    ];
    let block = Block {
        router: random(&[EXPERTS, HIDDEN], 0.04)?,
        weights,
    };
    let (experts, mut workspace) = (block.pack()?, Workspace::new());
    for (tokens, calls) in [(1, 41), (256, 5)] {
        let (mut ratios, mut worst) = (Vec::new(), 0f64);
        for _ in 0..calls {
            let (x, start) = (random(&[tokens, HIDDEN], 1.7)?, Instant::now());
            let (expected, middle) = (block.with_candle(&x)?, Instant::now());
            let found = block.with_moe_kernels(&experts, &mut workspace, &x)?;
            ratios.push((middle - start).div_duration_f64(middle.elapsed()));
            let norm = |tensor: &Tensor| {
                tensor
                    .to_dtype(DType::F64)?
                    .sqr()?
                    .sum_all()?
                    .sqrt()?
                    .to_scalar::<f64>()
            };
            let error = norm(&(found - &expected)?)? / norm(&expected)?;
            if error.is_nan() || error > 5e-3 {
                return Err(format!("error {error} is over the budget").into());
            }
            worst = worst.max(error);
        }
        ratios.sort_by(f64::total_cmp);
        println!(
            "{tokens:>3} tokens: {:.1} times as fast as candle's loop, error at most {worst:.1e}",
            ratios[calls / 2]
        );
    }
    Ok(())
}
