//! A packed tensor, and what is made of it once a graph shows how it is used.

use super::Form;
use crate::plugin::{Plugin, lock};
use moe_kernels::internal::{ExpertSet, MatrixPlan, MatrixStack, PackedMatrix};
use moe_kernels::{Activation, AnyFormat, Result, Tensor, Threads};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

pub struct Weight {
    /// No other weight ever has the same.
    pub serial: u64,
    pub name: String,
    pub form: Form,
    pub stack: MatrixStack,
    products: OnceLock<Result<Vec<PackedMatrix<'static>>>>,
    /// The block of which this is down.
    block: Mutex<Option<Assembled>>,
}

/// Some rows of a weight, as a block uses them.
#[derive(Clone, PartialEq)]
pub struct Rows {
    pub serial: u64,
    pub range: Range<usize>,
    pub bias_address: Option<usize>,
}

/// All that the experts of a block are made from.
#[derive(Clone, PartialEq)]
pub struct BlockKey {
    /// Gate, up and down.
    pub rows: [Option<Rows>; 3],
    pub activation: Activation,
}

struct Assembled {
    key: BlockKey,
    /// By the number of ids for each token. They share everything else.
    sets: Vec<(usize, Arc<ExpertSet<'static>>)>,
}

impl Weight {
    /// `bytes` is the whole tensor, as ggml stores it.
    pub fn pack(plugin: &Plugin, name: &str, form: Form, bytes: &[u8]) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let backend = AnyFormat::new().widen_codebooks(plugin.settings.widens_codebooks);
        let shape = [form.outputs, form.inputs];
        let plan = |matrix| {
            let tensor = Tensor::from_ggml(matrix, form.ggml_type, &shape)?.named(name);
            MatrixPlan::new(&backend, &tensor.into(), shape, &mut lock(&plugin.kernels))
        };
        let matrices = bytes.chunks_exact(form.matrix_bytes());
        let plans = matrices.map(plan).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            serial: SERIAL.fetch_add(1, Relaxed),
            name: name.to_owned(),
            form,
            stack: MatrixStack::pack(&plugin.threads, &plans)?,
            products: OnceLock::new(),
            block: Mutex::default(),
        })
    }

    /// Hands `take` the original bytes at `offsets`, in runs, each with its offset. The range may
    /// go on past the tensor.
    pub fn unpack(&self, offsets: Range<usize>, mut take: impl FnMut(usize, &[u8])) -> Result<()> {
        let size = self.form.matrix_bytes();
        let mut matrix = vec![0; size];
        for index in offsets.start / size..offsets.end.div_ceil(size).min(self.form.matrices) {
            self.stack.unpack(index, &mut matrix)?;
            let first = index * size;
            let within = offsets.start.saturating_sub(first)..size.min(offsets.end - first);
            take(first + within.start, &matrix[within]);
        }
        Ok(())
    }

    /// Its matrices, each ready to multiply alone.
    pub fn products(&self, threads: &Threads) -> Result<&[PackedMatrix<'static>]> {
        let products = self
            .products
            .get_or_init(|| self.stack.for_products(threads));
        products.as_deref().map_err(Clone::clone)
    }

    /// The experts of which this is down. `assemble` reads every weight, so its result is kept.
    pub fn experts(
        &self,
        key: BlockKey,
        top_k: usize,
        assemble: impl FnOnce() -> Result<ExpertSet<'static>>,
    ) -> Result<Arc<ExpertSet<'static>>> {
        let mut block = lock(&self.block);
        let sets = match &mut *block {
            Some(known) if known.key == key => &mut known.sets,
            other => {
                let sets = vec![(top_k, Arc::new(assemble()?))];
                &mut other.insert(Assembled { key, sets }).sets
            }
        };
        if let Some((_, set)) = sets.iter().find(|(own, _)| *own == top_k) {
            return Ok(set.clone());
        }
        let set = Arc::new(sets[0].1.with_top_k(top_k)?);
        sets.push((top_k, set.clone()));
        Ok(set)
    }
}
