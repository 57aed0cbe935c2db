//! The bytes under a tensor: in memory, or in a file that is read piece by piece.

use super::file::OpenFile;
use crate::base::Result;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone)]
pub(super) enum Data<'a> {
    Memory(&'a [u8]),
    /// The bytes of `file` from `start` on.
    File {
        file: Arc<OpenFile>,
        start: u64,
    },
}

impl<'a> Data<'a> {
    /// This data without its first `bytes`.
    pub fn skip(&self, bytes: usize) -> Self {
        match self {
            Self::Memory(all) => Self::Memory(&all[bytes..]),
            Self::File { file, start } => Self::File {
                file: file.clone(),
                start: start + bytes as u64,
            },
        }
    }

    /// The bytes of `ranges`, one after the other. One range of memory is not copied.
    pub fn read(&self, ranges: &[Range<usize>]) -> Result<Cow<'a, [u8]>> {
        match (self, ranges) {
            (Self::Memory(all), [range]) => Ok(Cow::Borrowed(&all[range.clone()])),
            (Self::Memory(all), _) => {
                let pieces = ranges.iter().flat_map(|range| &all[range.clone()]);
                Ok(pieces.copied().collect())
            }
            (Self::File { file, start }, _) => file.read(*start, ranges).map(Cow::Owned),
        }
    }
}
