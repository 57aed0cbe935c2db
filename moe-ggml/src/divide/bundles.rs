//! The GPU's share of one batch, as *bundles* of experts that are uploaded and then run together.

use super::block::Block;
use crate::host::Region;

/// Some bytes of the host's, and their place on the GPU.
#[derive(Clone, Copy)]
pub struct Upload {
    pub from: *const u8,
    pub to: Region,
}

pub struct Bundle {
    pub experts: usize,
    /// Which of the layout's two slots it lies in.
    pub slot: usize,
    pub uploads: Vec<Upload>,
    /// From llama.cpp's cache to the slot.
    pub copies: Vec<[Region; 2]>,
    /// The three lists of indices of each of its graphs.
    pub graphs: Vec<[Region; 3]>,
}

/// Gives the bundles, and what their lists of indices must hold: the start of [`Layout::indices`](super::layout::Layout).
///
/// `cached` says for each stack where llama.cpp's cache has each expert.
pub fn bundles_of(
    block: &Block,
    experts: &[usize],
    ids: &[i32],
    cached: &[Vec<Option<Region>>],
) -> (Vec<Bundle>, Vec<i32>) {
    let layout = &block.layout;
    let mut pairs_of = vec![Vec::new(); block.stacks[0].experts];
    for (pair, &id) in (0..).zip(ids).filter(|(_, id)| **id >= 0) {
        pairs_of[id as usize].push(pair);
    }
    let pairs_per_row = (block.outputs.shape()[1] / block.graph.up.input.shape()[1]) as i32;
    let padding = layout.indices.alignment().div_ceil(size_of::<i32>());
    // They start with the row of zeros.
    let mut indices = vec![0; block.outputs.shape()[0]];
    let mut add_list = |list: &mut dyn Iterator<Item = i32>| {
        let start = indices.len().next_multiple_of(padding);
        indices.resize(start, 0);
        indices.extend(list);
        (layout.indices).part(start * size_of::<i32>(), size_of_val(&indices[start..]))
    };

    let mut bundles = Vec::new();
    for (index, own) in experts.chunks(layout.experts).enumerate() {
        let mut bundle = Bundle {
            experts: own.len(),
            slot: index % 2,
            uploads: Vec::new(),
            copies: Vec::new(),
            graphs: Vec::new(),
        };
        for ((stack, slot), cached) in block.stacks.iter().zip(&layout.slots[bundle.slot]).zip(cached) {
            let bytes = stack.expert_bytes;
            let mut place = 0;
            // Neighbours go in one upload.
            let are_one_upload = |&a: &usize, &b: &usize| a + 1 == b && cached[a].or(cached[b]).is_none();
            for run in own.chunk_by(are_one_upload) {
                let to = slot.part(place * bytes, run.len() * bytes);
                let from = stack.original.data().wrapping_add(run[0] * bytes);
                match cached[run[0]] {
                    Some(in_cache) => bundle.copies.push([in_cache, to]),
                    None => bundle.uploads.push(Upload { from, to }),
                }
                place += run.len();
            }
        }
        let of_expert = |(place, &expert): (i32, &usize)| pairs_of[expert].iter().map(move |&it| (place, it));
        let pairs = Vec::from_iter((0..).zip(own).flat_map(of_expert));
        for pairs in pairs.chunks(layout.pairs) {
            bundle.graphs.push([
                add_list(&mut pairs.iter().map(|(_, pair)| pair / pairs_per_row)),
                add_list(&mut pairs.iter().map(|&(place, _)| place)),
                add_list(&mut pairs.iter().map(|&(_, pair)| pair)),
            ]);
        }
        bundles.push(bundle);
    }
    (bundles, indices)
}
