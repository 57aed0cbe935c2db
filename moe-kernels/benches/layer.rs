//! Criterion benchmarks of what `moe bench` leaves out: the router alone, and a whole layer beside
//! its routed experts.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use moe_kernels::testing::reference::{Errors, wide};
use moe_kernels::testing::{Generated, Rng, Routing, variant};
use moe_kernels::*;

/// DeepSeek-V3's rule.
fn grouped_top_k(criterion: &mut Criterion) {
    let (logits, bias) = (Rng(1).normals(512 * 256), Rng(2).normals(256));
    let router = Rule::new(256, 8)
        .scoring(Scoring::Sigmoid)
        .groups(8, 4)
        .bias(&bias)
        .renormalize(true)
        .scale(2.5)
        .build()
        .unwrap();
    let expected = Routing {
        scoring: Scoring::Sigmoid,
        bias,
        groups: [8, 4],
        ..Routing::new(8)
    }
    .route(&wide(&logits[..256]), None);
    for tokens in [1, 512] {
        let (mut ids, mut weights) = (vec![0; 8 * tokens], vec![0.0; 8 * tokens]);
        let mut route = || {
            router
                .route(&logits[..256 * tokens], &mut ids, &mut weights)
                .unwrap()
        };
        route();
        criterion.bench_function(&format!("grouped top-k/{tokens}"), |bencher| {
            bencher.iter(&mut route)
        });
        assert!(
            ids.iter()
                .zip(&expected)
                .all(|(&id, &(expected, _))| id as usize == expected)
        );
    }
}

/// Qwen3-Next's widths with 64 experts. The shared expert and the router add 10.4% to the FLOP of
/// the routed experts.
fn whole_layer(criterion: &mut Criterion) {
    let generated = Generated::new("qwen3_next", variant("bf16"), [64, 10, 2048, 512]);
    let folder = tempfile::tempdir().unwrap();
    generated.save(folder.path()).unwrap();
    let model = Model::open(folder.path()).unwrap();
    let hidden = Rng(1).normals(1024 * 2048);
    let mut rng = Rng(2);
    let mut workspace = Workspace::new();
    // Three copies of each make more than 1 GiB, so weights come from DRAM.
    let layers = [(); 3].map(|()| model.layer(1).load().unwrap());
    let routed = [(); 3].map(|()| model.layer(1).check_experts().unwrap().load().unwrap());
    for tokens in [1, 512] {
        let (mut output, mut turn) = (vec![0f32; tokens * 2048], 0);
        layers[0]
            .forward(&mut workspace, &hidden[..output.len()], &mut output)
            .unwrap();
        Errors::of(
            &output[..2048],
            &generated.oracle.forward(&hidden[..2048]),
            2048,
        )
        .within(Precision::Accurate)
        .unwrap();
        for whole in [false, true] {
            criterion.bench_function(
                &format!(
                    "{}/{tokens}",
                    if whole {
                        "whole layer"
                    } else {
                        "routed experts"
                    }
                ),
                |bencher| {
                    bencher.iter(|| {
                        turn += 1;
                        let hidden = &hidden[turn % 512 * 2048..][..output.len()];
                        let (ids, weights) = rng.routing(tokens, 64, 10);
                        match whole {
                            true => layers[turn % 3].forward(&mut workspace, hidden, &mut output),
                            false => routed[turn % 3].forward(
                                &mut workspace,
                                Batch::new(hidden, &ids, &weights),
                                &mut output,
                            ),
                        }
                    })
                },
            );
        }
    }
}

criterion_group! { name = all; config = Criterion::default().sample_size(20); targets = grouped_top_k, whole_layer }
criterion_main!(all);
