//! Each backend works with the others compiled out, and an error names the feature of one that is.

use moe_kernels::testing::{Generated, Rng, all_subjects, reference::Errors, subjects};
use moe_kernels::*;

#[test]
fn the_backends_of_this_build_run() {
    assert!(!all_subjects().is_empty());
    for subject in subjects() {
        let generated = Generated::small("deepseek_v3", subject.name);
        let folder = tempfile::tempdir().unwrap();
        generated.save(folder.path()).unwrap();
        let layer = Model::open(folder.path()).unwrap().layer(1).load().unwrap();
        let hidden = Rng(1).normals(960);
        let mut output = [0f32; 960];
        layer
            .forward(&mut Workspace::new(), &hidden, &mut output)
            .unwrap();
        Errors::of(&output, &generated.oracle.forward(&hidden), 96)
            .within(Precision::Accurate)
            .unwrap();
    }
}

#[test]
fn the_others_are_named() {
    let view = |dtype: Dtype, shape: [usize; 2]| {
        Tensor::from_bytes(
            &[0; 4096][..shape[0] * shape[1] * dtype.size()],
            dtype,
            &shape,
        )
        .unwrap()
    };
    let scaled = |dtype, columns, scales| {
        Projection::new(view(dtype, [32, columns])).scales(view(scales, [32, 1]))
    };
    for (feature, projection) in [
        ("bf16", Projection::new(view(Dtype::BF16, [32, 32]))),
        ("fp8", scaled(Dtype::F8E4M3, 32, Dtype::F32)),
        (
            "awq",
            scaled(Dtype::I32, 4, Dtype::F16).zeros(view(Dtype::I32, [4, 1])),
        ),
        ("k2", scaled(Dtype::I32, 4, Dtype::BF16)),
        ("mxfp4", scaled(Dtype::U8, 16, Dtype::U8)),
        (
            "nvfp4",
            Projection::new(view(Dtype::U8, [32, 16]))
                .scales(view(Dtype::F8E4M3, [32, 2]))
                .global_scale(view(Dtype::F32, [1, 1])),
        ),
        ("int8", scaled(Dtype::I8, 32, Dtype::F32)),
        (
            "gguf",
            Tensor::from_ggml(&[0; 32 * 34], GgmlType::Q8_0, &[32, 32])
                .unwrap()
                .into(),
        ),
    ] {
        let weights = Weights::per_expert(|_| {
            Ok(Mlp::separate(
                projection.clone(),
                projection.clone(),
                projection.clone(),
            ))
        });
        match Config::new(1, 1, 32, 32)
            .plan()
            .unwrap()
            .check(&AnyFormat::new(), &weights)
        {
            Ok(checked) => assert_eq!(checked.formats(), [feature.replace("gguf", "q8_0")]),
            Err(error) => assert!(
                error.to_string().contains(&format!("`{feature}` feature"))
                    && all_subjects().iter().all(|it| it.name != feature)
            ),
        }
    }
}

#[cfg(feature = "gguf")]
#[test]
fn a_gguf_file_needs_no_other_backend() {
    let generated = Generated::small("qwen3_moe", "q4_0");
    let folder = tempfile::tempdir().unwrap();
    testing::gguf::GgufFile::of(&generated, GgmlType::Q4_0).save(&folder.path().join("model.gguf"));
    let layer = Model::open(folder.path()).unwrap().layer(1).load().unwrap();
    let hidden = Rng(1).normals(960);
    let mut output = [0f32; 960];
    layer
        .forward(&mut Workspace::new(), &hidden, &mut output)
        .unwrap();
    let errors = Errors::of(&output, &generated.oracle.forward(&hidden), 96);
    errors.within(Precision::Accurate).unwrap();
}
