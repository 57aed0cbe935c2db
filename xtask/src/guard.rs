//! `cargo xtask bench --against COMMIT`: a guard for speed.
//!
//! The two builds take turns at `moe bench`, in every format and precision. A *cell* is one of those at one
//! batch size. A shared machine changes speed from one second to the next, so a cell that seems slower is
//! timed again, and it is judged by the median of its rounds.

use crate::shell::{cargo, command, moe, read, run, target};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The most rounds for a cell that keeps seeming slower.
const MOST_ROUNDS: usize = 5;
/// The estimate is statistical, so a rare ordinary token may take a second pass.
const MOST_SECOND_PASSES: f64 = 0.01;

#[derive(clap::Args)]
pub struct Guard {
    /// Instead, build this commit, take turns with it, and fail if a cell has become slower
    #[arg(long, value_name = "COMMIT")]
    pub against: Option<String>,
    /// The formats to compare [default: all]
    #[arg(long, value_delimiter = ',', requires = "against")]
    formats: Vec<String>,
    /// The precisions to compare
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "accurate,fast",
        requires = "against"
    )]
    precisions: Vec<String>,
    /// The forms of the weights to compare. If the commit cannot run in place, its packed weights stand in
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "packed,in-place",
        requires = "against"
    )]
    forms: Vec<Form>,
    /// A cell is slower if it has less than this share of the commit's speed
    #[arg(long, default_value_t = 0.92, requires = "against")]
    least: f64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Form {
    Packed,
    InPlace,
}

/// One build, with the arguments that make it time one format.
struct Side<'a> {
    moe: &'a Path,
    arguments: Vec<&'a str>,
}

/// What `moe bench` reports of a cell.
struct Timing {
    tokens: u64,
    ms: f64,
    /// The least time that the ceilings beside it allow, over the time.
    share: f64,
    /// Older builds do not say.
    second_passes: f64,
}

impl Side<'_> {
    fn time(&self) -> Result<Vec<Timing>> {
        let mut bench = Command::new(self.moe);
        let done = bench
            .args(["bench", "--json"])
            .args(&self.arguments)
            .output()?;
        let said = String::from_utf8_lossy(&done.stderr);
        ensure!(done.status.success(), "{bench:?} failed: {said}");
        let timing = |line: &str| {
            let row: Value = serde_json::from_str(line).ok()?;
            Some(Timing {
                tokens: row["tokens"].as_u64()?,
                ms: row["ms"].as_f64()?,
                share: row["share"].as_f64()?,
                second_passes: row["second_passes"].as_f64().unwrap_or(0.0),
            })
        };
        let rows = String::from_utf8(done.stdout)?;
        let timings: Option<Vec<_>> = rows.lines().map(timing).collect();
        timings.with_context(|| format!("{bench:?} printed no timings: {rows}"))
    }
}

/// The rounds of one cell.
#[derive(Default)]
struct Cell {
    tokens: u64,
    /// Our speed over the commit's, by the clock and by the shares of the ceilings.
    by_time: Vec<f64>,
    by_share: Vec<f64>,
    second_passes: f64,
}

impl Cell {
    fn add(&mut self, theirs: &Timing, ours: &Timing) {
        self.tokens = ours.tokens;
        self.by_time.push(theirs.ms / ours.ms);
        self.by_share.push(ours.share / theirs.share);
        self.second_passes = self.second_passes.max(ours.second_passes);
    }

    fn medians(&self) -> [f64; 2] {
        [&self.by_time, &self.by_share].map(|ratios| median(ratios))
    }

    /// A change in the machine's speed moves one of the two ratios, and a change in ours moves both. So this
    /// is the one that is nearer to 1, or 1 if they lie on either side.
    fn speed(&self) -> f64 {
        let [by_time, by_share] = self.medians();
        1f64.clamp(by_time.min(by_share), by_time.max(by_share))
    }
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

impl Guard {
    /// `flags` go to both builds' `moe bench`.
    pub fn run(&self, commit: &str, flags: &[String]) -> Result<()> {
        let theirs = build(commit)?;
        run(&mut cargo("build --release"))?;
        let ours = moe();
        let help = read(Command::new(&theirs).args(["bench", "--help"]))?;
        let runs_in_place = help.contains("--in-place");
        let mut faults = Vec::new();
        println!(
            "Tokens: our speed over that of {commit} by the clock, and by the share of the floor"
        );
        for (format, form) in self.subjects(&ours)? {
            for precision in &self.precisions {
                let side = |moe, in_place: bool| {
                    let mut arguments = vec!["--format", &format, "--precision", precision];
                    arguments.extend(in_place.then_some("--in-place"));
                    arguments.extend(flags.iter().map(String::as_str));
                    Side { moe, arguments }
                };
                let is_in_place = form == Form::InPlace;
                let sides = [
                    side(&theirs, is_in_place && runs_in_place),
                    side(&ours, is_in_place),
                ];
                let place = if is_in_place { " in place" } else { "" };
                let name = format!("{format}{place}, {precision}");
                let Some(cells) = self.compare(&sides)? else {
                    println!("{name:<32} SKIPPED, as {commit} lacks this format");
                    continue;
                };
                let speeds = |cell: &Cell| {
                    let [by_time, by_share] = cell.medians();
                    format!("{:>6}: {by_time:.2}, {by_share:.2}", cell.tokens)
                };
                println!("{name:<32}{}", String::from_iter(cells.iter().map(speeds)));
                faults.extend(cells.iter().flat_map(|cell| self.faults_of(&name, cell)));
            }
        }
        ensure!(
            faults.is_empty(),
            "against {commit}:\n{}",
            faults.join("\n")
        );
        println!("no cell is slower than in {commit}");
        Ok(())
    }

