//! The packed-weight cache.

use crate::*;
use std::{fs, path::Path};

const FILE: &str = "_layer_1/_numa_0/experts.pack";

fn cached(model: &Path, cache: &Path, options: Options) -> (Vec<f32>, String) {
    let layer = Model::open(model)
        .unwrap()
        .layer(1)
        .options(options.cache(cache))
        .load()
        .unwrap();
    (output(&layer), layer.experts().cache_notes().join("\n"))
}

fn one_part() -> Options {
    Options::new().parts(1)
}

#[test]
fn a_bad_file_is_repacked_with_the_reason() {
    let model = saved(&Generated::small("deepseek_v3", "k2"));
    let cache = tempfile::tempdir().unwrap();
    let clean = cached(model.path(), cache.path(), one_part()).0;
    let path = cache.path().join(FILE);
    let good = fs::read(&path).unwrap();
    let flipped = |at: usize| [&good[..at], &[!good[at]], &good[at + 1..]].concat();
    for (bytes, why) in [
        (good[..good.len() - 1].to_vec(), "truncated"),
        (Vec::new(), "truncated"),
        (flipped(0), "not a file of packed weights"),
        (flipped(8), "version 253"),
        (flipped(45), "checksum"),
        (flipped(good.len() / 2), "checksum"),
    ] {
        fs::write(&path, bytes).unwrap();
        // What a kill during a write leaves.
        fs::write(path.with_extension("tmp"), &good[..500]).unwrap();
        let (found, notes) = cached(model.path(), cache.path(), one_part());
        assert!(found == clean && notes.contains(why), "{notes}");
        assert!(fs::read(&path).unwrap() == good && !path.with_extension("tmp").exists());
    }
}

#[test]
fn another_model_or_a_changed_weight_is_never_served() {
    let mut generated = Generated::small("qwen3_moe", "fp8");
    let cache = tempfile::tempdir().unwrap();
    cached(saved(&generated).path(), cache.path(), one_part());
    generated
        .tensors
        .get_mut("model.layers.1.mlp.experts.4.down_proj.weight")
        .unwrap()
        .bytes[3001] ^= 0x80;
    for (model, why) in [
        (saved(&generated), "other weights"),
        (
            saved(&Generated::small("qwen3_moe", "int8")),
            "another shape",
        ),
    ] {
        let (found, notes) = cached(model.path(), cache.path(), one_part());
        assert!(
            found
                == output(
                    &Model::open(model.path())
                        .unwrap()
                        .layer(1)
                        .options(one_part())
                        .load()
                        .unwrap()
                )
                && notes.contains(why),
            "{notes}"
        );
    }
}

#[test]
fn every_instruction_set_packs_the_same_bytes() {
    let model = saved(&Generated::small("qwen3_moe", "bf16"));
    let pack = |isa, quantize: Option<Quantize>| {
        let cache = tempfile::tempdir().unwrap();
        Model::open(model.path())
            .unwrap()
            .layer(1)
            .options(one_part().isa(isa).cache(cache.path()))
            .quantize(quantize)
            .load()
            .unwrap();
        fs::read(cache.path().join(FILE)).unwrap()
    };
    for quantize in [None, Some(Quantize::Int4)] {
        isas().for_each(|isa| {
            assert!(
                pack(isa, quantize) == pack(Isa::Portable, quantize),
                "{isa}"
            )
        });
    }
}

#[test]
fn writers_of_different_models_can_race() {
    let cache = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for format in ["bf16", "k2", "k2", "awq"] {
            scope.spawn(|| {
                let model = saved(&Generated::small("qwen3_moe", format));
                let options = one_part().threads(Threads::new(1).unwrap());
                let clean = cached(model.path(), cache.path(), options.clone()).0;
                (0..20).for_each(|_| {
                    assert_eq!(cached(model.path(), cache.path(), options.clone()).0, clean)
                });
            });
        }
    });
}

#[test]
fn a_disk_that_takes_no_file_is_reported_and_the_layer_still_runs() {
    let generated = Generated::small("qwen3_moe", "bf16");
    let cache = tempfile::tempdir().unwrap();
    let (model, path) = (saved(&generated), cache.path().join(FILE));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink("/dev/full", path.with_extension("tmp")).unwrap();
    for (cache, why) in [
        (cache.path(), "No space left"),
        (&model.path().join("config.json"), "Not a directory"),
    ] {
        let (found, notes) = cached(model.path(), cache, one_part());
        assert!(
            notes.contains("cache not saved")
                && notes.contains(why)
                && found.iter().all(|value| value.is_finite()),
            "{notes}"
        );
    }
    assert!(!path.exists());
}

