//! An adapter for candle, built on moe-kernels' `host` module as our own plug-ins are. It runs on candle's own
//! tensors and threads, copies no weight, and is checked against the loop over experts that candle's models use.
//!
//!     cargo run --release --manifest-path examples/candle/Cargo.toml

use candle_core::{CpuStorage, D, DType, Device, Storage, Tensor};
use moe_bf16::host::{AnyLinear, Executor, ExpertSet, FloatSlice, FloatSliceMut, Guarantee, Work};
use moe_bf16::{Batch, Bf16, Config, LinearConfig, Mlp, Options, Threads, Weights, Workspace};
use moe_router::{Router, Rule};
use std::time::Instant;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

// The shape of Qwen3-30B-A3B, with half its experts: 1.1 GiB in f32, as candle has no BF16 product
// on CPUs.
const EXPERTS: usize = 64;
const TOP_K: usize = 8;
const HIDDEN: usize = 2048;
const WIDTH: usize = 768;

/// candle runs on rayon's global pool. A second pool would compete with it for the cores.
struct CandleThreads;

// SAFETY: rayon calls the closure once on each thread of the pool, with that thread's own index, and waits.
unsafe impl Executor for CandleThreads {
    fn count(&self) -> usize {
        rayon::current_num_threads()
    }

    fn broadcast(&self, workers: usize, work: &Work) {
        rayon::broadcast(|thread| (thread.index() < workers).then(|| work(thread.index())));
    }
}

/// The values of a contiguous tensor, whose type candle knows only at run time.
fn floats(storage: &Storage) -> Result<FloatSlice<'_>> {
    Ok(match storage {
        Storage::Cpu(CpuStorage::F32(values)) => FloatSlice::new(values),
        Storage::Cpu(CpuStorage::BF16(values)) => FloatSlice::new(values),
        Storage::Cpu(CpuStorage::F16(values)) => FloatSlice::new(values),
        _ => return Err("expected floats on the CPU".into()),
    })
}

/// A view of the same values as weights.
fn view<'a>(storage: &'a Storage, shape: &[usize]) -> Result<moe_bf16::Tensor<'a>> {
    let (dtype, bytes) = floats(storage)?.into_bytes();
    Ok(moe_bf16::Tensor::from_bytes(bytes, dtype, shape)?)
}

/// A MoE layer that borrows candle's weights.
struct Adapter<'a> {
    logits: AnyLinear<'a>,
    router: Router,
    experts: ExpertSet<'a>,
    workspace: Workspace,
}

impl<'a> Adapter<'a> {
    fn new(router: &'a Storage, [gate, up, down]: [&'a Storage; 3]) -> Result<Self> {
        let options = Options::new().threads(Threads::external(CandleThreads));
        // Rounded logits could choose other experts.
        let unrounded = options.clone().guarantee(Guarantee::Unrounded);
        let logits = LinearConfig::new(HIDDEN, EXPERTS).options(unrounded);
        let weights = Weights::stacked(Mlp::separate(
            view(gate, &[EXPERTS, WIDTH, HIDDEN])?,
            view(up, &[EXPERTS, WIDTH, HIDDEN])?,
            view(down, &[EXPERTS, HIDDEN, WIDTH])?,
        ));
        let plan = Config::new(EXPERTS, TOP_K, HIDDEN, WIDTH)
            .options(options)
            .plan()?;
        Ok(Self {
            logits: logits
                .in_place(&Bf16, view(router, &[EXPERTS, HIDDEN])?)?
                .into_host(),
            router: Rule::new(EXPERTS, TOP_K).renormalize(true).build()?,
            experts: plan.in_place(&Bf16, &weights)?.into_host(),
            workspace: Workspace::new(),
        })
    }

    fn forward(&mut self, x: &Tensor) -> Result<Tensor> {
        let (storage, _) = x.storage_and_layout();
        let (hidden, tokens) = (floats(&storage)?, x.dim(0)?);
        let mut logits = vec![0f32; tokens * EXPERTS];
        (self.logits).forward(&mut self.workspace, hidden, FloatSliceMut::new(&mut logits))?;
        let (mut ids, mut weights) = (vec![0; tokens * TOP_K], vec![0.0; tokens * TOP_K]);
        self.router.route(&logits, &mut ids, &mut weights)?;
        let mut output = vec![0f32; x.elem_count()];
        let batch = Batch::erased(hidden, &ids, &weights);
        (self.experts).forward(&mut self.workspace, batch, FloatSliceMut::new(&mut output))?;
        Ok(Tensor::from_vec(output, x.shape(), x.device())?.to_dtype(x.dtype())?)
    }
}

struct Layer {
    router: Tensor,
    /// Gate, up and down, each `[experts, outputs, inputs]`.
    weights: [Tensor; 3],
}

impl Layer {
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
    let layer = Layer {
        router: random(&[EXPERTS, HIDDEN], 0.04)?,
        weights,
    };
    // These locks keep candle from changing the weights while the adapter borrows them.
    let router = layer.router.storage_and_layout().0;
    let stacks = layer.weights.each_ref().map(|it| it.storage_and_layout().0);
    let mut adapter = Adapter::new(&router, stacks.each_ref().map(|it| &**it))?;
    for (tokens, calls) in [(1, 41), (256, 5)] {
        let (mut ratios, mut worst) = (Vec::new(), 0f64);
        for _ in 0..calls {
            let (x, start) = (random(&[tokens, HIDDEN], 1.7)?, Instant::now());
            let (expected, middle) = (layer.with_candle(&x)?, Instant::now());
            let found = adapter.forward(&x)?;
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
