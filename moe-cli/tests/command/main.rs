//! The `moe` command, as a user runs it.

mod exec;
mod gguf;
mod hub;
mod io;
mod mock;
mod plan;
mod refusals;
mod results;
mod routing;

use moe_kernels::Dtype;
use moe_kernels::checkpoint::Shard;
use moe_kernels::testing::reference::Errors;
use moe_kernels::testing::sample::Owned;
use moe_kernels::testing::{Generated, Rng, files};
use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

const RUN: &str = "run . --layer 1 --input io/in --output io/out";

/// A model, with an input of five tokens in `io/`.
struct Case {
    folder: tempfile::TempDir,
    generated: Generated,
    hidden: Vec<f32>,
}

impl Case {
    fn new(family: &str, format: &str, width: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let generated = Generated::small(family, format);
        let mut hidden = Rng(1).normals(5 * width);
        let ids = Owned {
            shape: vec![5],
            ..Owned::packed(Dtype::I32, 32, [1, 5], |_, token| token as u32)
        };
        let input = BTreeMap::from([
            (
                "hidden_states".into(),
                Owned::floats(Dtype::BF16, &[5, width], &mut hidden),
            ),
            ("input_ids".into(), ids),
        ]);
        generated
            .save(folder.path())
            .and_then(|()| fs::create_dir(folder.path().join("io")))
            .unwrap();
        fs::write(folder.path().join("io/in"), files::safetensors(&input)).unwrap();
        Self {
            folder,
            generated,
            hidden,
        }
    }

    /// The exit code, stdout and stderr, without a hub and, unless `roomy`, with 1 GiB of address
    /// space.
    fn moe(&self, arguments: &str, roomy: bool) -> (i32, String, String) {
        self.moe_under(
            if roomy { "--core=0" } else { "--as=1073741824" },
            arguments,
        )
    }

    /// The same, under one option of `prlimit`.
    fn moe_under(&self, limit: &str, arguments: &str) -> (i32, String, String) {
        let done = Command::new("prlimit")
            .args([limit, env!("CARGO_BIN_EXE_moe")])
            .args(arguments.split_whitespace())
            .current_dir(self.folder.path())
            .env("HF_HUB_CACHE", "hub")
            .env("HF_HUB_OFFLINE", "1")
            .output()
            .unwrap();
        (
            done.status.code().unwrap(),
            String::from_utf8(done.stdout).unwrap(),
            String::from_utf8(done.stderr).unwrap(),
        )
    }

    /// The one report of a command that succeeds with `--json`.
    #[track_caller]
    fn json(&self, arguments: &str) -> serde_json::Value {
        let (code, printed, said) = self.moe(&format!("{arguments} --json"), true);
        assert_eq!(code, 0, "{said}");
        serde_json::from_str(&printed).unwrap()
    }

    fn errors(&self) -> Errors {
        let output = Shard::open(&self.folder.path().join("io/out"))
            .unwrap()
            .tensor("output")
            .unwrap();
        assert_eq!((output.dtype(), output.shape()), (Dtype::F32, &[5, 96][..]));
        Errors::of(
            &output.to_f32().unwrap(),
            &self.generated.oracle.forward(&self.hidden),
            96,
        )
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, cause: &str) {
        let (code, _, said) = self.moe(arguments, false);
        assert!(
            code == 1 && said.lines().last().unwrap().contains(cause) && !said.contains("panicked"),
            "{said}"
        );
        assert!(
            said.len() < 10_000 && !said.trim_end().replace('\n', "").contains(char::is_control),
            "{said:?}"
        );
        assert_eq!(
            fs::read_dir(self.folder.path().join("io")).unwrap().count(),
            1
        );
    }
}

/// The names of an object's fields, which are a promise, in sorted order.
fn fields(object: &serde_json::Value) -> String {
    let names = object.as_object().unwrap().keys().map(String::as_str);
    Vec::from_iter(names).join(" ")
}
