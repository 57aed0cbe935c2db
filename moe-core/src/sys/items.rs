//! Sharing a list of items out among threads, as loading does.

use super::Threads;
use crate::base::{Error, Result};
use std::sync::{Mutex, PoisonError};

/// Items for each thread in one turn of long work. Threads idle for about one at the end of a turn.
const ITEMS_PER_TURN: usize = 32;

impl Threads {
    /// Calls `run` on each item, and stops at the first error in the items' order.
    pub fn each<I: Iterator + Send>(
        &self,
        items: I,
        run: impl Fn(I::Item) -> Result<()> + Sync,
    ) -> Result<()> {
        let most_items = items.size_hint().1.unwrap_or(usize::MAX);
        let workers = most_items.clamp(1, self.count());
        let items = Mutex::new(Items {
            rest: items.enumerate(),
            first_failure: None,
        });
        let lock = || items.lock().unwrap_or_else(PoisonError::into_inner);
        // A function of its own, so that the lock is released before the item runs.
        let next = || lock().next();
        self.broadcast(workers, |_, pause| {
            while !pause.is_due()
                && let Some((index, item)) = next()
            {
                if let Err(error) = run(item) {
                    lock().fail(index, error);
                }
            }
        })?;
        lock()
            .first_failure
            .take()
            .map_or(Ok(()), |(_, error)| Err(error))
    }

    /// As [`Self::each`] for long work, which takes turns with the pool's other callers.
    ///
    /// `report` gets each turn's items once they are done. It runs while the pool is free, so it
    /// may be a user's code, and may use the pool itself.
    pub(crate) fn each_in_turns<T: Send>(
        &self,
        items: &mut [T],
        run: impl Fn(&mut T) -> Result<()> + Sync,
        mut report: impl FnMut(&[T]) -> Result<()>,
    ) -> Result<()> {
        for turn in items.chunks_mut(ITEMS_PER_TURN * self.count()) {
            self.each(turn.iter_mut(), &run)?;
            report(turn)?;
        }
        Ok(())
    }

    /// What `run` gives for each item, in turns as [`Self::each_in_turns`] takes them.
    pub(crate) fn map_in_turns<T: Send, R: Default + Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        run: impl Fn(&mut T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut pairs: Vec<_> = items.into_iter().map(|item| (item, R::default())).collect();
        let fill = |(item, result): &mut (T, R)| run(item).map(|value| *result = value);
        self.each_in_turns(&mut pairs, fill, |_| Ok(()))?;
        Ok(pairs.into_iter().map(|(_, result)| result).collect())
    }
}

/// What the workers of [`Threads::each`] share.
struct Items<I> {
    rest: std::iter::Enumerate<I>,
    /// With the index of its item.
    first_failure: Option<(usize, Error)>,
}

impl<I: Iterator> Items<I> {
    fn next(&mut self) -> Option<(usize, I::Item)> {
        match self.first_failure {
            Some(_) => None,
            None => self.rest.next(),
        }
    }

    fn fail(&mut self, index: usize, error: Error) {
        let known = self.first_failure.as_ref();
        if known.is_none_or(|(first, _)| index < *first) {
            self.first_failure = Some((index, error));
        }
    }
}
