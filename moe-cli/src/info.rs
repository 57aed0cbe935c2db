//! `moe info`.

use anyhow::Result;
use moe_kernels::internal::{KernelChoice, Machine, Selection, Size, Target};
use moe_kernels::selftest::all_subjects;
use moe_kernels::{Isa, Precision, Threads};
use std::io::Write;

pub fn info(out: &mut impl Write) -> Result<()> {
    let (isa, machine) = (Isa::Auto.resolve()?, Machine::host());
    writeln!(out, "instruction set  {isa}")?;
    for (name, target) in &Target::NAMED[1..] {
        writeln!(
            out,
            "  {name:<14} {}",
            target
                .check()
                .map_or_else(|why| format!("no: {why}"), |()| "yes".into())
        )?;
    }
    writeln!(out, "threads          {}", Threads::default().count())?;
    let nodes: Vec<_> = machine
        .nodes()
        .iter()
        .map(|node| format!("{} ({} CPUs)", node.id, node.cpus.len()))
        .collect();
    writeln!(
        out,
        "NUMA nodes       {}",
        if nodes.is_empty() {
            "unknown".into()
        } else {
            nodes.join(", ")
        }
    )?;
    if let Some((free, limit)) = machine.free_memory() {
        writeln!(out, "free memory      {}, by {limit}", Size(free))?;
    }
    writeln!(out, "kernels, from each count of tokens in an expert")?;
    for table in all_subjects()
        .into_iter()
        .flat_map(|subject| subject.tables)
    {
        let mut shown = Vec::new();
        for precision in [Precision::Accurate, Precision::Fast] {
            for (has_long_groups, remark) in [(false, ""), (true, ", in groups of 64 or more")] {
                let choice = KernelChoice::new(isa, precision)?;
                let selection = Selection::new(table, has_long_groups, &choice)?;
                let switches = selection.switches();
                if shown.contains(&switches) {
                    continue;
                }
                let text: Vec<_> = switches
                    .iter()
                    .map(|(from, method, target)| format!("{from}: {method} ({target})"))
                    .collect();
                writeln!(
                    out,
                    "  {table:<10} {precision:<8} {}{remark}",
                    text.join(", ")
                )?;
                shown.push(switches);
            }
        }
    }
    Ok(())
}
