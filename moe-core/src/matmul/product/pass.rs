//! One pass over the pairs of a chunk: which kernels it runs, and what those need first.

use super::blocks::{Blocks, Share};
use super::pairs::Pairs;
use super::phases::{Phases, Records, clear_unrouted};
use super::scratch::Scratch;
use crate::base::{Dtype, Result};
use crate::matmul::{Matrix, Multiplier, Tier, TileRoom, find_gains};
use crate::sys::{Crew, Threads};
use std::ops::Range;

/// The kernel of each matrix, which follows from how many of the pass's pairs it has.
#[derive(Clone, Copy)]
pub struct Kernels<'a> {
    matrices: &'a [&'a Matrix<'a>],
    tier: Tier,
    /// See [`Pairs::sort`].
    ends: &'a [u32],
}

impl<'a> Kernels<'a> {
    /// Of the matrix's pairs, in the list of the pass.
    #[inline]
    fn places(self, matrix: usize) -> Range<usize> {
        let start = self.ends[..matrix].last().map_or(0, |&end| end as usize);
        start..self.ends[matrix] as usize
    }

    /// The matrix must have a pair.
    #[inline]
    pub fn of(self, matrix: usize) -> Multiplier<'a> {
        self.matrices[matrix].multiplier(self.tier, self.places(matrix).len())
    }

    /// Those of the matrices that have a pair, with their places.
    fn in_use(self) -> impl Iterator<Item = (usize, Multiplier<'a>)> + Clone {
        let in_use = (0..self.matrices.len()).filter(move |&it| !self.places(it).is_empty());
        in_use.map(move |matrix| (matrix, self.of(matrix)))
    }

    /// Reads the matrices in place that this pass is the first to need the gains or the profiles of.
    fn prepare(self, threads: &Threads) -> Result<()> {
        let (mut unsurveyed, mut without_gains) = (Vec::new(), Vec::new());
        for (_, kernel) in self.in_use() {
            if kernel.is_estimated() && kernel.matrix.profile.get().is_none() {
                unsurveyed.push(kernel.matrix);
            } else if kernel.lacks_gains() {
                without_gains.push(kernel.matrix);
            }
        }
        if unsurveyed.is_empty() && without_gains.is_empty() {
            return Ok(());
        }
        Matrix::survey_each(threads, &unsurveyed)?;
        find_gains(threads, &without_gains)
    }
}

/// Multiplies the `pending` pairs on the kernels of a tier. If any error is estimated it reviews them, and
/// says so.
pub fn run(
    pairs: &Pairs,
    tier: Tier,
    pending: &mut [u8],
    scratch: &Scratch,
    memory: &mut [u8],
    threads: &Threads,
    crew: &mut Crew,
) -> Result<bool> {
    let tables = scratch.tables(memory);
    clear_unrouted(pairs, pending);
    let list = pairs.sort(pending, tables.list, tables.ends);
    if list.is_empty() {
        return Ok(false);
    }
    let kernels = Kernels {
        matrices: pairs.matrices,
        tier,
        ends: tables.ends,
    };
    kernels.prepare(threads)?;

    let shares = kernels.in_use().map(|(matrix, kernel)| {
        let form = &kernel.matrix.form;
        let band_bytes = TileRoom::band_bytes(form.layout.steps, pairs.input.dtype == Dtype::BF16);
        let bands = kernel.uses_tiles().then(|| scratch.tile_bytes / band_bytes);
        Share {
            matrix,
            places: kernels.places(matrix),
            most_pairs: scratch.room.most_tokens(bands),
            strips: form.strips(),
            strip_bytes: form.strip_bytes,
            steps: form.layout.steps,
        }
    });
    let most_strips = |pairs| scratch.room.most_strips(pairs);
    let in_use = kernels.in_use().map(|(_, kernel)| kernel);
    let phases = Phases {
        pairs,
        kernels,
        list,
        blocks: Blocks::new(
            shares,
            scratch.parts,
            scratch.workers,
            most_strips,
            tables.blocks,
        ),
        records: Records::new(in_use.clone(), pairs.tokens.len(), tables.records),
    };
    let is_estimated = in_use.clone().any(Multiplier::is_estimated);
    phases.run(crew, scratch, pending, is_estimated)?;
    Ok(is_estimated)
}
