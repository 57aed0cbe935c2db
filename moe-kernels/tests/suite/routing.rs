//! A whole layer's routing, as it is reported, counted and given.

use crate::*;
use moe_kernels::testing::reference::{self, sigmoid, wide};

fn layer_of(family: &str) -> (Generated, Layer) {
    let generated = Generated::small(family, "bf16");
    let folder = saved(&generated);
    let model = Model::open(folder.path()).unwrap();
    let layer = model
        .layer(1)
        .options(Options::new().isa(Isa::Portable))
        .load();
    (generated, layer.unwrap())
}

#[test]
fn reported_routing_is_the_oracles_and_gives_the_same_bits_back() {
    for family in testing::FAMILIES {
        let (generated, layer) = layer_of(family);
        let oracle = &generated.oracle;
        let (hidden, input_ids) = (Rng(5).normals(10 * 96), Vec::from_iter(0..10));
        let (mut ids, mut weights, mut counts) = ([9; 20], [9.0; 20], [100; 8]);
        let batch = LayerBatch::new(&hidden)
            .input_ids(&input_ids)
            .report_routing(&mut ids, &mut weights)
            .count_experts(&mut counts);
        let mut first = vec![f32::NAN; hidden.len()];
        layer
            .forward_batch(&mut Workspace::new(), batch, &mut first)
            .unwrap();
        assert_eq!(first, output(&layer), "{family}");

        let mut expected_counts = [100; 8];
        for (token, values) in hidden.chunks(96).enumerate() {
            let logits = oracle.router.times(&wide(values));
            let chosen = oracle
                .routing
                .route(&logits, oracle.table.get(token).map(Vec::as_slice));
            for (pair, (id, weight)) in (2 * token..).zip(chosen) {
                assert_eq!(ids[pair] as usize, id, "{family}");
                assert!((f64::from(weights[pair]) - weight).abs() < 1e-5, "{family}");
                expected_counts[id] += 1;
            }
        }
        assert_eq!(counts, expected_counts, "{family}");

        // Not even a hash layer needs token ids then.
        let mut again = vec![f32::NAN; hidden.len()];
        let batch = LayerBatch::new(&hidden).routing(&ids, &weights);
        layer
            .forward_batch(&mut Workspace::new(), batch, &mut again)
            .unwrap();
        assert_eq!(again, first, "{family}");
    }
}

#[test]
fn given_routing_replaces_the_routers_and_keeps_the_gated_shared_expert() {
    let (generated, layer) = layer_of("qwen2_moe");
    let oracle = &generated.oracle;
    let hidden = Rng(5).normals(3 * 96);
    let (ids, weights) = ([7, 7, -1, 0, -1, -1], [0.5, 2.0, 9.0, -1.5, 1.0, 1.0]);
    let (mut found, mut counts) = (vec![f32::NAN; hidden.len()], [0; 8]);
    let batch = LayerBatch::new(&hidden)
        .routing(&ids, &weights)
        .count_experts(&mut counts);
    layer
        .forward_batch(&mut Workspace::new(), batch, &mut found)
        .unwrap();
    assert_eq!(counts, [1, 0, 0, 0, 0, 0, 0, 2]);

    let run = |expert: &[_; 3], token: &[f64]| {
        reference::expert(expert.each_ref(), oracle.activation, token)
    };
    let routed = |id: usize, token: &[f64]| run(&oracle.experts[id], token);
    let mut expected = reference::mixture(&hidden, 96, &ids, &weights, routed);
    for (sums, token) in expected.chunks_mut(96).zip(hidden.chunks(96).map(wide)) {
        let gate = sigmoid(oracle.shared_gate.as_ref().unwrap().times(&token)[0]);
        for (sum, value) in sums
            .iter_mut()
            .zip(run(oracle.shared.as_ref().unwrap(), &token))
        {
            *sum += gate * value;
        }
    }
    assert!(Errors::of(&found, &expected, 96).worst < 1e-5);
}

#[test]
fn routing_follows_its_tokens_through_the_chunks_of_a_long_batch() {
    // With so many experts, a chunk of routing has under 1,100 tokens.
    let generated = Generated::new("mixtral", variant("bf16"), [4000, 2, 8, 8]);
    let layer = load(&saved(&generated)).unwrap();
    let hidden = Rng(5).normals(2500 * 8);
    let (mut ids, mut weights, mut counts) = (vec![-1; 5000], vec![0.0; 5000], vec![0; 4000]);
    let (mut first, mut again) = (hidden.clone(), hidden.clone());
    let workspace = &mut Workspace::new();
    let batch = LayerBatch::new(&hidden).report_routing(&mut ids, &mut weights);
    layer
        .forward_batch(workspace, batch.count_experts(&mut counts), &mut first)
        .unwrap();
    assert_eq!(counts.iter().sum::<u64>(), 5000);
    let oracle = &generated.oracle;
    let last = oracle
        .routing
        .route(&oracle.router.times(&wide(&hidden[2499 * 8..])), None);
    assert_eq!(ids[4998] as usize, last[0].0);
    let batch = LayerBatch::new(&hidden).routing(&ids, &weights);
    layer.forward_batch(workspace, batch, &mut again).unwrap();
    assert_eq!(first, again);
}

#[test]
fn routing_that_does_not_fit_is_refused_before_anything_is_written() {
    let (_, layer) = layer_of("mixtral");
    let hidden = [1f32; 96];
    let refuses = |batch: LayerBatch, words: &[&str]| {
        let mut output = [7f32; 96];
        assert_refused(
            layer.forward_batch(&mut Workspace::new(), batch, &mut output),
            words,
        );
        assert_eq!(output, [7.0; 96]);
    };
    let batch = || LayerBatch::new(&hidden);
    refuses(
        batch().routing(&[0], &[1.0; 2]),
        &["expert ids", "2 values", "1"],
    );
    refuses(
        batch().routing(&[0, 1], &[1.0; 3]),
        &["routing weights", "3"],
    );
    refuses(batch().routing(&[0, 8], &[1.0; 2]), &["-1 to 7", "8"]);
    refuses(batch().routing(&[-2, 0], &[1.0; 2]), &["-1 to 7", "-2"]);
    let (mut ids, mut weights, mut counts) = ([0; 2], [0.0; 1], [0; 7]);
    refuses(
        batch().report_routing(&mut ids, &mut weights),
        &["reported weights"],
    );
    refuses(
        batch().count_experts(&mut counts),
        &["expert counts", "8 values", "7"],
    );
}
