//! Reads the release build's disassembly. A kernel that is not inlined into its entry is still
//! right, but far slower, so no test would notice.

use crate::shell::{cargo, command, moe, read, run};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;

/// A kernel, as words in its symbol; then the multiplication that it must hold, and the registers
/// that this must use.
const HOT: [(&[&str], &str, &str); 29] = [
    (&["enter_avx2:", "::along_rows::run<"], "vfmadd", "ymm"),
    (&["enter_avx512:", "::along_rows::run<"], "vfmadd", "zmm"),
    (
        &["enter_avx512_bf16:", "::along_rows::run<"],
        "vdpbf16ps",
        "zmm",
    ),
    (&["enter_avx2:", "::direct::of_blocks"], "vpmaddubsw", "ymm"),
    (
        &["enter_avx512_vnni:", "::direct::of_blocks"],
        "vpdpbusd",
        "zmm",
    ),
    (
        &["enter_avx2:", "::stream::run<", "::F32Tile<"],
        "vfmadd",
        "ymm",
    ),
    (&["enter_avx2:", "::I8Tile<"], "vpmaddubsw", "ymm"),
    (
        &["enter_avx2:", "::i8_slab::multiply<"],
        "vpmaddubsw",
        "ymm",
    ),
    (&["enter_avx2:", "::i16_slab::multiply<"], "vpmaddwd", "ymm"),
    (
        &["enter_avx2:", "::multiply_in_registers<"],
        "vpmaddwd",
        "ymm",
    ),
    (&["enter_avx2:", "::route_tokens<"], "vfmadd", "ymm"),
    (&["enter_avx2:", "::Activate>::run"], "vfmadd", "ymm"),
    (&["enter_avx_vnni:", "::I8Tile<"], "{vex} vpdpbusd", "ymm"),
    (
        &["enter_avx_vnni:", "::i8_slab::multiply<"],
        "{vex} vpdpbusd",
        "ymm",
    ),
    (
        &["enter_avx_vnni:", "::i16_slab::multiply<"],
        "{vex} vpdpwssd",
        "ymm",
    ),
    (
        &["enter_avx512:", "::stream::run<", "::F32Tile<"],
        "vfmadd",
        "zmm",
    ),
    (&["enter_avx512:", "::I8Tile<"], "vpmaddubsw", "zmm"),
    (
        &["enter_avx512:", "::i8_slab::multiply<"],
        "vpmaddubsw",
        "zmm",
    ),
    (
        &["enter_avx512:", "::i16_slab::multiply<"],
        "vpmaddwd",
        "zmm",
    ),
    (&["enter_avx512:", "::route_tokens<"], "vfmadd", "zmm"),
    (&["enter_avx512:", "::Activate>::run"], "vfmadd", "zmm"),
    (&["enter_avx512:", "::weigh::"], "vmulps", "zmm"),
    (&["enter_avx512_vnni:", "::I8Tile<"], "vpdpbusd", "zmm"),
    (
        &["enter_avx512_vnni:", "::i8_slab::multiply<"],
        "vpdpbusd",
        "zmm",
    ),
    (
        &["enter_avx512_vnni:", "::i16_slab::multiply<"],
        "vpdpwssd",
        "zmm",
    ),
    (&["enter_avx512_vbmi:", "::I8Tile<"], "vpdpbusd", "zmm"),
    (&["enter_avx512_bf16:", "::Bf16Tile"], "vdpbf16ps", "zmm"),
    (&["enter_amx:", "amx::bf16::"], "tdpbf16ps", "tmm"),
    (&["enter_amx:", "amx::i8::"], "tdpbssd", "tmm"),
];

/// A part of each kernel's symbol. The kernel's entry has the same name without this, and only passes control on.
const APART: &str = "::apart::";

struct Function<'a> {
    name: &'a str,
    /// Addresses and instructions.
    code: Vec<(u64, &'a str)>,
}

impl<'a> Function<'a> {
    fn parse(block: &'a str) -> Option<Self> {
        let (head, body) = block.split_once(">:\n")?;
        let instruction = |line: &'a str| {
            line.split_once(":\t")
                .and_then(|(at, text)| Some((u64::from_str_radix(at.trim(), 16).ok()?, text)))
        };
        Some(Self {
            name: head.split_once(" <")?.1,
            code: body.lines().filter_map(instruction).collect(),
        })
    }

    /// The shortest loop that holds most of the multiplications that any loop holds, and any
    /// prefetches.
    fn hot_loop(&self, multiplies: impl Fn(&str) -> bool) -> Option<Vec<&'a str>> {
        let body = |&(end, jump): &(u64, &str)| {
            let start = u64::from_str_radix(jump.strip_prefix('j')?.split_whitespace().nth(1)?, 16)
                .ok()
                .filter(|&start| start >= self.code[0].0)?;
            Some(
                self.code
                    .iter()
                    .filter(|(at, _)| (start..=end).contains(at))
                    .map(|&(_, text)| text)
                    .collect::<Vec<_>>(),
            )
        };
        let loops = self.code.iter().filter_map(body).collect::<Vec<_>>();
        let count = |body: &[&str]| body.iter().filter(|text| multiplies(text)).count();
        let most = loops
            .iter()
            .map(|body| count(body))
            .max()
            .filter(|&most| most > 0)?;
        let fetches = |body: &[&str]| body.iter().any(|text| text.starts_with("prefetch"));
        loops
            .into_iter()
            .filter(|body| 3 * count(body) >= 2 * most)
            .min_by_key(|body| (!fetches(body), body.len()))
    }
}

