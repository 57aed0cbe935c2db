//! Our layers on the host's weights. They hold no weight, so they are quick to make. Those on constant
//! weights are kept all the same, for what they find out at an expert's first use.
#![allow(unsafe_code)]

use crate::host::Node;
use crate::matching::{FusedGraph, Product, Projection, Weight};
use crate::plugin::{Plugin, Watch, lock};
use moe_core::host::{AnyLinear, ExpertSet, Guarantee, Rotation};
use moe_core::{
    Activation, Config, GgmlType, LinearConfig, Mlp, Options, Precision, Result, Tensor, Weights,
};
use moe_gguf::Gguf;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const BACKEND: Gguf = Gguf::new();

/// All that a layer depends on.
#[derive(PartialEq)]
struct Key {
    /// Each with the rows that it is used for.
    weights: Vec<(GgmlType, [usize; 4], Range<usize>)>,
    /// The addresses of the weights, scales, biases and signs, in a fixed order. Zero stands for none.
    addresses: Vec<usize>,
    /// With the size of any rotation.
    function: Option<(Activation, Option<usize>)>,
    precision: Precision,
}

#[derive(Clone)]
enum Layer {
    Matrices(Arc<[AnyLinear<'static>]>),
    Experts(Arc<ExpertSet<'static>>),
}

struct Entry {
    key: Key,
    /// The addresses of the buffers that it borrows from.
    buffers: Vec<usize>,
    layer: Layer,
}

/// The layers by the address of a weight. All contexts share them.
pub struct Layers {
    watch: Watch,
    entries: Mutex<HashMap<usize, Vec<Entry>>>,
    /// How often some have been dropped.
    generation: AtomicUsize,
}

impl Layers {
    pub fn new(watch: Watch) -> Self {
        Self {
            watch,
            entries: Mutex::default(),
            generation: AtomicUsize::new(0),
        }
    }

    /// Drops the layers on a buffer that is about to be freed or written to. They hold copies of its biases
    /// and scales, and tables that follow from its weights.
    pub fn forget(&self, buffer: usize) {
        lock(&self.entries).retain(|_, entries| {
            entries.retain(|entry| !entry.buffers.contains(&buffer));
            !entries.is_empty()
        });
        self.generation.fetch_add(1, Relaxed);
    }

    /// A number that changes whenever a layer that was handed out may have become stale.
    pub fn generation(&self) -> usize {
        self.generation.load(Relaxed)
    }

    /// `tensors` are those that the layer reads, with a weight first.
    fn get_or_make(
        &self,
        mut key: Key,
        tensors: &[Option<Node>],
        make: impl FnOnce() -> Result<Layer>,
    ) -> Result<Layer> {
        let present = tensors.iter().flatten();
        if !present.clone().all(|tensor| tensor.is_constant()) {
            return make();
        }
        let address = |tensor: &Option<Node>| tensor.map_or(0, |it| it.data().addr());
        key.addresses = tensors.iter().map(address).collect();
        let mut all = lock(&self.entries);
        let entries = all.entry(key.addresses[0]).or_default();
        if let Some(entry) = entries.iter().find(|entry| entry.key == key) {
            return Ok(entry.layer.clone());
        }
        let layer = make()?;
        entries.push(Entry {
            key,
            buffers: present.map(|&tensor| (self.watch)(tensor)).collect(),
            layer: layer.clone(),
        });
        Ok(layer)
    }

    /// A matrix for each of the weight's experts.
    pub fn matrices(&self, product: &Product) -> Result<Arc<[AnyLinear<'static>]>> {
        let Product {
            weight, precision, ..
        } = *product;
        let rows = 0..weight.outputs;
        let key = Key {
            weights: vec![(weight.ggml_type, weight.node.shape(), rows.clone())],
            addresses: Vec::new(),
            function: None,
            precision,
        };
        let make = || {
            let config =
                LinearConfig::new(weight.inputs, weight.outputs).options(options(precision));
            let matrix = |expert| {
                let stored = stored_rows(&weight, expert, &rows)?;
                Ok(config.in_place(&BACKEND, stored)?.into_host())
            };
            (0..weight.matrices)
                .map(matrix)
                .collect::<Result<_>>()
                .map(Layer::Matrices)
        };
        match self.get_or_make(key, &[Some(weight.node)], make)? {
            Layer::Matrices(matrices) => Ok(matrices),
            Layer::Experts(_) => unreachable!("their keys have a function"),
        }
    }

    pub fn experts(&self, block: &FusedGraph) -> Result<Arc<ExpertSet<'static>>> {
        let projections = block.projections();
        let present = projections.iter().flatten();
        let is_accurate = present
            .clone()
            .any(|it| it.precision == Precision::Accurate);
        let precision = if is_accurate {
            Precision::Accurate
        } else {
            Precision::Fast
        };
        let of_weight =
            |it: &&Projection| (it.weight.ggml_type, it.weight.node.shape(), it.rows.clone());
        let key = Key {
            weights: present.clone().map(of_weight).collect(),
            addresses: Vec::new(),
            function: Some((block.activation, block.rotation.map(|it| it.size))),
            precision,
        };
        let tensors = present.flat_map(|it| [Some(it.weight.node), it.scale, it.bias]);
        let tensors = Vec::from_iter(tensors.chain([block.rotation.and_then(|it| it.signs)]));
        let make = || Ok(Layer::Experts(Arc::new(experts_of(block, precision)?)));
        let Layer::Experts(experts) = self.get_or_make(key, &tensors, make)? else {
            unreachable!("the keys of matrices have no function")
        };
        // llama.cpp may warm a model up with every expert, and the rows of some blocks are not summed.
        match experts.top_k() == block.ids_per_row() {
            true => Ok(experts),
            false => experts.with_top_k(block.ids_per_row()).map(Arc::new),
        }
    }
}

fn options(precision: Precision) -> Options {
    // `fast` goes unchecked, as ggml's own kernels do. The estimate's tables take as long to make as some
    // tens of tokens through each expert, which would hold up the first answers.
    let guarantee = match precision {
        Precision::Fast => Guarantee::None,
        _ => Guarantee::Estimated,
    };
    Options::new()
        .isa(Plugin::get().settings.isa)
        .precision(precision)
        .guarantee(guarantee)
        .threads(super::THREADS.clone())
        .parts(1)
}

/// Some rows of one expert, where they lie.
fn stored_rows(weight: &Weight, expert: usize, rows: &Range<usize>) -> Result<Tensor<'static>> {
    // SAFETY: `Weight` has checked the tensor's size, and `Product::to_run` that these are its values. A layer
    // is used only by graphs that have the tensor, and is dropped before a constant one's buffer is freed.
    let all = unsafe { std::slice::from_raw_parts(weight.node.data(), weight.bytes()) };
    let first = expert * weight.matrix_bytes() + rows.start * weight.row_bytes();
    let bytes = &all[first..][..rows.len() * weight.row_bytes()];
    Tensor::from_ggml(bytes, weight.ggml_type, &[rows.len(), weight.inputs])
}

/// The values of a table that `matching` has found to be constant.
fn table(node: Node) -> &'static [f32] {
    // SAFETY: the tensor is contiguous F32 that can be read, which ggml aligns. It lasts as long as a weight does.
    unsafe {
        std::slice::from_raw_parts(
            node.data().cast(),
            node.addresses().len() / size_of::<f32>(),
        )
    }
}

