//! `moe selftest`.

use crate::output::Output;
use anyhow::{Result, ensure};
use moe_kernels::backend::Target;
use moe_kernels::host::choose;
use moe_kernels::progress;
use moe_kernels::selftest::all_subjects;
use moe_kernels::selftest::conformance::{self, Coverage, Outcome};
use serde::Serialize;
use std::fmt::{self, Display};

#[derive(Serialize)]
struct Report {
    passed: usize,
    failed: usize,
    skipped: usize,
    kernels: Vec<Kernel>,
}

#[derive(Serialize)]
struct Kernel {
    format: &'static str,
    in_place: bool,
    method: String,
    target: String,
    verdict: Verdict,
    /// The error of a layer's output, against f64.
    error: Option<f64>,
    /// Why it has not passed.
    reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Passed,
    Skipped,
    Failed,
}

pub fn selftest(output: Output, required: &[String]) -> Result<()> {
    let required = required
        .iter()
        .map(|name| choose("target", name, &Target::NAMED))
        .collect::<Result<Vec<_>, _>>()?;
    let kernels = check_all(&required);
    let count = |verdict| kernels.iter().filter(|it| it.verdict == verdict).count();
    let report = Report {
        passed: count(Verdict::Passed),
        failed: count(Verdict::Failed),
        skipped: count(Verdict::Skipped),
        kernels,
    };
    output.print(&report)?;
    ensure!(report.failed == 0, "{} kernels failed", report.failed);
    Ok(())
}

fn check_all(required: &[Target]) -> Vec<Kernel> {
    let subjects = all_subjects();
    let entries = subjects.iter().flat_map(conformance::entries);
    let counts = entries.map(|(entry, _)| entry.table.kernels().len());
    let bar = progress::of_steps("checking", counts.sum());
    let mut kernels = Vec::new();
    for subject in &subjects {
        conformance::run(subject, Coverage::Full, |entry, method, target, outcome| {
            let (verdict, error, reason) = match outcome {
                Outcome::Passed(error) => (Verdict::Passed, error, None),
                Outcome::Skipped(why) if required.contains(&target) => {
                    (Verdict::Failed, None, Some(format!("required, but {why}")))
                }
                Outcome::Skipped(why) => (Verdict::Skipped, None, Some(why.into())),
                Outcome::Failed(why) => (Verdict::Failed, None, Some(why)),
            };
            kernels.push(Kernel {
                format: entry.table.name(),
                in_place: entry.is_in_place,
                method: method.to_string(),
                target: target.to_string(),
                verdict,
                error,
                reason,
            });
            bar.inc(1);
        });
    }
    kernels
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for kernel in &self.kernels {
            let form = if kernel.in_place {
                "in place"
            } else {
                "packed"
            };
            write!(
                f,
                "{:<10} {form:<8} {:<13} {:<12} ",
                kernel.format, kernel.method, kernel.target
            )?;
            let reason = kernel.reason.as_deref().unwrap_or_default();
            match (kernel.verdict, kernel.error) {
                (Verdict::Passed, Some(error)) => writeln!(f, "ok, error {error:.1e}")?,
                (Verdict::Passed, None) => writeln!(f, "ok")?,
                (Verdict::Skipped, _) => writeln!(f, "SKIPPED: {reason}")?,
                (Verdict::Failed, _) => writeln!(f, "FAILED: {reason}")?,
            }
        }
        let Self {
            passed,
            failed,
            skipped,
            ..
        } = self;
        writeln!(
            f,
            "{passed} kernels passed, {failed} failed, {skipped} skipped"
        )
    }
}
