//! Models by their hub id.

use crate::{Case, RUN};
use moe_kernels::Precision;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

#[test]
fn a_model_id_is_found_in_the_hub_cache() {
    let case = Case::new("mixtral", "bf16", 96);
    let repository = case.folder.path().join("hub/models--owner--name");
    ["refs", "snapshots/abc"]
        .iter()
        .for_each(|folder| fs::create_dir_all(repository.join(folder)).unwrap());
    fs::write(repository.join("refs/main"), "abc")
        .and_then(|()| case.generated.save(&repository.join("snapshots/abc")))
        .unwrap();
    case.refuses(&RUN.replace(" . ", " owner/other "), "HF_HUB_OFFLINE");
    assert_eq!(case.moe(&RUN.replace(" . ", " owner/name "), false).0, 0);
    case.errors().within(Precision::Accurate).unwrap();
}

#[test]
fn a_model_is_fetched_whole_or_not_at_all() {
    let case = Case::new("mixtral", "bf16", 96);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let served = case.folder.path().to_owned();
    // A hub that drops the connection in the middle of the first download of weights.
    std::thread::spawn(move || {
        let mut dropped = false;
        for mut stream in listener.incoming().flatten() {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let file = request[0]
                .split(' ')
                .nth(1)
                .unwrap()
                .rsplit('/')
                .next()
                .unwrap();
            let (status, body) =
                fs::read(served.join(file)).map_or((404, Vec::new()), |body| (200, body));
            let cut = file == "model.safetensors" && !std::mem::replace(&mut dropped, true);
            let head = format!(
                "HTTP/1.1 {status} X\r\nX-Repo-Commit: abc\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            let _ = stream
                .write_all(&[head.as_bytes(), &body[..body.len() >> u32::from(cut)]].concat());
        }
    });
    let snapshot = case
        .folder
        .path()
        .join("hub/models--owner--name/snapshots/abc");
    for (succeeds, says, files) in [
        (false, "cannot fetch", 1),
        (true, "fetching model.safetensors (", 2),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_moe"));
        command
            .args(RUN.replace(" . ", " owner/name ").split(' '))
            .current_dir(case.folder.path());
        let done = command
            .env_clear()
            .env("HF_HOME", ".")
            .env("HF_ENDPOINT", &endpoint)
            .output()
            .unwrap();
        assert!(
            done.status.success() == succeeds
                && String::from_utf8_lossy(&done.stderr).contains(says),
            "{done:?}"
        );
        assert_eq!(snapshot.read_dir().unwrap().count(), files);
    }
    case.errors().within(Precision::Accurate).unwrap();
}
