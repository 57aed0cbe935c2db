//! The commands that describe things: `inspect`, `info` and `selftest`.

use anyhow::{Result, bail};
use moe_kernels::internal::{Machine, Selection, Size, Target, choose};
use moe_kernels::testing::conformance::{self, Outcome};
use moe_kernels::testing::subjects;
use moe_kernels::{Isa, Precision, Threads};
use std::io::Write;

pub fn inspect(out: &mut impl Write, name: &str) -> Result<()> {
    let model = crate::hub::open(name, None)?;
    let layers = model.moe_layers();
    let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    // A folder may hold only some of a model's layers.
    let Some(&layer) = layers.iter().find(|&&layer| model.layer(layer).files().is_ok()).or(layers.first()) else {
        bail!("{name}: no layer has experts");
    };
    let checked = model.layer(layer).check()?;
    let bytes = checked.experts().weight_bytes() as u64;
    writeln!(out, "family         {}", model.family())?;
    writeln!(out, "format         {}", checked.experts().formats().join(" and "))?;
    writeln!(
        out,
        "MoE layers     {} ({} of {})",
        runs.collect::<Vec<_>>().join(", "),
        layers.len(),
        model.layer_count()
    )?;
    writeln!(out, "experts        {}, of which a token uses {}", model.expert_count(), model.top_k())?;
    writeln!(out, "hidden size    {}", model.hidden_size())?;
    writeln!(out, "expert width   {}", model.expert_width())?;
    writeln!(out, "shared width   {}", model.shared_width())?;
    writeln!(out, "activation     {:?}", model.activation())?;
    writeln!(
        out,
        "memory         {} for layer {layer}; {} for all such layers",
        Size(bytes),
        Size(bytes.saturating_mul(layers.len() as u64))
    )?;
    let scratch = |tokens| Size(checked.scratch_bytes(tokens) as u64);
    Ok(writeln!(out, "scratch        {} for one token; at most {}", scratch(1), scratch(usize::MAX))?)
}

pub fn info(out: &mut impl Write) -> Result<()> {
    let (isa, machine) = (Isa::Auto.resolve()?, Machine::host());
    writeln!(out, "instruction set  {isa}")?;
    for (name, target) in &Target::NAMED[1..] {
        writeln!(out, "  {name:<14} {}", target.check().map_or_else(|why| format!("no: {why}"), |()| "yes".into()))?;
    }
    writeln!(out, "threads          {}", Threads::default().count())?;
    let nodes: Vec<_> = machine.nodes().iter().map(|node| format!("{} ({} CPUs)", node.id, node.cpus.len())).collect();
    writeln!(out, "NUMA nodes       {}", if nodes.is_empty() { "unknown".into() } else { nodes.join(", ") })?;
    if let Some((free, limit)) = machine.free_memory() {
        writeln!(out, "free memory      {}, by {limit}", Size(free))?;
    }
    writeln!(out, "kernels, from each count of tokens in an expert")?;
    for codec in subjects().into_iter().flat_map(|subject| subject.codecs) {
        let mut previous = Vec::new();
        for precision in [Precision::Accurate, Precision::Fast] {
            let switches = Selection::new(codec, isa, precision, None)?.switches();
            let text: Vec<_> =
                switches.iter().map(|(from, method, target)| format!("{from}: {method} ({target})")).collect();
            if std::mem::replace(&mut previous, switches) != previous {
                writeln!(out, "  {:<5} {precision:<8} {}", codec.name(), text.join(", "))?;
            }
        }
    }
    Ok(())
}

pub fn selftest(out: &mut impl Write, required: &[String]) -> Result<()> {
    let required = required.iter().map(|name| choose("target", name, &Target::NAMED)).collect::<Result<Vec<_>, _>>()?;
    let (mut passed, mut skipped, mut failed) = (0, 0, 0);
    for subject in subjects() {
        let mut lines = Vec::new();
        conformance::run(&subject, |codec, method, target, outcome| {
            let (count, said) = match outcome {
                Outcome::Passed(error) => (&mut passed, format!("ok, error {error:.1e}")),
                Outcome::Skipped(why) if !required.contains(&target) => (&mut skipped, format!("SKIPPED: {why}")),
                Outcome::Skipped(why) => (&mut failed, format!("FAILED: required, but {why}")),
                Outcome::Failed(why) => (&mut failed, format!("FAILED: {why}")),
            };
            *count += 1;
            lines.push(format!("{:<6} {method:<11} {target:<12} {said}", codec.name()));
        });
        writeln!(out, "{}", lines.join("\n"))?;
    }
    writeln!(out, "{passed} kernels passed, {failed} failed, {skipped} skipped")?;
    if failed > 0 {
        bail!("{failed} kernels failed");
    }
    Ok(())
}
