//! The fuzz targets on seeded inputs. An input that breaks one is shrunk, and printed.

use moe_kernels::testing::fuzz::{self, Target};
use proptest::{collection::vec, prelude::any, test_runner::TestRunner};
use std::cell::Cell;

fn run(target: Target) {
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(crate::seeded(400)).run(&vec(any::<u8>(), 0..48), |input| {
        accepted.set(accepted.get() + usize::from(target(&input)));
        Ok(())
    });
    outcome.unwrap();
    let accepted = accepted.get();
    assert!(
        (4..396).contains(&accepted),
        "{accepted} inputs were accepted, so one side goes untested"
    );
}

#[test]
fn config() {
    run(fuzz::config);
}

#[test]
fn tensors() {
    run(fuzz::tensors);
}

#[test]
fn cache() {
    run(fuzz::cache);
}

#[test]
fn forward() {
    run(fuzz::forward);
}

#[test]
fn gguf() {
    run(fuzz::gguf);
}