    /// Each format in each of its forms.
    fn subjects(&self, moe: &Path) -> Result<Vec<(String, Form)>> {
        let lists = read(Command::new(moe).args(["--json", "bench", "--list-formats"]))?;
        let lists: Value = serde_json::from_str(&lists)?;
        let list = |key: &str| serde_json::from_value::<Vec<String>>(lists[key].clone());
        let (all, in_place) = (list("formats")?, list("in_place")?);
        let wanted = if self.formats.is_empty() {
            &all
        } else {
            &self.formats
        };
        let mut subjects = Vec::new();
        for format in wanted {
            ensure!(
                all.contains(format),
                "--formats: expected some of {all:?}, found {format}"
            );
            let has = |form: &&Form| **form == Form::Packed || in_place.contains(format);
            subjects.extend(
                self.forms
                    .iter()
                    .filter(has)
                    .map(|&form| (format.clone(), form)),
            );
        }
        Ok(subjects)
    }

    /// `None` if the commit does not know the format.
    fn compare(&self, [theirs, ours]: &[Side; 2]) -> Result<Option<Vec<Cell>>> {
        let mut cells: Vec<Cell> = Vec::new();
        for round in 0..MOST_ROUNDS {
            // The order alternates, so that neither always finds the machine as the other left it.
            let (of_theirs, of_ours) = match round % 2 {
                0 => (theirs.time(), ours.time()?),
                _ => {
                    let of_ours = ours.time()?;
                    (theirs.time(), of_ours)
                }
            };
            let of_theirs = match of_theirs {
                Err(error) if error.to_string().contains("unknown format") => return Ok(None),
                other => other?,
            };
            cells.resize_with(of_ours.len(), Cell::default);
            for ((cell, theirs), ours) in cells.iter_mut().zip(&of_theirs).zip(&of_ours) {
                cell.add(theirs, ours);
            }
            // Once most of the rounds agree, no later one can change the median's side.
            let slow_rounds = |cell: &Cell| {
                let rounds = cell.by_time.iter().zip(&cell.by_share);
                rounds.filter(|(a, b)| a.max(**b) < self.least).count()
            };
            let is_settled =
                |cell: &Cell| cell.speed() >= self.least || slow_rounds(cell) > MOST_ROUNDS / 2;
            if cells.iter().all(is_settled) {
                break;
            }
        }
        Ok(Some(cells))
    }

    fn faults_of(&self, name: &str, cell: &Cell) -> Vec<String> {
        let (speed, repeated) = (cell.speed(), 100.0 * cell.second_passes);
        let slower = (speed < self.least).then(|| format!("{speed:.2} of the speed"));
        let repeats = (cell.second_passes > MOST_SECOND_PASSES)
            .then(|| format!("{repeated:.0}% of the tokens took a second pass"));
        let describe = |fault| format!("{name}, {} tokens: {fault}", cell.tokens);
        slower.into_iter().chain(repeats).map(describe).collect()
    }
}

/// The `moe` of a commit. It is built once, from that commit's own files.
fn build(commit: &str) -> Result<PathBuf> {
    let hash = read(
        command("git rev-parse --verify --end-of-options").arg(format!("{commit}^{{commit}}")),
    )?;
    let folder = target().join("against").join(hash.trim());
    let moe = folder.join("target/release/moe");
    if !moe.exists() {
        fs::create_dir_all(&folder)?;
        let archive = folder.join("source.tar");
        run(command("git archive --output")
            .arg(&archive)
            .arg(hash.trim()))?;
        run(command("tar -xf source.tar").current_dir(&folder))?;
        let mut build = cargo("build --locked --release -p moe-cli --target-dir target");
        run(build.current_dir(&folder))?;
    }
    Ok(moe)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn speed(rounds: &[[f64; 2]]) -> f64 {
        let timing = |ms, share| Timing {
            tokens: 1,
            ms,
            share,
            second_passes: 0.0,
        };
        let mut cell = Cell::default();
        for &[ms, share] in rounds {
            cell.add(&timing(1.0, 0.8), &timing(ms, share));
        }
        cell.speed()
    }

    #[test]
    fn a_slower_kernel_counts_and_a_slower_machine_or_one_bad_round_does_not() {
        assert_eq!(speed(&[[2.0, 0.4]]), 0.5);
        assert_eq!(speed(&[[0.8, 1.0]]), 1.25);
        assert_eq!(speed(&[[2.0, 0.8]]), 1.0);
        assert_eq!(speed(&[[1.0, 0.4]]), 1.0);
        assert_eq!(speed(&[[2.0, 0.4], [1.0, 0.8], [1.0, 0.8]]), 1.0);
    }
}
