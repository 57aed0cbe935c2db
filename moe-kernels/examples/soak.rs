//! `cargo xtask soak`: many small calls from several threads on shared layers, with loads and drops
//! in between.
//!
//! Every result must have the bits of a first one that was checked against f64, and resident memory
//! must stay flat.

use moe_kernels::testing::reference::Errors;
use moe_kernels::testing::{Generated, Rng, subjects};
use moe_kernels::*;
use std::sync::{Arc, RwLock};

const CALLERS: usize = 4;
const PHASES: usize = 10;
const BATCHES: [usize; 8] = [1, 1, 1, 2, 3, 6, 17, 40];
const WIDTH: usize = 96;

struct Served {
    model: Model,
    layer: RwLock<Arc<Layer>>,
    expected: [Vec<f32>; BATCHES.len()],
    _folder: tempfile::TempDir,
}

fn resident_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("Linux");
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix("VmRSS:")?
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()
        })
        .expect("VmRSS")
        / 1024.0
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let calls: usize = std::env::args()
        .nth(1)
        .map_or(Ok(1_000_000), |calls| calls.parse())?;
    let (hidden, mut served) = (Rng(1).normals(40 * WIDTH), Vec::new());
    let call = |layer: &Layer, workspace: &mut Workspace, tokens: usize| {
        let mut output = vec![f32::NAN; tokens * WIDTH];
        layer
            .forward(workspace, &hidden[..output.len()], &mut output)
            .expect("a valid call");
        output
    };
    for subject in subjects() {
        let generated = Generated::small("qwen2_moe", subject.name);
        let folder = tempfile::tempdir()?;
        generated.save(folder.path())?;
        let model = Model::open(folder.path())?;
        let layer = model.layer(1).load()?;
        let expected = BATCHES.map(|tokens| call(&layer, &mut Workspace::new(), tokens));
        for output in &expected {
            Errors::of(
                output,
                &generated.oracle.forward(&hidden[..output.len()]),
                WIDTH,
            )
            .within(Precision::Accurate)?;
        }
        served.push(Served {
            model,
            layer: RwLock::new(layer.into()),
            expected,
            _folder: folder,
        });
    }
    let caller = |seed: usize| {
        let (mut rng, mut workspace) = (Rng(seed as u64), Workspace::new());
        for _ in 0..calls.div_ceil(PHASES * CALLERS) {
            let one = &served[rng.below(served.len())];
            let batch = rng.below(BATCHES.len());
            if rng.below(500) == 0 {
                let threads = if rng.below(2) == 0 {
                    Threads::default()
                } else {
                    Threads::new(1 + rng.below(3)).expect("threads")
                };
                let layer = one
                    .model
                    .layer(1)
                    .options(Options::new().threads(threads))
                    .load()
                    .expect("a valid model");
                (*one.layer.write().expect("no panic"), workspace) =
                    (layer.into(), Workspace::new());
            }
            let layer = one.layer.read().expect("no panic").clone();
            assert!(
                call(&layer, &mut workspace, BATCHES[batch]) == one.expected[batch],
                "a result changed"
            );
        }
    };
    let mut resident = Vec::new();
    for phase in 0..PHASES {
        std::thread::scope(|scope| {
            (0..CALLERS).for_each(|index| _ = scope.spawn(move || caller(phase * CALLERS + index)))
        });
        resident.push(resident_mib());
        println!(
            "{:>9} calls, {:.1} MiB resident",
            calls * (phase + 1) / PHASES,
            resident[phase]
        );
    }
    match resident[PHASES - 1] - resident[1] {
        growth if growth > 4.0 => Err(format!("resident memory grew by {growth:.1} MiB").into()),
        _ => Ok(()),
    }
}
