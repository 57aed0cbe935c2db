//! Known bytes with known values, refusals by name, and quantizing.

use crate::*;
use moe_kernels::testing::sample::{Draw, Owned};
use moe_kernels::testing::variants;
use serde_json::json;

/// The weights of a projection, `[input][output]`, as the exact kernel reads them.
fn read_back(projection: Projection, [outputs, inputs]: [usize; 2]) -> Result<Vec<f32>> {
    let config = LinearConfig::new(inputs, outputs).options(Options::new().isa(Isa::Portable));
    let linear = config.check(&AnyFormat::new(), projection)?.load()?;
    let identity = Vec::from_iter((0..inputs * inputs).map(|at| f32::from(at % (inputs + 1) == 0)));
    let mut weights = vec![f32::NAN; inputs * outputs];
    linear.forward(&mut Workspace::new(), &identity, &mut weights)?;
    Ok(weights)
}

fn tensor<'a, T: Element>(values: &'a [T], shape: &[usize]) -> Tensor<'a> {
    Tensor::new(values, shape).unwrap()
}

#[test]
fn words_written_by_the_formats_own_tools() {
    let half = [0.5f32; 8];
    let awq = Projection::new(tensor(&[0x7654_3210u32, 0xfedc_ba98], &[2, 1]))
        .zeros(tensor(&[0x8888_8821u32], &[1, 1]));
    let expected = [
        -0.5, -2.0, -0.5, -1.5, -3.0, -1.0, -2.5, -0.5, 3.5, 2.0, 3.5, 2.5, 1.0, 3.0, 1.5, 3.5,
    ];
    assert_eq!(
        read_back(
            awq.scales(tensor(&half, &[1, 8])).packing(Packing::AwqGemm),
            [8, 2]
        )
        .unwrap(),
        expected
    );

    let word = [0xfba9_8710u32; 2];
    let symmetric = [-4.0, -3.5, -0.5, 0.0, 0.5, 1.0, 1.5, 3.5];
    let one = Projection::new(tensor(&word[..1], &[1, 1])).scales(tensor(&half[..1], &[1, 1]));
    assert_eq!(read_back(one.clone(), [1, 8]).unwrap(), symmetric);
    assert_eq!(
        read_back(
            one.clone()
                .zeros(tensor(&[0x7777_7777u32], &[1, 1]))
                .packing(Packing::GptqV1),
            [1, 8]
        )
        .unwrap(),
        symmetric
    );
    assert_eq!(
        read_back(
            one.clone()
                .zeros(tensor(&[0x8888_8888u32], &[1, 1]))
                .packing(Packing::GptqV2),
            [1, 8]
        )
        .unwrap(),
        symmetric
    );
    assert_eq!(
        read_back(one.zeros(tensor(&[-3i8], &[1, 1])), [1, 8]).unwrap()[0],
        -2.5
    );
    let two = Projection::new(tensor(&word, &[2, 1]))
        .scales(tensor(&half[..2], &[2, 1]))
        .zeros(tensor(&[0x8888_88a5u32], &[1, 1]));
    assert_eq!(
        read_back(two, [2, 8]).unwrap()[..6],
        [-2.5, -5.0, -2.0, -4.5, 1.0, -1.5]
    );

    let mxfp4 = Projection::new(tensor(&[0x21u8, 0x73, 0xf8, 0x9c], &[1, 4]))
        .scales(tensor(&[0x7du8], &[1, 1]));
    assert_eq!(
        read_back(mxfp4, [1, 8]).unwrap(),
        [0.125, 0.25, 0.375, 1.5, 0.0, -1.5, -0.5, -0.125]
    );
    let fp8 = Projection::new(
        Tensor::from_bytes(
            &[0x01, 0x07, 0x08, 0x38, 0x3c, 0x7e, 0x80, 0xc4],
            Dtype::F8E4M3,
            &[1, 8],
        )
        .unwrap(),
    );
    assert_eq!(
        read_back(fp8.scales(tensor(&[512f32], &[])), [1, 8]).unwrap(),
        [1.0, 7.0, 8.0, 512.0, 768.0, 229376.0, 0.0, -1536.0]
    );
}