/// One expert's share of gate, up or down.
fn of_expert(projection: &Projection, expert: usize) -> Result<moe_core::Projection<'static>> {
    let Projection { weight, rows, .. } = projection;
    let mut own = moe_core::Projection::new(stored_rows(weight, expert, rows)?);
    if let Some(scales) = projection.scale {
        own = own.global_scale(Tensor::new(&table(scales)[expert..=expert], &[])?);
    }
    if let Some(biases) = projection.bias {
        let bias = &table(biases)[expert * weight.outputs..][rows.clone()];
        own = own.bias(Tensor::new(bias, &[rows.len()])?);
    }
    Ok(own)
}

fn experts_of(block: &FusedGraph, precision: Precision) -> Result<ExpertSet<'static>> {
    let down = block.down.weight;
    // The number is for warnings, from a name such as `blk.7.ffn_down_exps.weight`.
    let layer = down
        .node
        .name()
        .split('.')
        .find_map(|word| word.parse().ok());
    let config = Config::new(
        down.matrices,
        block.ids_per_row(),
        down.outputs,
        down.inputs,
    )
    .activation(block.activation)
    .layer(layer.unwrap_or(0))
    .options(options(precision));
    let mlp = |expert| {
        let [up, down] = [&block.up, &block.down].map(|it| of_expert(it, expert));
        Ok(match &block.gate {
            Some(gate) => Mlp::separate(of_expert(gate, expert)?, up?, down?),
            None => Mlp::ungated(up?, down?),
        })
    };
    let mlps = (0..down.matrices).map(mlp).collect::<Result<Vec<_>>>()?;
    let weights = Weights::per_expert(move |expert| Ok(mlps[expert].clone()));
    let experts = config.plan()?.in_place(&BACKEND, &weights)?.into_host();
    match block.rotation {
        Some(rotation) => experts.rotated(Rotation {
            size: rotation.size,
            signs: rotation.signs.map(|signs| table(signs).to_vec()),
        }),
        None => Ok(experts),
    }
}
