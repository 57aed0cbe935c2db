//! A matrix: its bytes, packed or in place, and all that is needed to multiply them.

use super::in_place::{StoredColumns, StoredRows};
use super::kernels::exact::Peaks;
use super::{
    Multiplier, Position, Residuals, SecondPasses, Selection, Tier, WeightStats, measure_all,
    row_scales,
};
use crate::base::Result;
use crate::format::{
    ColumnOrder, Grouping, IndexMap, K_TILE, Layout, MatrixPart, N_TILE, Quantizer, Storage,
};
use crate::simd::{Isa, LANES};
use crate::sys::{Buffer, Threads};
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// If over one panel in this many is odd, the exact kernel is quicker than mending them all.
const MOST_ODD_SHARE: usize = 4;
/// A layer is reported if over one panel in this many is slow. Trained models have a few.
const REPORTED_ODD_SHARE: usize = 8;

/// What is known of a matrix before any weight is read.
#[derive(Clone)]
pub struct MatrixForm {
    pub(crate) outputs: usize,
    /// Values in a token.
    pub(crate) inputs: usize,
    /// The layout of the panels, as they are packed or staged.
    pub(crate) layout: Layout,
    /// Bytes that a product reads for one N tile.
    pub(crate) n_tile_bytes: usize,
    pub(crate) is_in_place: bool,
    /// Whether the matrix is in place, and stored as `[K, N]`.
    pub(crate) is_inputs_first: bool,
    /// Whether the matrix is an expert's down, whose input is activations rather than hidden states.
    pub(crate) reads_activations: bool,
    pub(crate) kernels: Arc<Selection>,
    /// The input that each column reads, unless that is the one in its own place.
    pub(crate) order: Option<ColumnOrder>,
    /// The stored column of each packed one, which tells the padding.
    pub(crate) columns: IndexMap,
    /// What the packed weights are to be multiplied by.
    pub(crate) factor: f32,
    /// Padded to whole N tiles.
    pub(crate) bias: Option<Arc<[f32]>>,
}

impl MatrixForm {
    pub(crate) fn n_tiles(&self) -> usize {
        self.outputs.div_ceil(N_TILE)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.n_tiles() * self.n_tile_bytes
    }

    pub(crate) fn isa(&self) -> Isa {
        self.kernels.isa()
    }

    #[inline]
    pub(crate) fn residuals(&self) -> Residuals {
        self.kernels.residuals(self.reads_activations)
    }
}

/// Where the bytes of a matrix are.
#[derive(Clone)]
pub enum Memory<'m> {
    /// A range of a buffer that other matrices may share.
    Packed(Arc<Buffer>, Range<usize>),
    /// The stored rows themselves.
    InPlace(StoredRows<'m>),
    /// Floats in place that are stored the other way round. Only [unrounded](super::Guarantee::Unrounded)
    /// products read those.
    InputsFirst(StoredColumns<'m>),
}

impl<'m> Memory<'m> {
    #[inline]
    pub(super) fn columns(&self) -> Option<&StoredColumns<'m>> {
        match self {
            Self::InputsFirst(columns) => Some(columns),
            _ => None,
        }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Packed(buffer, range) => &buffer[range.clone()],
            Self::InPlace(rows) => rows.bytes,
            Self::InputsFirst(columns) => columns.bytes,
        }
    }
}

/// The [row scales](row_scales) of a matrix, and the panels that they do not suit.
#[derive(Clone)]
pub(super) struct RowScales {
    /// The row scales of each panel. The list is empty if the panels are packed, since those hold their own.
    pub of_panels: Vec<[f32; LANES]>,
    /// The indices of the odd panels, in order.
    pub odd_panels: Vec<usize>,
}

/// How a checkpoint stored the matrix.
#[derive(Clone)]
pub(super) struct Origin {
    pub storage: Arc<dyn Storage>,
    pub part: MatrixPart,
}