#[test]
fn every_mxfp4_scale_byte() {
    let (codes, scales) = ([0x22u8; 256 * 16], Vec::from_iter(0..=255u8));
    let rows = |count: usize| {
        Projection::new(tensor(&codes[..16 * count], &[count, 16]))
            .scales(tensor(&scales[..count], &[count, 1]).named("s"))
    };
    assert_eq!(
        read_back(rows(255), [255, 32]).unwrap()[..255],
        Vec::from_iter((0..255).map(|byte| 2f64.powi(byte - 127) as f32))
    );
    assert_refused(
        read_back(rows(256), [256, 32]),
        &["s: expected finite scales", "0xff"],
    );
}

fn e4m3_tensor<'a>(bytes: &'a [u8], shape: &[usize]) -> Tensor<'a> {
    Tensor::from_bytes(bytes, Dtype::F8E4M3, shape).unwrap()
}

#[test]
fn known_bytes_of_nvfp4_mxfp8_w4afp8_and_8_bit_gptq() {
    let nvfp4 =
        Projection::new(tensor(&[0x21u8, 0xf7], &[1, 2])).scales(e4m3_tensor(&[0x3c], &[1, 1]));
    let (quarter, four) = (tensor(&[0.25f32], &[]), tensor(&[4f32], &[1]));
    for scaled in [
        nvfp4.clone().global_scale(quarter.clone()),
        nvfp4.clone().global_divisor(four.clone()),
    ] {
        assert_eq!(
            read_back(scaled, [1, 4]).unwrap(),
            [0.1875, 0.375, 2.25, -2.25]
        );
    }
    assert_refused(
        read_back(nvfp4.clone(), [1, 4]),
        &["global scale", "neither"],
    );
    let by_zero = nvfp4.clone().global_divisor(tensor(&[0f32], &[]));
    assert_refused(read_back(by_zero, [1, 4]), &["finite global scale"]);
    let both = nvfp4.global_scale(quarter).global_divisor(four);
    assert_refused(read_back(both, [1, 4]), &["global scale", "both"]);

    let mxfp8 = Projection::new(e4m3_tensor(&[0xc4; 64], &[1, 64]))
        .scales(tensor(&[0x7du8, 0x80], &[1, 2]));
    assert_eq!(read_back(mxfp8, [1, 64]).unwrap()[31..33], [-0.75, -6.0]);

    let half = tensor(&[0.5f32], &[1, 1]);
    let signed = Projection::new(tensor(&[0xf1u8, 0x87], &[1, 2]))
        .scales(half.clone())
        .packing(Packing::Signed);
    assert_eq!(read_back(signed, [1, 4]).unwrap(), [0.5, -0.5, 3.5, -4.0]);

    for (zeros, expected) in [
        (0x7f7f_7f7fu32, [-0.5, -64.0, 0.5, 63.5]),
        (0xfe, [-64.0, -127.5, -63.0, 0.0]),
    ] {
        let zeros = [zeros];
        let gptq = Projection::new(tensor(&[0xff81_007fu32; 2], &[2, 1]))
            .scales(half.clone())
            .zeros(tensor(&zeros, &[1, 1]))
            .packing(Packing::GptqV1);
        assert_eq!(read_back(gptq, [1, 8]).unwrap()[..4], expected);
    }
}

#[test]
fn every_nvfp4_scale_byte() {
    let read = |scales: &[u8]| {
        let codes = vec![0x22u8; 8 * scales.len()];
        let rows = Projection::new(tensor(&codes, &[scales.len(), 8]))
            .scales(e4m3_tensor(scales, &[scales.len(), 1]).named("s"))
            .global_scale(tensor(&[1f32], &[]));
        read_back(rows, [scales.len(), 16])
    };
    let expected = Vec::from_iter((0..127).map(testing::codes::e4m3));
    assert_eq!(read(&Vec::from_iter(0..127)).unwrap()[..127], expected);
    for bad in [0x7f, 0x80, 0xb8, 0xff] {
        assert_refused(
            read(&[0x38, bad]),
            &["s: expected finite scales without a sign"],
        );
    }
}

