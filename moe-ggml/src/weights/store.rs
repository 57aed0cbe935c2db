//! One buffer: its plain memory, and the weights that stand in for parts of it.

use super::plain::Plain;
use super::{Form, Weight};
use crate::plugin::lock;
use moe_kernels::Result;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// Everything is placed by its address in the plain memory.
pub struct Store {
    plain: Plain,
    /// No two overlap.
    weights: Mutex<BTreeMap<usize, Arc<Weight>>>,
}

impl Store {
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self {
            plain: Plain::new(bytes)?,
            weights: Mutex::default(),
        })
    }

    pub fn base(&self) -> *mut u8 {
        self.plain.base()
    }

    /// The packed weight at `address`, if there is one of this form.
    pub fn weight(&self, address: usize, form: Form) -> Option<Arc<Weight>> {
        let weights = lock(&self.weights);
        weights.get(&address).filter(|it| it.form == form).cloned()
    }

    pub fn insert(&self, address: usize, weight: Weight) -> Result<()> {
        self.vacate(address..address + weight.form.bytes())?;
        lock(&self.weights).insert(address, Arc::new(weight));
        Ok(())
    }

    pub fn write(&self, address: usize, bytes: &[u8]) -> Result<()> {
        self.vacate(address..address + bytes.len())?;
        self.plain.write(address, bytes);
        Ok(())
    }

    pub fn fill(&self, addresses: Range<usize>, byte: u8) -> Result<()> {
        self.vacate(addresses.clone())?;
        self.plain.fill(addresses, byte);
        Ok(())
    }

    pub fn clear(&self, byte: u8) -> Result<()> {
        self.fill(self.plain.addresses(), byte)
    }

    /// Gives the bytes as they were written, whether or not they are packed.
    pub fn read(&self, address: usize, to: &mut [u8]) -> Result<()> {
        self.plain.read(address, to);
        let wanted = address..address + to.len();
        for (start, weight) in self.overlapping(&wanted) {
            let within = wanted.start.saturating_sub(start)..wanted.end - start;
            weight.unpack(within, |offset, bytes| {
                to[start + offset - address..][..bytes.len()].copy_from_slice(bytes)
            })?;
        }
        Ok(())
    }

    /// Makes sure that the plain memory holds these bytes. Any weight there stays unpacked for good.
    pub fn make_plain(&self, addresses: Range<usize>) -> Result<()> {
        for (start, weight) in self.overlapping(&addresses) {
            log::warn!(
                "{} is used as other than a whole weight, so it is left to ggml's kernels",
                weight.name
            );
            let whole = 0..weight.form.bytes();
            weight.unpack(whole, |offset, bytes| {
                self.plain.write(start + offset, bytes)
            })?;
            lock(&self.weights).remove(&start);
        }
        Ok(())
    }

    /// Readies some bytes to be overwritten, and keeps those around them.
    fn vacate(&self, addresses: Range<usize>) -> Result<()> {
        for (start, weight) in self.overlapping(&addresses) {
            if addresses.start <= start && start + weight.form.bytes() <= addresses.end {
                lock(&self.weights).remove(&start);
            }
        }
        self.make_plain(addresses)
    }

    fn overlapping(&self, addresses: &Range<usize>) -> Vec<(usize, Arc<Weight>)> {
        let weights = lock(&self.weights);
        let earlier = weights.range(..addresses.end).rev();
        earlier
            .take_while(|(start, weight)| addresses.start < *start + weight.form.bytes())
            .map(|(start, weight)| (*start, weight.clone()))
            .collect()
    }
}