#[test]
fn a_wait_for_the_lock_is_reported_once_and_ends_with_its_release() {
    thread_local!(static HELD: std::cell::Cell<Option<fs::File>> = const { std::cell::Cell::new(None) });
    let model = saved(&Generated::small("qwen3_moe", "k2"));
    let cache = tempfile::tempdir().unwrap();
    let path = cache.path().join(FILE);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let lock = fs::File::create(path.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    HELD.set(Some(lock));
    // A wait keeps asking whether to stop, which is the moment to let go.
    let release_once_warned = || {
        if warnings::any() {
            HELD.take();
        }
        false
    };
    let load = || cached(model.path(), cache.path(), one_part());
    let (_, warned) = warnings::of(|| host::interruptible(release_once_warned, load));
    assert!(
        warned.len() == 1 && warned[0].contains("waiting") && warned[0].contains("experts.lock")
    );
    assert!(path.exists());
}

#[test]
fn each_part_has_a_folder() {
    let model = saved(&Generated::small("qwen3_moe", "k2"));
    let cache = tempfile::tempdir().unwrap();
    let [first, second] =
        [(); 2].map(|()| cached(model.path(), cache.path(), Options::new().parts(2)));
    assert!(
        first.0 == second.0
            && second.1.matches("cache hit").count() == 2
            && second.1.contains("_layer_1/_numa_1/")
    );
}

/// A folder of `data` holds a tiny model, and what format version 1 made of it. Gives the notes of
/// two loads.
pub fn loads_from_version_1(name: &str) -> [String; 2] {
    let data = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data")
        .join(name);
    let cache = tempfile::tempdir().unwrap();
    fs::create_dir_all(cache.path().join(FILE).parent().unwrap()).unwrap();
    fs::copy(data.join(FILE), cache.path().join(FILE)).unwrap();
    let fresh = cached(&data, &cache.path().join("fresh"), one_part()).0;
    [(); 2].map(|()| {
        let (found, notes) = cached(&data, cache.path(), one_part());
        assert_eq!(found, fresh);
        notes
    })
}

#[test]
fn a_version_1_file_is_still_a_hit() {
    let notes = loads_from_version_1("cache-v1");
    assert!(
        notes.iter().all(|note| note.starts_with("cache hit")),
        "{notes:?}"
    );
}

/// A dense layer's folder is named after its key, which differs between the versions.
#[test]
fn a_version_1_file_of_a_dense_layer_is_still_a_hit() {
    let file = "_linear_453c67f5b98954b5/weights.pack";
    let (data, cache) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data"),
        tempfile::tempdir().unwrap(),
    );
    fs::create_dir_all(cache.path().join(file).parent().unwrap()).unwrap();
    fs::copy(
        data.join("cache-v1-dense").join(file),
        cache.path().join(file),
    )
    .unwrap();
    let weights = Vec::from_iter((0..32 * 32).map(|at| bf16::from_f32((at % 17 - 8) as f32 / 8.0)));
    let config = LinearConfig::new(32, 32).options(one_part().cache(cache.path()));
    let weight = Tensor::new(&weights, &[32, 32]).unwrap();
    let linear = config
        .check(&AnyFormat::new(), weight)
        .unwrap()
        .load()
        .unwrap();
    assert!(
        linear.cache_notes()[0].starts_with("cache hit"),
        "{:?}",
        linear.cache_notes()
    );

    let mut output = [0f32; 32];
    linear
        .forward(&mut Workspace::new(), &[1f32; 32], &mut output)
        .unwrap();
    for (found, row) in output.iter().zip(weights.chunks(32)) {
        assert!((found - row.iter().map(|it| it.to_f32()).sum::<f32>()).abs() < 1e-3);
    }
}

#[test]
fn a_version_1_file_with_padded_groups_is_migrated() {
    let [first, second] = loads_from_version_1("cache-v1-group-16");
    assert!(
        first.starts_with("cache migrated to version 2") && second.starts_with("cache hit"),
        "{first} {second}"
    );
}

#[test]
fn every_other_variant_is_written_as_version_2_and_is_a_hit_as_version_1() {
    let recorded = include_str!("../data/cache-v1-headers.txt").lines().skip(1);
    for line in recorded.filter(|line| !line.starts_with("k2-group-16")) {
        let [name, quantize, part, key, checksum] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line}")
        };
        let folder = saved(&Generated::new(
            "qwen3_moe",
            variant(name),
            [2, 1, 168, 136],
        ));
        let model = Model::open(folder.path()).unwrap();
        let notes = || {
            let layer = model
                .layer(1)
                .options(Options::new().parts(2).cache(folder.path()));
            let layer = layer.quantize(quantize.parse::<Quantize>().ok()).load();
            layer.unwrap().experts().cache_notes().to_vec()
        };
        notes();
        let path = folder
            .path()
            .join(format!("_layer_1/_numa_{part}/experts.pack"));
        let mut file = fs::read(&path).unwrap();
        assert_eq!(file[8], 2, "{line}");
        // With the header that version 1 gave it, the checksum holds only if every packed byte is the same.
        for (at, word) in [(8, "1"), (16, key), (56, checksum)] {
            file[at..at + 8].copy_from_slice(&u64::from_str_radix(word, 16).unwrap().to_le_bytes());
        }
        fs::write(&path, &file).unwrap();
        assert!(
            notes().iter().all(|note| note.starts_with("cache hit")),
            "{line}"
        );
        assert!(fs::read(&path).unwrap() == file, "{line}");
    }
}
