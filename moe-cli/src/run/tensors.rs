//! The files that `moe run` reads and writes.

use crate::files::deliver;
use anyhow::{Context, Result, bail, ensure};
use moe_kernels::Tensor;
use moe_kernels::checkpoint::Shard;
use safetensors::tensor::TensorView;
use std::path::{Path, PathBuf};

/// A safetensors file that is read.
pub struct Input<'a> {
    path: &'a Path,
    shard: Shard,
}

/// Each token's experts, and their weights.
pub struct Routing {
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
}

impl<'a> Input<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let shard = Shard::open(path)?;
        Ok(Self { path, shard })
    }

    pub fn has(&self, name: &str) -> bool {
        self.shard.shape(name).is_some()
    }

    /// The values of a tensor that has `width` of them for each token, as `read` gives them.
    fn rows<T>(
        &self,
        name: &str,
        width: usize,
        read: impl FnOnce(&Tensor<'static>) -> moe_kernels::Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let file = self.path.display();
        let expected = format!("shape [tokens, {width}]");
        // A tensor cannot be empty, but a batch can.
        if let Some(shape) = self.shard.shape(name).filter(|shape| shape.contains(&0)) {
            ensure!(
                shape.last() == Some(&width),
                "{file}: {name}: expected {expected}, found {shape:?}"
            );
            return Ok(Vec::new());
        }
        let tensor = self.shard.tensor(name)?;
        let values = match tensor.shape().last() == Some(&width) {
            true => read(&tensor),
            false => Err(tensor.unexpected(expected)),
        };
        values.with_context(|| file.to_string())
    }

    pub fn hidden_states(&self, width: usize) -> Result<Vec<f32>> {
        self.rows("hidden_states", width, Tensor::to_f32)
    }

    pub fn input_ids(&self) -> Result<Vec<i64>> {
        let ids = self.shard.tensor("input_ids")?.to_i64();
        ids.with_context(|| self.path.display().to_string())
    }

    /// The routing of so many `tokens` to `top_k` of `experts`.
    pub fn routing(&self, tokens: usize, top_k: usize, experts: usize) -> Result<Routing> {
        let file = self.path.display();
        let ids = self.rows("topk_ids", top_k, Tensor::to_i64)?;
        let weights = self.rows("topk_weights", top_k, Tensor::to_f32)?;
        for (name, values) in [("topk_ids", ids.len()), ("topk_weights", weights.len())] {
            let found = values / top_k;
            ensure!(
                found == tokens,
                "{file}: {name}: expected {tokens} tokens, found {found}"
            );
        }
        if let Some(id) = ids.iter().find(|id| !(-1..experts as i64).contains(id)) {
            bail!(
                "{file}: topk_ids: expected -1 to {}, found {id}",
                experts - 1
            );
        }
        let ids = ids.into_iter().map(|id| id as i32).collect();
        Ok(Routing { ids, weights })
    }
}

/// Refuses an output that would replace one of the files that are read.
pub fn spare(output: &Path, mut inputs: impl Iterator<Item = PathBuf>) -> Result<()> {
    if let Ok(real) = output.canonicalize()
        && let Some(input) =
            inputs.find(|input| input.canonicalize().is_ok_and(|input| input == real))
    {
        bail!(
            "--output {} would replace {}, which is an input",
            output.display(),
            input.display()
        );
    }
    Ok(())
}

/// A tensor to save, with rows of `width` values.
pub fn matrix<T: bytemuck::Pod>(
    dtype: safetensors::Dtype,
    values: &[T],
    width: usize,
) -> Result<TensorView<'_>> {
    let shape = vec![values.len() / width, width];
    Ok(TensorView::new(dtype, shape, bytemuck::cast_slice(values))?)
}

pub fn save(path: &Path, tensors: Vec<(&str, TensorView)>) -> Result<()> {
    let bytes = safetensors::serialize(tensors, None)?;
    deliver(path, &bytes).with_context(|| format!("cannot write {}", path.display()))
}