pub fn check(print_counts: bool) -> Result<()> {
    // With the wheel's packages, this is the build that the wheel is made of.
    run(&mut cargo(
        "build --release --locked -p moe-cli -p moe-py -p moe-ggml",
    ))?;
    let listing =
        read(command("objdump --disassemble --demangle --no-show-raw-insn -M intel").arg(moe()))?;
    let functions: Vec<_> = listing.split("\n\n").filter_map(Function::parse).collect();
    for Function { name, code } in &functions {
        let is_primitive = name.contains("core_arch::x86") && !name.contains("xgetbv")
            || name.contains("::leaf::with_features")
            || name.contains("simd::x86::avx") && !name.contains('<');
        ensure!(
            !is_primitive,
            "{name} was not inlined into a function that has its CPU features"
        );
        let is_on_ymm = ["enter_avx2", "enter_avx_vnni"]
            .iter()
            .any(|entry| name.contains(&format!("{entry}{APART}")));
        let aligns = |(_, text): &(u64, &str)| text.starts_with("and") && text.contains(" rsp,");
        ensure!(
            !is_on_ymm || code.iter().any(aligns),
            "{name} does not align its frame"
        );
    }
    let mut rows = BTreeMap::new();
    let mut spilling = Vec::new();
    for (words, instruction, registers) in HOT {
        let multiplies = |text: &str| text.starts_with(instruction) && text.contains(registers);
        let is_kernel = |function: &&Function| {
            function.name.contains(APART) && words.iter().all(|word| function.name.contains(word))
        };
        let mut found = 0;
        for function in functions.iter().filter(is_kernel) {
            let body = function.hot_loop(multiplies).unwrap_or_default();
            ensure!(
                !body.is_empty(),
                "{} has no loop with {instruction} on {registers}",
                function.name
            );
            let count = |test: &dyn Fn(&str) -> bool| body.iter().filter(|text| test(text)).count();
            let is_vector = |text: &str| text.starts_with(['v', '{']) || text.starts_with("tile");
            let loads = count(&|text| {
                is_vector(text)
                    && text
                        .split_once(',')
                        .is_some_and(|(_, sources)| sources.contains('['))
            });
            let spills = count(&|text| {
                is_vector(text) && text.split(',').next().is_some_and(|to| to.contains("[rsp"))
            });
            // Sums that are kept in memory are stored after every multiplication.
            let keeps_sums = [
                "F32Tile<",
                "Bf16Tile",
                "I8Tile<",
                "i16_slab::multiply<",
                "multiply_in_registers<",
                "along_rows::run<",
                "i8_slab::multiply<",
            ]
            .iter()
            .any(|tile| function.name.contains(tile));
            // A vector of a codebook's entries is put together lane by lane, and may wait there too.
            let insertions = if registers == "ymm" { 6 } else { 12 };
            let looked_up = count(&|text| text.starts_with("vpinsrd")) / insertions;
            if keeps_sums && 2 * spills.saturating_sub(looked_up) > count(&multiplies) {
                spilling.push(format!("{}: {spills} vectors", function.name));
            }
            let name = function
                .name
                .rsplit_once("::{closure")
                .map_or(function.name, |(name, _)| name);
            let name: Vec<_> = name
                .split(['<', '>', ',', ' '])
                .filter_map(|path| {
                    path.rsplit("::").find(|word| {
                        !matches!(
                            *word,
                            "" | "()" | "as" | "apart" | "run" | "simd" | "stream"
                        )
                    })
                })
                .collect();
            let row: &mut Vec<_> = rows.entry(name.join(" ")).or_default();
            row.push([count(&multiplies), body.len(), loads, spills]);
            found += 1;
        }
        ensure!(found > 0, "no function is named like {words:?}");
    }
    ensure!(
        spilling.is_empty(),
        "these store their sums on the stack in their loops:\n{}",
        spilling.join("\n")
    );
    for (name, tiles) in rows.iter().filter(|_| print_counts) {
        let per_multiply = |[multiplies, rest @ ..]: &[usize; 4]| {
            format!(
                "{multiplies:>3}: {:.2?}",
                rest.map(|count| count as f64 / *multiplies as f64)
            )
        };
        let by_density = |a: &&[usize; 4], b: &&[usize; 4]| (a[1] * b[0]).cmp(&(b[1] * a[0]));
        let ends = [
            tiles.iter().max_by(by_density),
            tiles.iter().min_by(by_density),
        ]
        .map(|tile| tile.map(per_multiply).unwrap_or_default());
        println!("{name:<70} {}  {}", ends[0], ends[1]);
    }
    if print_counts {
        println!(
            "For the thinnest and the densest tile: multiplies in the loop, then [instructions, loads, spills] for each"
        );
    }
    println!(
        "{} hot loops hold their instructions",
        rows.values().map(Vec::len).sum::<usize>()
    );
    Ok(())
}