/// Weights that kernels can multiply. A packed matrix refers to none of the tensors that it came from. One
/// in place borrows their bytes, and reads none of them before its first product.
#[derive(Clone)]
pub struct Matrix<'m> {
    pub(crate) form: MatrixForm,
    pub(crate) memory: Memory<'m>,
    /// Packing sets this. In place, the first product that needs it does.
    pub(super) row_scales: OnceLock<RowScales>,
    /// Loading sets this. In place, the first product whose error is estimated does.
    pub(crate) stats: OnceLock<WeightStats>,
    /// Counted where the matrix is a dense layer.
    pub(crate) second_passes: Arc<SecondPasses>,
    /// `None` if the weights were quantized at load, or are in place.
    origin: Option<Origin>,
    /// What has made the codes, if the weights were quantized at load.
    pub(super) quantizer: Option<Quantizer>,
}

impl<'m> Matrix<'m> {
    pub(super) fn new(form: MatrixForm, origin: Option<Origin>, memory: Memory<'m>) -> Self {
        let row_scales = OnceLock::new();
        if !form.is_in_place {
            assert_eq!(memory.bytes().len(), form.bytes());
            let panels = memory.bytes().chunks_exact(form.layout.panel_bytes);
            row_scales.get_or_init(|| RowScales {
                of_panels: Vec::new(),
                odd_panels: row_scales::odd_panels(panels.map(row_scales::of)),
            });
        }
        Self {
            row_scales,
            stats: OnceLock::new(),
            second_passes: Arc::default(),
            form,
            memory,
            origin,
            quantizer: None,
        }
    }

    /// The matrix with its [statistics](WeightStats) measured, for use as a dense layer.
    pub(crate) fn measured(self, threads: &Threads) -> Result<Self> {
        Self::measure_each(threads, &[&self])?;
        Ok(self)
    }

