//! The files that the command writes, and headers that could take all its memory.

use crate::{Case, RUN};
use std::fs::{self, File, Permissions};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

#[test]
fn an_output_reaches_a_descriptor_and_the_link_to_that_stays() {
    let case = Case::new("mixtral", "bf16", 96);
    let folder = case.folder.path();
    assert_eq!(case.moe(RUN, true).0, 0);
    let expected = fs::read(folder.join("io/out")).unwrap();
    // A link of the test's own stands in for /dev/stdout.
    symlink("/dev/fd/1", folder.join("io/stdout")).unwrap();
    let named = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .open(folder.join("io/log"));
    for mut file in [named.unwrap(), tempfile::tempfile().unwrap()] {
        file.write_all(b"earlier").unwrap();
        let mut moe = Command::new(env!("CARGO_BIN_EXE_moe"));
        moe.args(RUN.replace("io/out", "io/stdout").split(' '))
            .current_dir(folder);
        assert!(
            moe.stdout(file.try_clone().unwrap())
                .output()
                .unwrap()
                .status
                .success()
        );
        let mut found = Vec::new();
        file.rewind().unwrap();
        file.read_to_end(&mut found).unwrap();
        assert!(found == [b"earlier", &expected[..]].concat());
        assert!(folder.join("io/stdout").is_symlink());
    }
}

#[test]
fn an_output_keeps_its_mode_and_any_link_to_it() {
    let case = Case::new("mixtral", "bf16", 96);
    let [link, file] = ["io/out", "io/private"].map(|name| case.folder.path().join(name));
    // The link leads nowhere at first.
    symlink("private", &link).unwrap();
    for mode in [0o600, 0o640] {
        assert_eq!(case.moe(RUN, true).0, 0);
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        assert_eq!(case.moe(RUN, true).0, 0);
        assert!(link.is_symlink() && file.metadata().unwrap().permissions().mode() & 0o777 == mode);
    }
}

#[test]
fn a_huge_string_in_a_header_or_an_index_is_an_error_and_in_metadata_does_no_harm() {
    let case = Case::new("mixtral", "bf16", 96);
    let weights = case.folder.path().join("model.safetensors");
    let save = |header: &[u8], data: &[u8]| {
        fs::write(
            &weights,
            [&(header.len() as u64).to_le_bytes(), header, data].concat(),
        )
        .unwrap()
    };
    let stored = fs::read(&weights).unwrap();
    let (header, data) =
        stored[8..].split_at(u64::from_le_bytes(*stored.first_chunk().unwrap()) as usize);
    let note = format!(
        r#"{{"__metadata__":{{"note":"{}"}},"#,
        r#"é\"\\"#.repeat(1 << 15)
    );
    save(&[note.as_bytes(), &header[1..]].concat(), data);
    assert_eq!(case.moe(RUN, false).0, 0);
    fs::remove_file(case.folder.path().join("io/out")).unwrap();

    // An error would quote each of these in six bytes.
    let huge = "\x7f".repeat(100 << 20);
    save(
        format!(r#"{{"x":{{"dtype":"F32","shape":"{huge}","data_offsets":[0,0]}}}}"#).as_bytes(),
        &[],
    );
    case.refuses("inspect .", "x: invalid type: string");
    fs::remove_file(&weights).unwrap();
    let index = weights.with_extension("safetensors.index.json");
    fs::write(index, format!(r#"{{"weight_map":"{huge}"}}"#)).unwrap();
    case.refuses("inspect .", "invalid type: string");
}
