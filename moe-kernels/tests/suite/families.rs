//! Layers beyond the last, and those with more than a router around their experts.
//!
//! The Python tests compare each family with its own definition.

use crate::*;
use moe_kernels::testing::sample::Owned;
use serde_json::json;

fn renamed(generated: &Generated, from: &str, to: &str) -> Vec<(String, Owned)> {
    let tensors = generated.tensors.clone().into_iter();
    Vec::from_iter(tensors.map(|(name, tensor)| (name.replace(from, to), tensor)))
}

#[test]
fn multi_token_prediction_layers_follow_the_last_wherever_they_are_stored() {
    for (family, own, draft, index) in [
        ("deepseek_v3", "model.layers.1", "model.layers.2", 2),
        ("qwen3_next", "model.layers.1", "mtp.layers.1", 3),
        ("deepseek_v4", "layers.1", "mtp.0", 2),
    ] {
        let mut generated = Generated::small(family, "bf16");
        let other = Generated::small(family, "f16");
        generated.tensors.extend(renamed(&other, own, draft));
        let folder = saved(&generated);
        let model = Model::open(folder.path()).unwrap();
        assert_eq!((model.mtp_layers(), model.layer_count()), (vec![index], 2));
        for (layer, expected) in [(1, &generated), (index, &other)] {
            assert_accurate(
                errors(expected, &model.layer(layer).load().unwrap()),
                family,
            );
        }
        assert_refused(
            model.layer(4).load(),
            &["0 to 1", &format!("[{index}] for multi-token prediction")],
        );
    }
}

fn add(generated: &mut Generated, name: &str, shape: &[usize]) {
    let mut values = Rng(3).normals(shape.iter().product());
    let tensor = Owned::floats(Dtype::BF16, shape, &mut values);
    generated.tensors.insert(name.into(), tensor);
}

/// Kimi-K3, with experts of 96 values within a hidden size of 160.
fn latent() -> Generated {
    let mut generated = Generated::small("glm4_moe", "bf16");
    let wide = Generated::new("glm4_moe", variant("bf16"), [8, 2, 160, 64]);
    let outer = wide.tensors.into_iter();
    generated
        .tensors
        .extend(outer.filter(|(name, _)| !name.contains(".experts.")));
    for (name, shape) in [
        ("down_proj", &[96, 160][..]),
        ("up_proj", &[160, 96]),
        ("norm", &[96]),
    ] {
        let name = format!("model.layers.1.mlp.routed_expert_{name}.weight");
        add(&mut generated, &name, shape);
    }
    generated.config["model_type"] = json!("kimi_k3");
    generated.config["hidden_size"] = json!(160);
    generated.config["routed_expert_hidden_size"] = json!(96);
    generated.config["latent_moe_use_norm"] = json!(true);
    generated
}

fn gemma() -> Generated {
    let mut generated = Generated::small("qwen3_moe", "bf16");
    generated.tensors = renamed(&generated, "mlp.gate.", "router.proj.")
        .into_iter()
        .collect();
    generated.tensors = renamed(&generated, ".mlp.", ".").into_iter().collect();
    for (name, size) in [
        ("router.scale", 96),
        ("router.per_expert_scale", 8),
        ("pre_feedforward_layernorm_2.weight", 96),
    ] {
        add(&mut generated, &format!("model.layers.1.{name}"), &[size]);
    }
    generated.config["model_type"] = json!("gemma4_text");
    generated
}

#[test]
fn framed_layers_know_their_sizes_and_give_the_same_in_chunks_and_on_any_threads() {
    for generated in [latent(), gemma()] {
        let folder = saved(&generated);
        let model = Model::open(folder.path()).unwrap();
        let hidden = Rng(1).normals(3000 * model.hidden_size());
        let [whole, threaded, chunked] = [(64, 1), (64, 3), (1, 3)].map(|(mib, threads)| {
            let options = Options::new()
                .scratch_budget(mib << 20)
                .threads(Threads::new(threads).unwrap());
            let checked = model.layer(1).options(options).check().unwrap();
            let sizes = (checked.weight_bytes(), checked.scratch_bytes(3000));
            let layer = checked.load().unwrap();
            let (mut output, mut workspace) = (vec![f32::NAN; hidden.len()], Workspace::new());
            layer.forward(&mut workspace, &hidden, &mut output).unwrap();
            assert_eq!((layer.weight_bytes(), workspace.bytes()), sizes);
            output
        });
        assert!(whole == threaded);
        let whole = testing::reference::wide(&whole);
        assert_accurate(
            Errors::of(&chunked, &whole, model.hidden_size()),
            model.family(),
        );
    }
}

#[test]
fn the_shares_of_framed_layers_add_up() {
    let mut without_norm = latent();
    without_norm.config["latent_moe_use_norm"] = json!(false);
    without_norm
        .tensors
        .retain(|name, _| !name.contains("norm"));
    for generated in [without_norm, gemma()] {
        let folder = saved(&generated);
        let model = Model::open(folder.path()).unwrap();
        let layer = || model.layer(1).options(Options::new().isa(Isa::Portable));
        let half = |rank| Vec::from_iter((0..8).map(|at| (at / 4 == rank).then_some(at)));
        let builders = [
            layer(),
            layer().expert_map(&half(0)),
            layer().expert_map(&half(1)).without_shared(),
        ];
        let [whole, first, second] = builders.map(|it| output(&it.load().unwrap()));
        let sum = Vec::from_iter(first.iter().zip(second).map(|(a, b)| f64::from(a + b)));
        assert!(Errors::of(&whole, &sum, model.hidden_size()).worst < 1e-5);
    }
}

#[test]
fn a_norm_after_the_experts_needs_them_all_and_is_never_skipped() {
    let mut generated = latent();
    let folder = saved(&generated);
    let model = Model::open(folder.path()).unwrap();
    assert_eq!((model.hidden_size(), model.latent_size()), (160, Some(96)));
    let half = Vec::from_iter((0..8).map(|expert| (expert < 4).then_some(expert)));
    assert_refused(
        model.layer(1).expert_map(&half).load(),
        &["expert map", "norm"],
    );
    generated.config["latent_moe_use_norm"] = json!(false);
    assert_refused(
        load(&saved(&generated)),
        &["routed_expert_norm", "latent_moe_use_norm"],
    );
}
