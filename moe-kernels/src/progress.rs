//! Progress bars on stderr. They are drawn only on a terminal, and leave nothing behind.

pub use indicatif::ProgressBar;
use indicatif::{ProgressFinish, ProgressStyle};

/// For work on so many bytes.
pub fn of_bytes(what: &'static str, bytes: u64) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}";
    bar(what, bytes, template)
}

/// For work of so many steps.
pub fn of_steps(what: &'static str, steps: usize) -> ProgressBar {
    let bar = bar(what, steps as u64, "{msg} {wide_bar} {pos}/{len}");
    // The first step may be long, so the bar is shown before it.
    bar.tick();
    bar
}

fn bar(what: &'static str, length: u64, template: &str) -> ProgressBar {
    ProgressBar::new(length)
        .with_style(ProgressStyle::with_template(template).expect("a valid template"))
        .with_message(what)
        .with_finish(ProgressFinish::AndClear)
}
