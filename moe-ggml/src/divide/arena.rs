//! Hands out parts of some regions of a GPU's memory.

use crate::host::{Node, Region};

#[derive(Clone)]
pub struct Arena {
    /// They lie apart.
    free: Vec<Region>,
}

impl Arena {
    /// The `regions` may overlap.
    pub fn of(regions: impl Iterator<Item = Region>) -> Self {
        let mut free = Vec::from_iter(regions);
        free.sort();
        free.dedup_by(|later, earlier| earlier.union(*later).map(|both| *earlier = both).is_some());
        Self { free }
    }

    /// Keeps off a tensor's bytes.
    pub fn exclude(&mut self, tensor: Node) {
        if let Some(taken) = tensor.region() {
            let rests = self.free.iter().flat_map(|it| it.without(taken));
            self.free = rests.filter(|it| it.len() > 0).collect();
        }
    }

    /// Aligned memory for a tensor like `model`, from the smallest region that has enough.
    pub fn take(&mut self, model: Node) -> Option<Region> {
        let fitting = self
            .free
            .iter_mut()
            .filter(|it| it.aligned().len() >= it.bytes_for(model));
        let free = fitting.min_by_key(|it| it.len())?;
        let taken = free.aligned().part(0, free.bytes_for(model));
        *free = free.without(taken)[1];
        Some(taken)
    }
}
