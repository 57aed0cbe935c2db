//! The GPU's share of one batch, as *bundles* of experts that are uploaded and then run together.

use super::block::{Block, Places, Stack};
use super::link::Upload;
use crate::host::Region;
use std::cmp::Reverse;

/// A batch has about so many bundles. Each costs the GPU's driver as much as a few uploads do, but the last one's
/// products overlap nothing.
const BUNDLES: usize = 6;
/// The uploads of a smaller bundle would end before its kernels have been started.
const LEAST_BUNDLE_BYTES: usize = 16 << 20;

/// The bundles of the GPU's `experts`, each in the order of its ids. They follow from the batch alone, and so do the
/// bits of the result.
///
/// The lightest experts come last, since their products overlap nothing. The others are dealt evenly, so that no
/// bundle's products outlast the next one's uploads.
pub fn bundles_of(
    block: &Block,
    experts: &[usize],
    load_of: impl Fn(usize) -> usize,
) -> Vec<Vec<usize>> {
    let most = experts
        .len()
        .div_ceil(BUNDLES)
        .max(LEAST_BUNDLE_BYTES / block.expert_bytes());
    let count = experts.len().div_ceil(most.clamp(1, block.layout.experts));
    let mut order = experts.to_vec();
    order.sort_by_key(|&expert| Reverse(load_of(expert)));
    let dealt = experts.len() - experts.len().div_ceil(count.max(1));
    let mut bundles = vec![Vec::new(); count];
    for (rank, expert) in order.into_iter().enumerate() {
        bundles[if rank < dealt {
            rank % (count - 1)
        } else {
            count - 1
        }]
        .push(expert);
    }
    bundles.iter_mut().for_each(|it| it.sort_unstable());
    bundles
}

/// What brings some `experts` to `regions`, which has a region for each stack: uploads, and copies of the experts that
/// have `places` on the GPU.
pub fn transfers_of(
    stacks: &[Stack],
    experts: &[usize],
    places: &Places,
    regions: &[Region],
) -> (Vec<Upload>, Vec<[Region; 2]>) {
    let (mut uploads, mut copies) = (Vec::new(), Vec::new());
    for ((stack, region), places) in stacks.iter().zip(regions).zip(places) {
        let (bytes, mut done) = (stack.expert_bytes, 0);
        // Neighbours go together.
        let are_neighbours = |&a: &usize, &b: &usize| match (places[a], places[b]) {
            (None, None) => a + 1 == b,
            (Some(a), Some(b)) => a.followed_by(b).is_some(),
            _ => false,
        };
        for run in experts.chunk_by(are_neighbours) {
            let to = region.part(done * bytes, run.len() * bytes);
            let from = stack.original.data().wrapping_add(run[0] * bytes);
            match run
                .iter()
                .filter_map(|&it| places[it])
                .reduce(|a, b| a.followed_by(b).unwrap_or(a))
            {
                Some(from) => copies.push([from, to]),
                None => uploads.push(Upload { from, to }),
            }
            done += run.len();
        }
    }
    (uploads, copies)
}

/// The indices of one graph. See [`Operands`](super::share_graph::Operands).
pub struct Lists {
    pub columns: usize,
    pub rows: Region,
    pub experts: Region,
    pub places: Vec<Region>,
}

/// A pair's expert within its bundle, and its number within the batch.
type Pair = (i32, i32);

/// The length of the first column for some pairs, in which those of an expert follow each other. No expert then comes
/// twice in one token, which older versions of CUDA's product would get wrong.
fn column_length(pairs: &[Pair]) -> usize {
    let loads = pairs.chunk_by(|a, b| a.0 == b.0).map(<[Pair]>::len);
    loads.fold(pairs.len().div_ceil(2), usize::max)
}

/// The pairs of two columns in turn. A short second one is filled up with pairs of another expert than the first has
/// there.
fn in_turn(first: &[Pair], second: &[Pair]) -> Vec<Pair> {
    let of_token = |(token, &(expert, pair)): (usize, &Pair)| {
        let filler = (i32::from(expert == 0), pair);
        [(expert, pair), second.get(token).copied().unwrap_or(filler)]
    };
    Vec::from_iter(first.iter().enumerate().map(of_token)).into_flattened()
}

/// Gives each bundle's graphs, and what their lists must hold: the start of the layout's `indices`.
pub fn graphs_of(
    block: &Block,
    bundles: &[Vec<usize>],
    ids: &[i32],
) -> (Vec<Vec<Lists>>, Vec<i32>) {
    let layout = &block.layout;
    let mut pairs_of = vec![Vec::new(); block.stacks[0].experts];
    for (pair, &id) in (0..).zip(ids).filter(|(_, id)| **id >= 0) {
        pairs_of[id as usize].push(pair);
    }
    let pairs_per_row = (block.outputs.shape()[1] / block.graph.up.input.shape()[1]) as i32;
    let padding = layout.indices.alignment().div_ceil(size_of::<i32>());
    // They start with the row of zeros.
    let mut indices = vec![0; block.outputs.shape()[0]];
    let mut add_list = |pairs: &[Pair], index_of: &dyn Fn(&Pair) -> i32| {
        let start = indices.len().next_multiple_of(padding);
        indices.resize(start, 0);
        indices.extend(pairs.iter().map(index_of));
        (layout.indices).part(start * size_of::<i32>(), size_of_val(&indices[start..]))
    };

    let of_bundle = |experts: &Vec<usize>| {
        let mut pairs = Vec::new();
        for (place, &expert) in (0..).zip(experts) {
            pairs.extend(pairs_of[expert].iter().map(|&pair| (place, pair)));
        }
        let (first, second) = pairs.split_at(column_length(&pairs));
        let seconds = second
            .chunks(layout.pairs / 2)
            .chain(std::iter::repeat(&[][..]));
        let of_graph = |(first, second): (&[Pair], &[Pair])| {
            let all = if experts.len() == 1 {
                first.to_vec()
            } else {
                in_turn(first, second)
            };
            let columns = [first, second].into_iter().filter(|it| !it.is_empty());
            Lists {
                columns: all.len() / first.len(),
                rows: add_list(&all, &|&(_, pair)| pair / pairs_per_row),
                experts: add_list(&all, &|&(expert, _)| expert),
                places: columns.map(|it| add_list(it, &|&(_, pair)| pair)).collect(),
            }
        };
        first
            .chunks(layout.pairs / 2)
            .zip(seconds)
            .map(of_graph)
            .collect()
    };
    (bundles.iter().map(of_bundle).collect(), indices)
}