#[test]
fn nvfp4_keeps_its_width_and_a_global_scale_for_each_half() {
    let (codes, scales) = ([0x22u8; 256 * 64], [0x38u8; 256 * 8]);
    let matrix = |rows: usize, global| {
        Projection::new(tensor(&codes[..rows * 64], &[1, rows, 64]))
            .scales(e4m3_tensor(&scales[..rows * 8], &[1, rows, 8]))
            .global_divisor(global)
    };
    let both = matrix(256, tensor(&[128f32, 32.0], &[1, 2]));
    let weights = Weights::stacked(Mlp::halves(both, matrix(128, tensor(&[128f32], &[]))));
    let plan = Config::new(1, 1, 128, 128).plan().unwrap();
    let experts = plan
        .check(&AnyFormat::new(), &weights)
        .unwrap()
        .load()
        .unwrap();
    assert!(experts.weight_bytes() as f64 <= 1.06 * 3.0 * 128.0 * 128.0 * 4.5 / 8.0);
    let mut output = [0f32; 128];
    let batch = Batch::new(&[1f32; 128], &[0], &[1.0]);
    experts
        .forward(&mut Workspace::new(), batch, &mut output)
        .unwrap();
    // silu(1) · 4
    assert!((output[0] - 2.924).abs() < 5e-3, "{}", output[0]);
}

#[test]
fn every_finite_16_bit_float() {
    for (dtype, value) in [
        (
            Dtype::BF16,
            (|bits| bf16::from_bits(bits).into()) as fn(u16) -> f32,
        ),
        (Dtype::F16, |bits| f16::from_bits(bits).into()),
    ] {
        let codes: Vec<u16> = (0..=u16::MAX)
            .map(|bits| if value(bits).is_finite() { bits } else { 0 })
            .collect();
        for codes in codes.chunks(256 * 64) {
            let weights = Projection::new(
                Tensor::from_bytes(bytemuck::cast_slice(codes), dtype, &[64, 256]).unwrap(),
            );
            assert_eq!(
                read_back(weights.orientation(Orientation::InputsFirst), [256, 64]).unwrap(),
                Vec::from_iter(codes.iter().map(|&bits| value(bits)))
            );
        }
    }
}

#[test]
fn what_is_not_read_is_refused_by_name() {
    let groups = |format: &str, bits: u32| json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": {"weights": {"num_bits": bits}}}});
    for (format, config, word) in [
        (
            "awq",
            json!({"quant_method": "awq", "version": "marlin"}),
            "marlin",
        ),
        (
            "awq",
            json!({"quant_method": "awq", "version": "gemv_fast"}),
            "gemv_fast",
        ),
        (
            "awq",
            json!({"quant_method": "gptq", "checkpoint_format": "marlin"}),
            "marlin",
        ),
        ("awq", json!({"quant_method": "gptq", "bits": 2}), "2-bit"),
        (
            "awq",
            json!({"quant_method": "awq", "bits": 4, "group_size": 32}),
            "group size 32",
        ),
        ("awq", json!(null), "quantization_config"),
        ("k2", groups("pack-quantized", 3), "3-bit"),
        ("k2", groups("marlin-24", 4), "marlin-24"),
        (
            "k2",
            json!({"quant_method": "bitsandbytes"}),
            "bitsandbytes",
        ),
        ("fp8", json!({"quant_method": "fp8", "fmt": "e5m2"}), "e5m2"),
        (
            "fp8",
            json!({"quant_method": "fp8", "weight_block_size": [32, 32]}),
            "blocks of [32, 32]",
        ),
    ] {
        let mut generated = Generated::small("qwen3_moe", format);
        generated.config["quantization_config"] = config;
        assert_refused(load(&saved(&generated)), &[word]);
    }
    let short_row = Projection::new(tensor(&[0i32], &[1, 1])).scales(tensor(&[1f32], &[1, 1]));
    assert_refused(read_back(short_row, [1, 4]), &["fits both 4 and 8"]);
    let fp8 = |dtype| {
        Projection::new(Tensor::from_bytes(&[0; 128], dtype, &[2, 64]).unwrap())
            .scales(tensor(&[127u8; 4], &[2, 2]))
    };
    assert_refused(read_back(fp8(Dtype::F8E5M2), [2, 64]), &["e5m2"]);
}

