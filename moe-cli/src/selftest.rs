//! `moe selftest`.

use anyhow::{Result, bail};
use moe_kernels::internal::{Target, choose};
use moe_kernels::selftest::all_subjects;
use moe_kernels::selftest::conformance::{self, Coverage, Outcome};
use std::io::Write;

pub fn selftest(out: &mut impl Write, required: &[String]) -> Result<()> {
    let required = required
        .iter()
        .map(|name| choose("target", name, &Target::NAMED))
        .collect::<Result<Vec<_>, _>>()?;
    let (mut passed, mut skipped, mut failed) = (0, 0, 0);
    for subject in all_subjects() {
        let mut lines = Vec::new();
        conformance::run(
            &subject,
            Coverage::Full,
            |table, method, target, outcome| {
                let (count, said) = match outcome {
                    Outcome::Passed(Some(error)) => (&mut passed, format!("ok, error {error:.1e}")),
                    Outcome::Passed(None) => (&mut passed, "ok".into()),
                    Outcome::Skipped(why) if !required.contains(&target) => {
                        (&mut skipped, format!("SKIPPED: {why}"))
                    }
                    Outcome::Skipped(why) => (&mut failed, format!("FAILED: required, but {why}")),
                    Outcome::Failed(why) => (&mut failed, format!("FAILED: {why}")),
                };
                *count += 1;
                lines.push(format!("{table:<10} {method:<13} {target:<12} {said}"));
            },
        );
        writeln!(out, "{}", lines.join("\n"))?;
    }
    writeln!(
        out,
        "{passed} kernels passed, {failed} failed, {skipped} skipped"
    )?;
    if failed > 0 {
        bail!("{failed} kernels failed");
    }
    Ok(())
}
