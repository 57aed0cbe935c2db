//! SGLang's buffers for one expert. Each GPU rank gets an equal share of the expert's width, in four tensors:
//!
//! ```text
//! 0  its rows of gate, then its rows of up      1  their scales
//! 2  its columns of down                        3  their scales
//! ```

use moe_kernels::host::{ExpertSet, ExportForm, Share};
use moe_kernels::{Error, Result};
use std::ops::Range;
use std::{ptr, slice};

/// The arguments of kt-kernel that give a rank's four tensors.
const NAMES: [&str; 4] = [
    "w13_weight_ptrs",
    "w13_scale_ptrs",
    "w2_weight_ptrs",
    "w2_scale_ptrs",
];

/// Where one rank's share of one projection goes.
pub struct Destination {
    projection: usize,
    width: Range<usize>,
    /// The addresses of the codes, and those of the scales.
    tensors: [Range<usize>; 2],
}

impl Destination {
    /// # Safety
    /// The addresses must be writable, and nothing else may reach them while the result lives.
    pub unsafe fn into_share<'a>(self) -> Share<'a> {
        let tensor = |bytes: Range<usize>| match bytes.len() {
            0 => &mut [],
            // SAFETY: these bytes are writable and ours alone, and `destinations` has checked that they are not null.
            len => unsafe {
                slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(bytes.start), len)
            },
        };
        Share {
            projection: self.projection,
            width: self.width,
            tensors: self.tensors.map(tensor),
        }
    }
}

/// Cuts the expert of an id for so many `ranks`. `addresses` has a list for each tensor, with an entry for each
/// rank. An address that is null, or whose bytes overlap another's, is refused.
pub fn destinations(
    experts: &ExpertSet,
    id: usize,
    form: ExportForm,
    ranks: usize,
    addresses: &[Vec<usize>; 4],
) -> Result<Vec<Destination>> {
    let export = experts.export(id, form)?;
    let whole = experts.width();
    if ranks == 0 || !whole.is_multiple_of(ranks) {
        let expected = format!("a count that divides the experts' width, {whole}");
        return Err(Error::mismatch("GPU ranks", expected, ranks));
    }
    let (share, down) = (whole / ranks, experts.projections() - 1);
    let cut = format!("{ranks} GPU ranks would each get {share} of the experts' width, {whole}");
    // A cut that cannot be made is the likelier cause, so all are checked before any address is.
    let mut shares = Vec::new();
    for (rank, projection) in (0..ranks).flat_map(|rank| (0..=down).map(move |it| (rank, it))) {
        let width = rank * share..(rank + 1) * share;
        let sizes = export
            .bytes(projection, &width)
            .map_err(|error| error.about(&cut))?;
        shares.push((rank, projection, width, sizes));
    }
    let (mut all, mut named) = (Vec::new(), Vec::new());
    for (rank, projection, width, sizes) in shares {
        // The first of the two tensors, and how many matrices come before this one in each.
        let (first, before) = if projection == down {
            (2, 0)
        } else {
            (0, projection)
        };
        let mut tensors = [0..0, 0..0];
        for (index, bytes) in sizes
            .into_iter()
            .enumerate()
            .filter(|(_, bytes)| *bytes > 0)
        {
            let (name, listed) = (NAMES[first + index], &addresses[first + index]);
            if listed.len() != ranks {
                let expected = format!("an address for each of {ranks} ranks");
                return Err(Error::mismatch(name, expected, listed.len()));
            } else if !(1..isize::MAX as usize).contains(&listed[rank]) {
                let found = format!("{:#x}", listed[rank]);
                return Err(Error::mismatch(
                    format_args!("{name}[{rank}]"),
                    "an address",
                    found,
                ));
            }
            let start = listed[rank] + before * bytes;
            tensors[index] = start..start + bytes;
            named.push((start, start + bytes, name, rank));
        }
        all.push(Destination {
            projection,
            width,
            tensors,
        });
    }
    named.sort_unstable();
    match named.array_windows().find(|[first, next]| first.1 > next.0) {
        Some([(.., name, rank), (.., other, of_other)]) => Err(Error::invalid(format_args!(
            "the bytes of {name}[{rank}] overlap those of {other}[{of_other}]"
        ))),
        None => Ok(all),
    }
}