#[test]
fn nan_in_weights_scales_and_routers_names_the_tensor() {
    for (format, name, bytes) in [
        ("fp8", "experts.3.up_proj.weight", &[0x7f][..]),
        ("fp8", "experts.3.down_proj.weight", &[0xff]),
        (
            "fp8",
            "experts.7.up_proj.weight_scale_inv",
            &f32::INFINITY.to_le_bytes(),
        ),
        ("mxfp8", "experts.3.up_proj.weight", &[0x7f]),
        ("nvfp4", "experts.3.up_proj.weight_scale", &[0x7f]),
        (
            "nvfp4",
            "experts.3.up_proj.weight_scale_2",
            &f32::NAN.to_le_bytes(),
        ),
        ("awq", "experts.0.down_proj.scales", &[0xff, 0x7f]),
        ("k2", "shared_experts.up_proj.weight_scale", &[0xc0, 0x7f]),
        ("bf16", "experts.1.gate_proj.weight", &[0x80, 0x7f]),
        ("bf16", "gate.weight", &[0xc0, 0x7f]),
        (
            "bf16",
            "gate.e_score_correction_bias",
            &f32::NAN.to_le_bytes(),
        ),
    ] {
        let mut generated = Generated::small("deepseek_v3", format);
        let name = format!("model.layers.1.mlp.{name}");
        generated
            .tensors
            .get_mut(&name)
            .unwrap()
            .bytes
            .rchunks_mut(bytes.len())
            .next()
            .unwrap()
            .copy_from_slice(bytes);
        assert_refused(load(&saved(&generated)), &[&name, "finite"]);
    }
}

#[test]
fn quantizing_beats_round_to_nearest_and_reports_its_error() {
    for (format, quantize, half, group, most) in [
        ("bf16", Quantize::Int4, 8.0, 32, 0.25),
        ("fp8", Quantize::Int4, 8.0, 32, 0.25),
        ("mxfp8", Quantize::Int4, 8.0, 32, 0.25),
        ("nvfp4", Quantize::Int8, 128.0, 128, 0.015),
        ("f16", Quantize::Int8, 128.0, 128, 0.015),
    ] {
        let generated = Generated::new("qwen3_moe", variant(format), [4, 2, 640, 256]);
        let (folder, cache) = (saved(&generated), tempfile::tempdir().unwrap());
        let (mut error, mut total) = (0.0, 0.0);
        for group in generated
            .oracle
            .experts
            .iter()
            .flatten()
            .flat_map(|dense| dense.weights.chunks(group))
        {
            let scale = group
                .iter()
                .fold(0f32, |peak, weight| peak.max(weight.abs()))
                / (half - 0.5);
            error += group
                .iter()
                .map(|weight| {
                    f64::from(weight - (weight / scale).round().clamp(-half, half - 1.0) * scale)
                        .powi(2)
                })
                .sum::<f64>();
            total += group
                .iter()
                .map(|&weight| f64::from(weight).powi(2))
                .sum::<f64>();
        }
        let model = Model::open(folder.path()).unwrap();
        let [first, cached] = [(); 2].map(|()| {
            model
                .layer(1)
                .options(Options::new().parts(2).cache(cache.path()))
                .quantize(quantize)
                .load()
                .unwrap()
        });
        let reported = first.experts().weight_error().unwrap();
        let found = errors(&generated, &first).whole;
        // Each of an expert's three matrices adds the weights' error, and SiLU a little more.
        assert!(
            (1.5..2.3).contains(&(found / reported)),
            "{format}: {reported} {found}"
        );
        assert!(
            reported < 0.95 * (error / total).sqrt() && found < most,
            "{format}: {reported} {found}"
        );
        assert_eq!(
            (cached.experts().weight_error(), output(&cached)),
            (Some(reported), output(&first))
        );
        assert!(
            cached
                .experts()
                .cache_notes()
                .iter()
                .all(|note| note.starts_with("cache hit"))
        );
    }
    let folder = saved(&Generated::small("qwen3_moe", "k2"));
    assert_refused(
        Model::open(folder.path())
            .unwrap()
            .layer(1)
            .quantize(Quantize::Int8)
            .load(),
        &["weight_packed", "to quantize"],
    );
}

