//! Checks bare addresses from a host, as far as the system can tell. It knows of mappings, and not
//! of the allocations within them.

use super::lock;
use moe_kernels::{Error, ErrorKind, Result};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

/// Reading the list of mappings takes longer than an export, so this many places are remembered.
const MOST_KNOWN: usize = 1024;

/// The ends of places that were writable when they were first seen.
static KNOWN: Mutex<BTreeSet<(usize, usize)>> = Mutex::new(BTreeSet::new());

/// Bytes that are to be written, and the host's name for them.
pub struct Place {
    pub name: &'static str,
    pub rank: usize,
    pub bytes: Range<usize>,
}

impl Place {
    fn refuse(&self, found: &str) -> Error {
        let Self { name, rank, bytes } = self;
        let expected = format!(
            "{} writable bytes of host memory at {:#x}",
            bytes.len(),
            bytes.start
        );
        Error::mismatch(format_args!("{name}[{rank}]"), expected, found)
    }
}

/// Refuses places that overlap, or that do not lie in one writable mapping each.
pub fn check(places: &mut [Place]) -> Result<()> {
    places.sort_unstable_by_key(|place| place.bytes.start);
    let mut known = lock(&KNOWN);
    let ends = |place: &Place| (place.bytes.start, place.bytes.end);
    let is_known = |place: &Place| known.contains(&ends(place)) && is_mapped(&place.bytes);
    if !places.iter().all(is_known) {
        let mappings = writable_mappings()?;
        for place in places.iter() {
            let Range { start, end } = place.bytes;
            match mappings.iter().find(|mapping| mapping.contains(&start)) {
                Some(mapping) if end <= mapping.end => {}
                Some(mapping) => return Err(place.refuse(&format!("only {}", mapping.end - start))),
                None => return Err(place.refuse("none")),
            }
        }
        if known.len() > MOST_KNOWN {
            known.clear();
        }
        known.extend(places.iter().map(ends));
    }
    match places
        .windows(2)
        .find(|pair| pair[0].bytes.end > pair[1].bytes.start)
    {
        Some([first, Place { name, rank, .. }]) => {
            Err(first.refuse(&format!("that {name}[{rank}] starts among them")))
        }
        _ => Ok(()),
    }
}

/// Whether none of the bytes has been unmapped.
fn is_mapped(bytes: &Range<usize>) -> bool {
    // SAFETY: the call only reads a constant of the system.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = bytes.start / page * page;
    let address = std::ptr::without_provenance_mut(start);
    // SAFETY: with `MS_ASYNC` it reaches no memory, and only looks for gaps in the range.
    unsafe { libc::msync(address, bytes.end - start, libc::MS_ASYNC) == 0 }
}

/// Neighbours with the same inode are joined, since locking or advising some pages splits theirs.
fn writable_mappings() -> Result<Vec<Range<usize>>> {
    const MAPS: &str = "/proc/self/maps";
    let unreadable = |cause| Error::new(ErrorKind::Io, format_args!("{MAPS}: {cause}"));
    let maps = std::fs::read(MAPS).map_err(unreadable)?;
    let maps = String::from_utf8_lossy(&maps);
    let mut joined: Vec<Range<usize>> = Vec::new();
    let mut last_inode = "";
    for (range, inode) in maps.lines().filter_map(writable_mapping) {
        match joined.last_mut() {
            Some(last) if last.end == range.start && inode == last_inode => last.end = range.end,
            _ => joined.push(range),
        }
        last_inode = inode;
    }
    Ok(joined)
}

/// A line is `start-end permissions offset device inode path`.
fn writable_mapping(line: &str) -> Option<(Range<usize>, &str)> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
    fields
        .next()
        .filter(|permissions| permissions.starts_with("rw"))?;
    Some((start?..end?, fields.nth(2)?))
}