    /// Measures the [statistics](WeightStats) of each matrix, for use as a dense layer.
    pub(crate) fn measure_each(threads: &Threads, matrices: &[&Self]) -> Result<()> {
        let all = Vec::from_iter(matrices.iter().map(|&matrix| (matrix, Position::Last)));
        for (matrix, stats) in matrices.iter().zip(measure_all(threads, &all)?) {
            matrix.stats.get_or_init(|| stats);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn stats(&self) -> &WeightStats {
        let stats = self.stats.get();
        stats.expect("a matrix is measured before an error is estimated")
    }

    /// Outputs and inputs.
    pub fn shape(&self) -> [usize; 2] {
        [self.form.outputs, self.form.inputs]
    }

    /// The packed bytes, or those that it borrows.
    pub fn bytes(&self) -> &[u8] {
        self.memory.bytes()
    }

    /// `None` if the matrix is not just the checkpoint's codes and scales.
    pub(crate) fn grouping(&self) -> Option<Grouping> {
        let origin = self.origin.as_ref()?;
        origin.storage.grouping(&origin.part)
    }

    /// The matrix with the kernel of a tier for this many tokens.
    #[inline]
    pub(crate) fn multiplier(&self, tier: Tier, tokens: usize) -> Multiplier<'_> {
        let tier = match self.form.reads_activations && tier.is_first() {
            true => self.form.kernels.tier_of_activations(),
            false => tier,
        };
        let with_kernel_of = |tier: Tier| {
            let kernel = self.form.kernels.pick(tier, tokens);
            Multiplier {
                matrix: self,
                kernel,
                tokens,
                goes_direct: tier.is_first() && kernel.goes_direct(tokens),
            }
        };
        let usual = with_kernel_of(tier);
        match usual.heeds_odd_panels() && self.is_too_odd() {
            true => with_kernel_of(Tier::Exact),
            false => usual,
        }
    }

    #[inline]
    fn is_too_odd(&self) -> bool {
        self.odd_panels().len() * MOST_ODD_SHARE > self.panels()
    }

    /// The panels that are multiplied in f32. None is listed until the row scales are known.
    #[inline]
    pub(super) fn odd_panels(&self) -> &[usize] {
        self.row_scales
            .get()
            .map_or(&[], |row_scales| &row_scales.odd_panels)
    }

    /// The row scales of a panel's rows.
    #[inline]
    pub(super) fn row_scales(&self, panel: usize) -> [f32; LANES] {
        if !self.form.is_in_place {
            return row_scales::of(self.panel(panel));
        }
        let row_scales = self.row_scales.get();
        row_scales
            .expect("they are found before they are used")
            .of_panels[panel]
    }

    /// Writes a panel's weights from `first_k_tile` on, one column to each element of `columns`.
    /// `first_k_tile` must be a multiple of 8.
    pub(super) fn expand(
        &self,
        panel: usize,
        first_k_tile: usize,
        columns: &mut [[f32; LANES]],
    ) -> Peaks {
        let (isa, layout) = (self.form.isa(), &self.form.layout);
        let expand = self.form.kernels.table().expand;
        let Memory::InPlace(rows) = &self.memory else {
            return expand(isa, layout, self.panel(panel), first_k_tile, columns);
        };
        let mut peaks = Peaks::default();
        let k_tiles = first_k_tile..first_k_tile + columns.len() / K_TILE;
        rows.each_staged(isa, layout, panel, k_tiles, |k_tile, layout, staged| {
            let columns = &mut columns[(k_tile - first_k_tile) * K_TILE..][..layout.columns()];
            peaks.merge(&expand(isa, layout, staged, 0, columns));
        });
        peaks
    }

    pub(super) fn panels(&self) -> usize {
        2 * self.form.n_tiles()
    }

    /// The bytes of a packed panel.
    pub(super) fn panel(&self, index: usize) -> &[u8] {
        debug_assert!(!self.form.is_in_place);
        let bytes = self.form.layout.panel_bytes;
        &self.bytes()[index * bytes..][..bytes]
    }

    /// The address at which a product with an N tile starts to read.
    #[inline]
    pub(super) fn address_of(&self, n_tile: usize) -> *const u8 {
        match &self.memory {
            Memory::InPlace(rows) => rows.address_of(n_tile * N_TILE),
            Memory::InputsFirst(columns) => columns.address_of(0, n_tile),
            packed => (packed.bytes().as_ptr()).wrapping_add(n_tile * self.form.n_tile_bytes),
        }
    }

    /// The bytes of some packed N tiles.
    #[inline]
    pub(super) fn n_tiles(&self, n_tiles: &Range<usize>) -> &[u8] {
        let bytes = self.form.n_tile_bytes;
        &self.bytes()[n_tiles.start * bytes..n_tiles.end * bytes]
    }

    /// The bias of some N tiles.
    #[inline]
    pub(crate) fn bias(&self, n_tiles: &Range<usize>) -> Option<&[f32]> {
        let bias = self.form.bias.as_ref()?;
        Some(&bias[n_tiles.start * N_TILE..n_tiles.end * N_TILE])
    }
}

/// Warns if so many of a layer's panels will run on a slower kernel that the weights look damaged.
pub fn report_odd_panels<'a>(layer: impl Display, matrices: impl Iterator<Item = &'a Matrix<'a>>) {
    let mut panels = 0;
    let mut slow = 0;
    for matrix in matrices.filter(|matrix| matrix.form.kernels.rounds()) {
        panels += matrix.panels();
        slow += match matrix.is_too_odd() {
            true => matrix.panels(),
            false => matrix.odd_panels().len(),
        };
    }
    if slow * REPORTED_ODD_SHARE > panels {
        log::warn!(
            target: super::FALLBACKS,
            "{layer}: {slow} of {panels} panels of 16 rows fall back to the slower f32 kernel, for \
             rows whose weights are very uneven, tiny or huge; trained weights seldom are, so check \
             the checkpoint and its scales"
        );
    }
}

impl AsRef<MatrixForm> for Matrix<'_> {
    fn as_ref(&self) -> &MatrixForm {
        &self.form
    }
}

/// A buffer in which matrices lie one after another.
pub(crate) struct Arena {
    buffer: Arc<Buffer>,
    taken: usize,
}

impl Arena {
    pub fn new(buffer: Arc<Buffer>) -> Self {
        Self { buffer, taken: 0 }
    }

    /// The memory of the next matrix.
    pub fn take(&mut self, bytes: usize) -> Memory<'static> {
        let start = self.taken;
        self.taken += bytes;
        Memory::Packed(self.buffer.clone(), start..self.taken)
    }
}