#[test]
fn quantizing_keeps_zeros() {
    let mut generated = Generated::small("mixtral", "bf16");
    generated
        .tensors
        .iter_mut()
        .filter(|(name, _)| name.contains("w2"))
        .for_each(|(_, Owned { bytes, .. })| bytes.fill(0));
    let folder = saved(&generated);
    assert_eq!(
        output(
            &Model::open(folder.path())
                .unwrap()
                .layer(1)
                .quantize(Quantize::Int4)
                .load()
                .unwrap()
        ),
        [0.0; 960]
    );
}

#[test]
fn a_bad_scale_of_any_type_is_refused_before_anything_is_packed() {
    let mut generated = Generated::small("qwen3_moe", "k2");
    let name = "model.layers.1.mlp.experts.7.down_proj.weight_scale";
    let shape = generated.tensors[name].shape.clone();
    for (dtype, bad) in [
        (Dtype::BF16, &bf16::NEG_INFINITY.to_le_bytes()[..]),
        (Dtype::F16, &f16::NAN.to_le_bytes()),
        (Dtype::F32, &(-f32::NAN).to_le_bytes()),
        (Dtype::F64, &1e39f64.to_le_bytes()),
    ] {
        let bytes = [&vec![0; (shape[0] * shape[1] - 1) * dtype.size()], bad].concat();
        generated.tensors.insert(
            name.into(),
            Owned {
                dtype,
                shape: shape.clone(),
                bytes,
            },
        );
        let folder = saved(&generated);
        let model = Model::open(folder.path()).unwrap();
        let outcome = model
            .layer(1)
            .check()
            .unwrap()
            .load_with(&|_| panic!("packing began"));
        assert_refused(outcome, &[name, "finite scales"]);
    }
}

#[test]
fn codes_with_any_strides_give_the_same_bits() {
    let mut rng = Rng(4);
    for variant in variants().into_iter().flat_map(|variant| [variant; 4]) {
        let shape = [8 * (1 + rng.below(9)), 8 * (1 + rng.below(12))];
        let sample = (variant.make)(&mut Draw::new(5), shape);
        let Owned {
            dtype,
            shape: stored,
            bytes,
        } = &sample.tensors[0].1;
        let (size, step, gap) = (dtype.size(), 1 + rng.below(3), rng.below(4));
        let strides = if rng.below(2) == 0 {
            [step * stored[1] + gap, step]
        } else {
            [step, step * stored[0] + gap]
        };
        let place = |at: usize| (at / stored[1] * strides[0] + at % stored[1] * strides[1]) * size;
        let mut spread = vec![0xff; place(stored[0] * stored[1] - 1) + size];
        for (at, element) in bytes.chunks(size).enumerate() {
            spread[place(at)..][..size].copy_from_slice(element);
        }
        let codes = Tensor::strided(&spread, *dtype, stored, &strides).unwrap();
        let [plain, strided] = [sample.projection(), sample.projection_of(codes)]
            .map(|it| read_back(it, shape).unwrap());
        assert!(
            plain == strided,
            "{} {shape:?} with strides {strides:?}",
            variant.name
        );
    }
}

/// Rows and columns of padding are stored as zero bytes, which stand for -128 here.
#[test]
fn offset_int8_with_one_scale_and_a_ragged_width() {
    let ones =
        Projection::new(tensor(&[0x81u8; 40 * 40], &[40, 40])).scales(tensor(&[0.025f32], &[1]));
    let ones = ones.packing(Packing::CompressedTensors);
    let weights =
        Weights::per_expert(|_| Ok(Mlp::separate(ones.clone(), ones.clone(), ones.clone())));
    let checked = Config::new(1, 1, 40, 40)
        .plan()
        .unwrap()
        .check(&AnyFormat::new(), &weights);
    let mut output = [0f32; 40];
    let batch = Batch::new(&[-1f32; 40], &[0], &[1.0]);
    checked
        .unwrap()
        .load()
        .unwrap()
        .forward(&mut Workspace::new(), batch, &mut output)
        .unwrap();
    // silu(-1) · -1
    assert!(
        output.iter().all(|value| (value - 0.268_94).abs() < 1e-3),
        "{output:?}"
    );
}
