//! The host's environment.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Command;

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Adds the last entry of a list with colons.
pub fn append(host: &mut Command, name: &str, entry: &OsStr) {
    set_list(host, name, variable(name).into_iter().chain([entry.into()]));
}

/// Adds the first entry of such a list.
pub fn prepend(host: &mut Command, name: &str, entry: &OsStr) {
    set_list(host, name, [entry.into()].into_iter().chain(variable(name)));
}

fn set_list(host: &mut Command, name: &str, entries: impl Iterator<Item = OsString>) {
    host.env(name, Vec::from_iter(entries).join(OsStr::new(":")));
}
