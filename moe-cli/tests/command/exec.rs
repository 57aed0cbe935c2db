//! `moe exec` around programs that are no llama.cpp. `moe-ggml/tests` runs it around one.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

const MOE: &str = env!("CARGO_BIN_EXE_moe");
const PLUGIN: &str = "libmoe_ggml.so";

/// The command around a shell script, with a file that stands in for the plug-in.
fn around(script: &str) -> Command {
    let mut command = Command::new(MOE);
    command
        .args(["exec", "sh", "-c", script])
        .env("MOE_GGML_PLUGIN", c_library())
        .env_remove("LD_PRELOAD")
        .env_remove("GGML_BACKEND_PATH");
    command
}

/// Any program can preload it.
fn c_library() -> String {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let path = maps.split_whitespace().find(|it| it.contains("/libc.so"));
    path.unwrap().to_owned()
}

fn text(done: &Output) -> [String; 2] {
    [&done.stdout, &done.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned())
}

#[test]
fn arguments_output_and_status_are_the_commands_own() {
    let mut command = around(r#"printf '%s|' "$@"; exit 7"#);
    let arguments = ["sh", "-h", "--print-plugin", "--", "a b", ""];
    let done = command.args(arguments).output().unwrap();
    let [printed, said] = text(&done);
    assert_eq!(done.status.code(), Some(7));
    assert_eq!(printed, "-h|--print-plugin|--|a b||");
    assert!(said.contains("never loaded the plug-in"), "{said}");
}

#[test]
fn a_signal_reaches_the_command() {
    let mut command = around("trap 'exit 3' TERM; echo ready; while :; do sleep 0.01; done");
    let mut host = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(host.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    let kill = format!("kill {}", host.id());
    Command::new("sh").args(["-c", &kill]).status().unwrap();
    assert_eq!(host.wait().unwrap().code(), Some(3));
}

/// Rust's programs ignore SIGPIPE, which a command must not inherit.
#[test]
fn death_by_a_signal_is_seen_as_such() {
    for (name, number) in [("TERM", 15), ("PIPE", 13)] {
        let done = around(&format!("kill -{name} $$")).output().unwrap();
        assert_eq!(done.status.signal(), Some(number));
    }
}

/// `moe exec`, in a shell that has first run `setup`.
fn after(setup: &str, script: &str) -> Output {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!(r#"{setup}; exec "$0" exec sh -c "$1""#),
        MOE,
        script,
    ]);
    shell.env("MOE_GGML_PLUGIN", c_library()).output().unwrap()
}

#[test]
fn an_ignored_sigpipe_stays_ignored() {
    let done = after("trap '' PIPE", "kill -PIPE $$; exit 5");
    assert_eq!(done.status.code(), Some(5));
}

#[test]
fn the_command_has_no_child_that_it_did_not_start() {
    // The only child is the one that looks.
    let script = r#"grep -ls "^PPid:.$$\$" /proc/[0-9]*/status; exit"#;
    let [printed, _] = text(&around(script).output().unwrap());
    assert!(printed.lines().count() <= 1, "{printed}");
}

/// Tells the watcher what the plug-in would.
const LOAD: &str = r#"python3 -c "import os, socket
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'', '\0' + os.environ['MOE_EXEC_SOCKET'])""#;

#[test]
fn there_is_one_warning_and_only_if_no_descendant_loads_the_plugin() {
    let warnings = |script: &str| {
        let done = around(script).env("LOAD", LOAD).output().unwrap();
        let [_, said] = text(&done);
        assert_eq!(
            said.lines().count(),
            said.matches("as stock").count(),
            "{said}"
        );
        said.lines().count()
    };
    for (inner, expected) in [("$LOAD", 0), ("true", 1)] {
        assert_eq!(
            warnings(&format!(r#"'{MOE}' exec sh -c "{inner}""#)),
            expected
        );
        assert_eq!(
            warnings(&format!(r#"(sleep 0.2; sh -c "{inner}") &"#)),
            expected
        );
    }
}

#[test]
fn a_command_that_cannot_run_has_a_shells_status() {
    for (program, status) in [("no-such-program", 127), ("/dev/null", 126)] {
        let mut command = Command::new(MOE);
        command.env("MOE_GGML_PLUGIN", c_library());
        let done = command.args(["exec", program]).output().unwrap();
        let [_, said] = text(&done);
        assert_eq!(done.status.code(), Some(status));
        assert!(said.contains(program) && !said.contains("never"), "{said}");
    }
}

#[test]
fn the_users_own_variables_are_kept() {
    let plugin = c_library();
    let mut command = around("echo $LD_PRELOAD $GGML_BACKEND_PATH");
    let [printed, _] = text(&command.output().unwrap());
    assert_eq!(printed, format!("{plugin} {plugin}\n"));

    command.env("LD_PRELOAD", "libm.so.6");
    command.env("GGML_BACKEND_PATH", "other.so");
    let [printed, said] = text(&command.output().unwrap());
    assert_eq!(printed, format!("libm.so.6:{plugin} other.so\n"));
    assert!(said.contains("GGML_BACKEND_PATH stays"), "{said}");
}

#[test]
fn the_plugin_is_found_where_it_is_installed_or_else_asked_for() {
    // A link is quicker than a copy, and needs the same file system.
    let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let prefix = &prefix.path().canonicalize().unwrap();
    let create = |folder: &Path| fs::create_dir_all(folder).unwrap();
    create(&prefix.join("bin"));
    fs::hard_link(MOE, prefix.join("bin/moe")).unwrap();
    let mut command = Command::new(prefix.join("bin/moe"));
    command.args(["exec", "--print-plugin"]);

    let done = command.env_remove("MOE_GGML_PLUGIN").output().unwrap();
    assert_eq!(done.status.code(), Some(1));
    assert!(text(&done)[1].contains("pip install ."));
    for folder in ["lib/moe-kernels", "bin"] {
        let plugin = prefix.join(folder).join(PLUGIN);
        create(&prefix.join(folder));
        fs::write(&plugin, "").unwrap();
        let [printed, _] = text(&command.output().unwrap());
        assert_eq!(printed, format!("{}\n", plugin.display()));
    }
    let done = command.env("MOE_GGML_PLUGIN", "gone.so").output().unwrap();
    assert!(text(&done)[1].contains("gone.so is no file"));
}
