//! Names the one condition under which the x86 modules are compiled.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(x86_kernels)");
    let x86 = env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64");
    if x86 && env::var_os("CARGO_FEATURE_NO_X86").is_none() {
        println!("cargo::rustc-cfg=x86_kernels");
    }
}
