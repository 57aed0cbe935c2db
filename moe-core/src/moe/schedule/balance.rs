//! The plans for the shapes of `moe bench` keep up to 128 threads busy, on their weights rather than
//! on activations. This is a calculation, and times nothing.

use super::tests::with_schedule;
use super::*;
use crate::base::even_runs;
use crate::format::{K_TILE, Layout, N_TILE};
use crate::matmul::{DEFAULT_SCRATCH_BUDGET, Encoding, n_tile_cost};
use crate::moe::Batch;
use crate::moe::layout::{LayerLayout, SliceSize, WeightSize};
use crate::moe::scratch::Scratch;

/// Experts, experts a token, hidden size and width.
const SHAPES: [(&str, [usize; 4]); 6] = [
    ("qwen3-30b", [128, 8, 2048, 768]),
    ("deepseek-v3", [256, 8, 7168, 2048]),
    ("kimi-k2", [384, 8, 7168, 2048]),
    ("granite-1b", [32, 8, 1024, 512]),
    ("gpt-oss-20b", [32, 4, 2880, 2880]),
    ("glm-4.5-air", [128, 8, 4096, 1408]),
];
/// Bits in a code, and the columns and header bytes of a block: BF16, FP8 and int4.
const FORMATS: [[usize; 3]; 3] = [[16, 1 << 20, 0], [8, 128, 4], [4, 32, 32]];

fn layout(
    [experts, top_k, hidden, width]: [usize; 4],
    format: [usize; 3],
    has_tiles: bool,
) -> LayerLayout {
    let [bits, block_columns, header_bytes] = format;
    let size = |matrices: usize, columns: usize| WeightSize {
        matrices,
        n_tile_bytes: matrices
            * Layout::new(columns, block_columns, header_bytes, 64 * bits).n_tile_bytes(),
        k_tiles: columns / K_TILE,
    };
    let slice = SliceSize::new(width / N_TILE, size(2, hidden), size(1, width));
    let mut layout = LayerLayout {
        hidden,
        top_k,
        parts: 1,
        slots: (0..experts as u32).map(Some).collect(),
        experts: vec![vec![slice]; experts],
        encodings: [Encoding::Bf16.bit() | Encoding::I8x2.bit(); 4],
        most_k_tiles: hidden.max(width) / K_TILE,
        input_k_tiles: hidden / K_TILE,
        has_tiles,
        scratch_budget: DEFAULT_SCRATCH_BUDGET,
        ..Default::default()
    };
    layout.activation_bytes = layout.most_activation_bytes();
    layout
}

/// What the tasks of a phase add up to.
#[derive(Default)]
struct Totals {
    /// The size of the phase's matrices, each counted once.
    weight_bytes: usize,
    weights_read: usize,
    activations_read: usize,
    /// The mean cost of a thread's tasks, over the greatest.
    balance: f64,
    /// The balance by [`measured_time`], which the scheduler does not know.
    balance_in_time: f64,
}

/// The time for some bytes of weights, in no particular unit. On Zen 5, `moe bench` finds BF16 taking 1, 1.07, 1.75,
/// 2.7 and 11.7 times as long with 1, 4, 16, 32 and 128 tokens for each expert. This curve is within a seventh of that.
fn measured_time(bytes: usize, tokens: usize) -> usize {
    (bytes as f64 * (tokens as f64).hypot(11.0)) as usize
}

fn totals(schedule: &Schedule, plan: &GemmPlan, threads: usize) -> Totals {
    let mut totals = Totals::default();
    for same_expert in schedule.jobs.list().chunk_by(|a, b| a.expert == b.expert) {
        let (n_tiles, size) = plan.product.shape(same_expert[0].expert, 0).unwrap();
        totals.weight_bytes += n_tiles.len() * size.n_tile_bytes;
    }
    let (mut loads, mut times) = (Vec::new(), Vec::new());
    for tasks in plan.tasks.undisturbed(threads, 1) {
        let (mut load, mut time) = (0, 0);
        for task in tasks {
            let work = plan.job_of(&task);
            let (_, size) = plan.product.shape(work.job.expert, 0).unwrap();
            let mut k_splits_read = [0; MOST_K_SPLITS];
            for run in plan.runs(&work, &task) {
                let k_tiles = run.k_splits.k_tiles(size.k_tiles).len();
                let bytes =
                    run.n_tiles.len() * size.n_tile_bytes / size.matrices * k_tiles / size.k_tiles;
                load += n_tile_cost(bytes, work.job.tokens);
                time += measured_time(bytes, work.job.tokens);
                totals.weights_read += bytes;
                // Gate and up read the same activations, of 16 bits.
                k_splits_read[run.k_splits.taken.start] = 2 * work.job.tokens * k_tiles * K_TILE;
            }
            totals.activations_read += k_splits_read.iter().sum::<usize>();
        }
        loads.push(load);
        times.push(time);
    }
    [totals.balance, totals.balance_in_time] = [loads, times].map(|loads| {
        let mean = loads.iter().sum::<usize>() as f64 / threads as f64;
        mean / loads.into_iter().fold(1, usize::max) as f64
    });
    totals
}

