//! Keeps the library loaded for good.

fn main() {
    // ggml closes a library whose backend it already has, and the CPU backend's tables point into ours.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
