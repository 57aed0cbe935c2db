//! GGUF models, from files and from a hub.

use crate::mock::Hub;
use crate::{Case, RUN};
use moe_kernels::testing::gguf::{GgufFile, Value};
use moe_kernels::{GgmlType, Precision};
use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

const COMMIT: &str = "1111111111111111111111111111111111111111";

fn case() -> (Case, GgufFile) {
    let case = Case::new("qwen3_moe", "iq4_nl", 96);
    for file in ["config.json", "model.safetensors"] {
        fs::remove_file(case.folder.path().join(file)).unwrap();
    }
    let file = GgufFile::of(&case.generated, GgmlType::IQ4_NL);
    (case, file)
}

#[test]
fn a_file_is_inspected_and_run_and_a_damaged_one_is_refused() {
    let (case, file) = case();
    let path = case.folder.path().join("tiny.gguf");
    let run = RUN.replace(" . ", " tiny.gguf ");
    case.refuses(&run, "tiny.gguf: no such file");
    let endless = Value(
        9,
        [&8u32.to_le_bytes()[..], &(1u64 << 30).to_le_bytes()].concat(),
    );
    file.clone()
        .with("tokenizer.ggml.tokens", endless)
        .save(&path);
    // Holes make the file as long as its count of tokens needs.
    fs::File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_len(1 << 34)
        .unwrap();
    case.refuses(
        &run,
        "tiny.gguf: tokenizer.ggml.tokens: bytes in the header",
    );

    file.save(&path);
    case.refuses(&run.replace("io/out", "tiny.gguf"), "which is an input");
    let (code, said, _) = case.moe("inspect .", false);
    assert!(
        code == 0 && said.contains("qwen3moe") && said.contains("iq4_nl"),
        "{said}"
    );
    assert_eq!(
        case.moe(&format!("{run} --parts 2 --widen-codebooks"), false)
            .0,
        0
    );
    case.errors().within(Precision::Accurate).unwrap();
}

#[test]
fn a_type_that_does_not_fit_the_shape_is_not_benchmarked() {
    case()
        .0
        .refuses("bench --format Q4_K --shape gpt-oss-20b", "blocks of 256");
}

#[test]
fn a_hub_id_takes_a_quantization_and_then_works_offline() {
    let (case, file) = case();
    let hub = Hub::start();
    let parts = file.split("IQ4_NL/tiny-IQ4_NL").into_iter();
    let mut files = BTreeMap::from_iter(parts.map(|(name, part)| (name, part.bytes())));
    files.insert("tiny-Q8_0.gguf".into(), b"not fetched".into());
    hub.state().commits.insert(COMMIT.into(), files);
    hub.state().revisions.insert("main".into(), COMMIT.into());
    hub.state().lists_files = true;
    let run = |model: &str, offline: &str| {
        let _ = fs::remove_file(case.folder.path().join("io/out"));
        let done = Command::new(env!("CARGO_BIN_EXE_moe"))
            .args(RUN.replace(" . ", &format!(" {model} ")).split(' '))
            .current_dir(case.folder.path())
            .env_clear()
            .env("HOME", case.folder.path())
            .envs([
                ("HF_ENDPOINT", hub.endpoint.as_str()),
                ("HF_HUB_OFFLINE", offline),
            ])
            .envs([
                ("HF_HUB_ETAG_TIMEOUT", "600"),
                ("HF_HUB_DOWNLOAD_TIMEOUT", "600"),
            ])
            .output()
            .unwrap();
        match done.status.success() {
            true => Ok(case.errors().within(Precision::Accurate).unwrap()),
            false => Err(String::from_utf8(done.stderr).unwrap()),
        }
    };
    for model in ["owner/name", "owner/name:Q2_K"] {
        let said = run(model, "0").err().unwrap();
        assert!(
            said.contains("tiny-Q8_0.gguf") && said.contains("tiny-IQ4_NL"),
            "{said}"
        );
    }
    assert!(
        run("owner/name:iq4_nl", "1")
            .err()
            .unwrap()
            .contains("HF_HUB_OFFLINE")
    );
    run("owner/name:iq4_nl", "0").unwrap();
    assert!(
        hub.state()
            .requests
            .iter()
            .all(|it| !it.path.contains("Q8_0"))
    );
    run("owner/name:IQ4_NL", "1").unwrap();

    // A repository with one model needs no suffix, even beside a config.
    let mut state = hub.state();
    let files = state.commits.get_mut(COMMIT).unwrap();
    files.remove("tiny-Q8_0.gguf");
    files.insert("config.json".into(), b"{}".into());
    drop(state);
    run("owner/name", "0").unwrap();
}
