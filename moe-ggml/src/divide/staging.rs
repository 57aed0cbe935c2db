//! Copies uploads to pinned memory, a little ahead of their turn.
//!
//! A GPU's driver does that for a mapped file too, but on one thread and at a fifth of the link's speed. Here every
//! thread takes part between its own tasks, so the link gets just as many threads as it needs.
#![allow(unsafe_code)]

use super::link::Upload;
use crate::compute::wait_for;
use crate::host::Region;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// The bundles that pinned memory has room for: one is being uploaded, one waits for that, and one is being copied.
pub const STAGED_BUNDLES: usize = 3;
/// What a thread copies at a time.
const PIECE_BYTES: usize = 256 << 10;

struct Piece {
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    bundle: usize,
}

#[derive(Default)]
pub struct Staging {
    pieces: Vec<Piece>,
    next: AtomicUsize,
    /// The bundles whose uploads have ended.
    uploaded: AtomicUsize,
    /// For each bundle, the pieces that are yet to be copied.
    missing: Vec<AtomicUsize>,
    /// What the helpers have spent on copies.
    nanoseconds: AtomicU64,
}

// SAFETY: each piece is claimed by one thread, and is written only once its memory is free.
unsafe impl Sync for Staging {}

impl Staging {
    /// Has the uploads of `bundles` come from `pinned`, which must have room for [`STAGED_BUNDLES`] of any of them.
    ///
    /// # Safety
    /// The uploads' bytes and `pinned` must last as long as the result, and nothing else may use `pinned` meanwhile.
    pub unsafe fn new(bundles: &mut [Vec<Upload>], pinned: Region) -> Self {
        let mut staging = Self::default();
        let room = pinned.len() / STAGED_BUNDLES;
        for (index, bundle) in bundles.iter_mut().enumerate() {
            let (own, first_piece) = (
                pinned.part(index % STAGED_BUNDLES * room, room),
                staging.pieces.len(),
            );
            let mut used = 0;
            let mut staged = Vec::<Upload>::new();
            for &Upload { from, to } in &*bundle {
                let place = own.part(used, to.len()).address();
                used += to.len();
                staging
                    .pieces
                    .extend((0..to.len()).step_by(PIECE_BYTES).map(|offset| Piece {
                        from: from.wrapping_add(offset),
                        to: place.wrapping_add(offset),
                        bytes: PIECE_BYTES.min(to.len() - offset),
                        bundle: index,
                    }));
                // They now follow each other here, so those that do on the GPU are one upload.
                match staged
                    .last_mut()
                    .and_then(|last| Some((last.to.followed_by(to)?, last)))
                {
                    Some((both, last)) => last.to = both,
                    None => staged.push(Upload { from: place, to }),
                }
            }
            *bundle = staged;
            staging
                .missing
                .push(AtomicUsize::new(staging.pieces.len() - first_piece));
        }
        staging
    }

    /// Copies the next piece, if its memory is free and its bundle is before `end`.
    fn copy_one(&self, end: usize) -> bool {
        let end = end.min(self.uploaded.load(Acquire) + STAGED_BUNDLES);
        let claim = |next: usize| {
            self.pieces
                .get(next)
                .filter(|it| it.bundle < end)
                .map(|_| next + 1)
        };
        let Ok(index) = self.next.fetch_update(Relaxed, Relaxed, claim) else {
            return false;
        };
        let piece = &self.pieces[index];
        // SAFETY: this thread alone has the piece, and the bundle that had its memory has been uploaded.
        unsafe { piece.to.copy_from_nonoverlapping(piece.from, piece.bytes) };
        self.missing[piece.bundle].fetch_sub(1, Release);
        true
    }

    /// Copies whatever can be copied now.
    pub fn help(&self) {
        if self.next.load(Relaxed) == self.pieces.len() {
            return;
        }
        let start = Instant::now();
        if (0..).take_while(|_| self.copy_one(usize::MAX)).count() > 0 {
            self.nanoseconds
                .fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        }
    }

    /// Returns once a bundle can be uploaded. Those that had its memory before must have been.
    pub fn finish(&self, bundle: usize) {
        if let Some(missing) = self.missing.get(bundle) {
            while self.copy_one(bundle + 1) {}
            wait_for(|| (missing.load(Acquire) == 0).then_some(()));
        }
    }

    /// Frees the memory of the oldest bundle.
    pub fn note_uploaded(&self) {
        self.uploaded.fetch_add(1, Release);
    }

    /// What [`Self::help`] has taken so far, on all threads together.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }
}
