//! `moe info`.

use anyhow::Result;
use moe_kernels::backend::KernelTable;
use moe_kernels::backend::{KernelChoice, Selection, Target};
use moe_kernels::host::{Machine, Size};
use moe_kernels::selftest::all_subjects;
use moe_kernels::{Isa, Precision, Threads};
use serde::Serialize;
use std::fmt::{self, Display};

#[derive(Serialize)]
pub struct Info {
    isa: String,
    targets: Vec<Support>,
    threads: usize,
    numa_nodes: Vec<Node>,
    memory: Option<Memory>,
    kernels: Vec<Kernels>,
}

#[derive(Serialize)]
struct Support {
    name: &'static str,
    is_supported: bool,
    /// Why it is not.
    reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Node {
    id: usize,
    cpus: usize,
}

/// What this process can still allocate.
#[derive(Clone, Copy, Serialize)]
pub struct Memory {
    pub free_bytes: u64,
    limited_by: &'static str,
}

/// The kernels of one format.
#[derive(Serialize)]
struct Kernels {
    format: &'static str,
    /// The weights that share a scale, if those are fewer than 32.
    short_group: Option<usize>,
    precision: String,
    /// Whether these are for groups of 64 weights or more.
    long_groups: bool,
    switches: Vec<Switch>,
}

#[derive(PartialEq, Serialize)]
struct Switch {
    from_tokens: usize,
    method: String,
    target: String,
}

pub fn info() -> Result<Info> {
    let isa = Isa::Auto.resolve()?;
    let support = |&(name, target): &(&'static str, Target)| Support {
        name,
        is_supported: target.check().is_ok(),
        reason: target.check().err(),
    };
    let machine = Machine::host();
    let nodes = machine.nodes().iter().map(|node| Node {
        id: node.id,
        cpus: node.cpus.len(),
    });
    let mut kernels = Vec::new();
    for table in all_subjects()
        .into_iter()
        .flat_map(|subject| subject.tables)
    {
        kernels.extend(Kernels::of(table, isa)?);
    }
    Ok(Info {
        isa: isa.to_string(),
        // The first is `portable`.
        targets: Target::NAMED[1..].iter().map(support).collect(),
        threads: Threads::default().count(),
        numa_nodes: nodes.collect(),
        memory: Memory::of_this_machine(),
        kernels,
    })
}

impl Memory {
    pub fn of_this_machine() -> Option<Self> {
        let (free_bytes, limited_by) = Machine::host().free_memory()?;
        Some(Self {
            free_bytes,
            limited_by,
        })
    }
}

impl Kernels {
    /// The kernels of each precision and size of group, unless an earlier one has the same.
    fn of(table: &'static KernelTable, isa: Isa) -> Result<Vec<Self>> {
        let mut distinct: Vec<Self> = Vec::new();
        for precision in [Precision::Accurate, Precision::Fast] {
            for long_groups in [false, true] {
                let choice = KernelChoice::new(isa, precision)?;
                let switches = Selection::new(table, long_groups, &choice)?.switches();
                let switches = switches.iter().map(|(from, method, target)| Switch {
                    from_tokens: *from,
                    method: method.to_string(),
                    target: target.to_string(),
                });
                let switches = Vec::from_iter(switches);
                if distinct.iter().all(|earlier| earlier.switches != switches) {
                    distinct.push(Self {
                        format: table.name(),
                        short_group: table.short_group(),
                        precision: precision.to_string(),
                        long_groups,
                        switches,
                    });
                }
            }
        }
        Ok(distinct)
    }
}

impl Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "instruction set  {}", self.isa)?;
        for Support { name, reason, .. } in &self.targets {
            let answer = reason.map_or("yes".into(), |why| format!("no: {why}"));
            writeln!(f, "  {name:<14} {answer}")?;
        }
        writeln!(f, "threads          {}", self.threads)?;
        let nodes = self.numa_nodes.iter();
        let nodes = Vec::from_iter(nodes.map(|node| format!("{} ({} CPUs)", node.id, node.cpus)));
        match nodes.is_empty() {
            true => writeln!(f, "NUMA nodes       unknown")?,
            false => writeln!(f, "NUMA nodes       {}", nodes.join(", "))?,
        }
        if let Some(memory) = self.memory {
            writeln!(f, "free memory      {memory}")?;
        }
        writeln!(f, "kernels, from each count of tokens in an expert")?;
        self.kernels
            .iter()
            .try_for_each(|kernels| writeln!(f, "  {kernels}"))
    }
}

impl Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, by {}", Size(self.free_bytes), self.limited_by)
    }
}

impl Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let in_words = |it: &Switch| format!("{}: {} ({})", it.from_tokens, it.method, it.target);
        let switches = Vec::from_iter(self.switches.iter().map(in_words)).join(", ");
        let format = match (self.short_group, self.long_groups) {
            (Some(group), _) => format!("{}, groups of {group}", self.format),
            (None, true) => format!("{}, groups from 64", self.format),
            (None, false) => self.format.into(),
        };
        write!(f, "{format:<22} {:<8} {switches}", self.precision)
    }
}