/// The totals of each phase that multiplies, in the first chunk of a batch of `tokens`.
fn phases(
    layout: &LayerLayout,
    batch: &Batch,
    tokens: usize,
    threads: usize,
) -> Vec<(&'static str, Totals)> {
    let scratch = Scratch::of_experts(layout, tokens, threads);
    let chunk = even_runs(tokens, scratch.chunk).next().unwrap();
    let pending = vec![1; chunk.len()];
    let mut found = Vec::new();
    with_schedule(layout, batch, &pending, &scratch, |schedule, tables| {
        found.push((
            "gate and up",
            totals(schedule, &schedule.gate_and_up(tables), threads),
        ));
        for output_chunk in schedule.output_chunks() {
            found.push((
                "down",
                totals(schedule, &schedule.down(&output_chunk, tables), threads),
            ));
        }
    });
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selftest::Rng;

    /// Calls `check` with a description, the threads and the totals of each phase that multiplies.
    fn each_phase(
        tokens: usize,
        thread_counts: &[usize],
        mut check: impl FnMut(&dyn Fn() -> String, usize, Totals),
    ) {
        for (name, shape) in SHAPES {
            let [experts, top_k, ..] = shape;
            let (ids, weights) = Rng(tokens as u64).routing(tokens, experts, top_k);
            let batch = Batch::new::<half::bf16>(&[], &ids, &weights);
            // Only long jobs differ on tiles.
            for has_tiles in [false, true]
                .into_iter()
                .take(if tokens < 256 { 1 } else { 2 })
            {
                for format in FORMATS {
                    let layout = layout(shape, format, has_tiles);
                    for &threads in thread_counts {
                        for (product, totals) in phases(&layout, &batch, tokens, threads) {
                            let case = || {
                                format!(
                                    "{name}, {} bits, tiles: {has_tiles}, {tokens} tokens, {threads} threads, {product:?}",
                                    format[0]
                                )
                            };
                            check(&case, threads, totals);
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn threads_are_nine_tenths_busy_wherever_each_has_256_kib_of_weights() {
        let every_count = Vec::from_iter(1..=128);
        // Long batches have so many units that no count is special.
        let some_counts = [2, 7, 14, 32, 48, 56, 72, 96, 113, 127, 128];
        let mut failures = Vec::new();
        for tokens in [
            1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096,
        ] {
            let counts = if tokens <= 512 {
                &every_count[..]
            } else {
                &some_counts
            };
            each_phase(tokens, counts, |case, threads, totals| {
                // Stealing evens out what the scheduler's costs get wrong, if that is no more than a quarter.
                let Totals {
                    balance,
                    balance_in_time,
                    ..
                } = totals;
                if totals.weight_bytes >= threads * (256 << 10)
                    && (balance < 0.9 || balance_in_time < 0.75)
                {
                    failures.push(format!("{}: {balance:.3}, {balance_in_time:.3}", case()));
                }
            });
        }
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }

    #[test]
    fn tasks_of_512_tokens_read_fewer_bytes_of_activations_than_of_weights() {
        let mut failures = Vec::new();
        each_phase(512, &Vec::from_iter(1..=128), |case, _, totals| {
            if totals.activations_read >= totals.weights_read {
                let ratio = totals.activations_read as f64 / totals.weights_read as f64;
                failures.push(format!("{}: {ratio:.2}", case()));
            }
        });
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }

    #[test]
    fn one_token_gives_64_threads_work_in_both_products() {
        each_phase(1, &[64], |case, _, totals| {
            assert!(totals.balance > 0.6, "{}", case())
        });
    }
}
