//! A packed matrix: its bytes, and all that is needed to multiply or unpack them.

use super::{
    KernelChoice, Multiplier, Position, Profile, SecondPasses, Selection, Tier, row_gains,
    survey_all,
};
use crate::base::{Error, Result};
use crate::format::{ColumnOrder, Grouping, IndexMap, Layout, MatrixPart, STRIP, Storage};
use crate::simd::Isa;
use crate::sys::{Buffer, Threads, with_default_float_mode};
use crate::tensor::{Role, StoredForm};
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

/// If over one panel in this many is odd, the exact kernel is quicker than mending them all.
const MOST_ODD_SHARE: usize = 4;

/// What is known of a matrix before it is packed.
#[derive(Clone)]
pub struct MatrixForm {
    pub(crate) outputs: usize,
    /// Values in a token.
    pub(crate) inputs: usize,
    pub(crate) layout: Layout,
    pub(crate) kernels: Arc<Selection>,
    /// The input that each column reads, unless that is the one in its own place.
    pub(crate) order: Option<ColumnOrder>,
    /// The stored column of each packed one, which tells the padding.
    pub(crate) columns: IndexMap,
    /// What the packed weights are to be multiplied by.
    pub(crate) factor: f32,
    /// Padded to whole strips.
    pub(crate) bias: Option<Arc<[f32]>>,
}

impl MatrixForm {
    pub(crate) fn strips(&self) -> usize {
        self.outputs.div_ceil(STRIP)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.strips() * self.layout.strip_bytes()
    }

    pub(crate) fn isa(&self) -> Isa {
        self.kernels.isa()
    }
}

/// Where the bytes of a matrix are.
#[derive(Clone)]
pub enum Memory<'m> {
    Borrowed(&'m [u8]),
    /// A range of a buffer that other matrices share.
    Owned(Arc<Buffer>, Range<usize>),
}

impl Memory<'_> {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(buffer, range) => &buffer[range.clone()],
        }
    }

    fn slice(&self, within: Range<usize>) -> Self {
        match self {
            Self::Borrowed(bytes) => Self::Borrowed(&bytes[within]),
            Self::Owned(buffer, range) => Self::Owned(
                buffer.clone(),
                range.start + within.start..range.start + within.end,
            ),
        }
    }
}

/// How a checkpoint stored the matrix.
#[derive(Clone)]
pub(super) struct Origin {
    pub storage: Arc<dyn Storage>,
    pub part: MatrixPart,
    pub forms: Arc<[(Role, StoredForm)]>,
}

/// Weights in the packed layout of their format. It refers to none of the tensors that they came
/// from.
#[derive(Clone)]
pub struct PackedMatrix<'m> {
    pub(crate) form: MatrixForm,
    pub(crate) memory: Memory<'m>,
    /// It is empty until [`survey_all`] has run.
    pub(crate) profile: Profile,
    /// In order. See [`row_gains`].
    odd_panels: Vec<usize>,
    /// Of [`Self::multiply`].
    pub(crate) second_passes: Arc<SecondPasses>,
    /// `None` if the weights were quantized at load.
    origin: Option<Origin>,
}

impl<'m> PackedMatrix<'m> {
    pub(super) fn new(form: MatrixForm, origin: Option<Origin>, memory: Memory<'m>) -> Self {
        assert_eq!(memory.bytes().len(), form.bytes());
        Self {
            odd_panels: row_gains::odd_panels(&form.layout, memory.bytes()),
            profile: Profile::default(),
            second_passes: Arc::default(),
            form,
            memory,
            origin,
        }
    }

    /// The matrix with the profile for a position.
    pub(crate) fn surveyed(mut self, threads: &Threads, position: Position) -> Result<Self> {
        survey_all(threads, &mut [(&mut self, position)])?;
        Ok(self)
    }

    /// See [`Profile::precede`]. Both must have been surveyed.
    pub(crate) fn precede(&mut self, next: &Self) {
        self.profile.precede(&next.profile);
    }

    /// Outputs and inputs.
    pub fn shape(&self) -> [usize; 2] {
        [self.form.outputs, self.form.inputs]
    }

    /// The packed bytes.
    pub fn bytes(&self) -> &[u8] {
        self.memory.bytes()
    }

    /// Some rows, on the same memory, such as gate or up of a matrix that holds both. They must
    /// start at a multiple of 32, and end at one or with the matrix.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        self.unsurveyed_rows(rows)?
            .surveyed(&Threads::new(1)?, Position::Last)
    }

    /// [`Self::rows`], for a caller that will survey them.
    pub(crate) fn unsurveyed_rows(&self, rows: Range<usize>) -> Result<Self> {
        let outputs = self.form.outputs;
        let is_edge = |row: usize| row == outputs || (row < outputs && row.is_multiple_of(STRIP));
        if rows.is_empty() || !is_edge(rows.start) || !is_edge(rows.end) {
            let expected = format!("whole strips of {STRIP} within {outputs}");
            return Err(Error::mismatch("rows", expected, format_args!("{rows:?}")));
        }
        let strips = rows.start / STRIP..rows.end.div_ceil(STRIP);
        let mut form = self.form.clone();
        form.outputs = rows.len();
        form.bias = self.bias(&strips).map(Arc::from);
        let mut origin = self.origin.clone();
        if let Some(origin) = &mut origin {
            let first = origin.part.rows.range.start;
            origin.part.rows.range = first + rows.start..first + rows.end;
        }
        let memory = self.memory.slice(self.strip_bytes(&strips));
        Ok(Self::new(form, origin, memory))
    }

    /// Adds `bias`, which has a value for each output, to every product.
    pub(crate) fn set_bias(&mut self, bias: &[f32]) {
        let mut padded = bias.to_vec();
        padded.resize(self.form.strips() * STRIP, 0.0);
        self.form.bias = Some(padded.into());
    }

    /// The same weights, multiplied by other kernels.
    pub fn with_kernels(mut self, kernels: &mut KernelChoice) -> Result<Self> {
        self.form.kernels = kernels.select(self.form.kernels.table(), &self.form.layout)?;
        Ok(self)
    }

    /// Bytes of the checkpoint's tensor with this role, if [`Self::unpack`] can write it.
    pub fn stored_bytes(&self, role: Role) -> Option<usize> {
        Some(self.stored_form(role)?.bytes)
    }

    /// `None` if the matrix is not just the checkpoint's codes and scales.
    pub(crate) fn grouping(&self) -> Option<Grouping> {
        let origin = self.origin.as_ref()?;
        origin.storage.grouping(&origin.part)
    }

    fn stored_form(&self, role: Role) -> Option<&StoredForm> {
        let mut forms = self.origin.as_ref()?.forms.iter();
        forms.find(|(own, _)| *own == role).map(|(_, form)| form)
    }

    /// Writes the codes, scales or zero points into a row-major tensor of the type and shape that
    /// the checkpoint had. Bits that held no value of this matrix, such as padding, are left as
    /// they are.
    pub fn unpack(&self, role: Role, tensor: &mut [u8]) -> Result<()> {
        let Some(origin) = &self.origin else {
            return Err(Error::unsupported(
                "weights that were quantized at load cannot be unpacked",
            ));
        };
        let Some(form) = self.stored_form(role) else {
            return Err(Error::invalid(format_args!(
                "this matrix holds no tensor of {role:?}"
            )));
        };
        let to = &mut form.writer(tensor)?;
        with_default_float_mode(|| origin.storage.unpack(role, &origin.part, self.bytes(), to))
    }

    /// The matrix with the kernel of a tier for this many tokens.
    #[inline]
    pub(crate) fn multiplier(&self, tier: Tier, tokens: usize) -> Multiplier<'_> {
        let tier = if self.is_too_odd() { Tier::Exact } else { tier };
        Multiplier {
            matrix: self,
            kernel: self.form.kernels.pick(tier, tokens),
        }
    }

    fn is_too_odd(&self) -> bool {
        self.odd_panels.len() * MOST_ODD_SHARE > self.panels()
    }

    /// The odd ones of some panels, counted from the first of those.
    pub(super) fn odd_panels_in(
        &self,
        panels: Range<usize>,
    ) -> impl Iterator<Item = usize> + Clone {
        let first = self.odd_panels.partition_point(|&odd| odd < panels.start);
        let from_first = self.odd_panels[first..].iter();
        let within = from_first.take_while(move |&&odd| odd < panels.end);
        within.map(move |odd| odd - panels.start)
    }

    pub(super) fn panels(&self) -> usize {
        2 * self.form.strips()
    }

    pub(super) fn panel(&self, index: usize) -> &[u8] {
        let bytes = self.form.layout.panel_bytes;
        &self.bytes()[index * bytes..][..bytes]
    }

    fn strip_bytes(&self, strips: &Range<usize>) -> Range<usize> {
        let bytes = self.form.layout.strip_bytes();
        strips.start * bytes..strips.end * bytes
    }

    /// The packed bytes of some strips.
    #[inline]
    pub(crate) fn strips(&self, strips: &Range<usize>) -> &[u8] {
        &self.bytes()[self.strip_bytes(strips)]
    }

    /// The bias of some strips.
    #[inline]
    pub(crate) fn bias(&self, strips: &Range<usize>) -> Option<&[f32]> {
        let bias = self.form.bias.as_ref()?;
        Some(&bias[strips.start * STRIP..strips.end * STRIP])
    }
}

/// Warns if some of a layer's panels will run on a slower kernel than the others.
pub fn report_odd_panels<'a>(
    layer: impl Display,
    matrices: impl Iterator<Item = &'a PackedMatrix<'a>>,
) {
    let mut panels = 0;
    let mut slow = 0;
    for matrix in matrices.filter(|matrix| matrix.form.kernels.rounds()) {
        panels += matrix.panels();
        slow += match matrix.is_too_odd() {
            true => matrix.panels(),
            false => matrix.odd_panels.len(),
        };
    }
    if slow > 0 {
        log::warn!(
            "{layer}: {slow} of {panels} panels of 16 rows fall back to the slower f32 kernel, for \
             rows whose weights are very uneven, tiny or huge"
        );
    }
}

impl AsRef<MatrixForm> for PackedMatrix<'_> {
    fn as_ref(&self) -> &MatrixForm {
        &self.form
    }
}

/// A buffer in which matrices lie one after another.
pub(crate) struct Room {
    buffer: Arc<Buffer>,
    taken: usize,
}

impl Room {
    pub fn new(buffer: Arc<Buffer>) -> Self {
        Self { buffer, taken: 0 }
    }

    /// The memory of the next matrix.
    pub fn take(&mut self, bytes: usize) -> Memory<'static> {
        let start = self.taken;
        self.taken += bytes;
        Memory::Owned(self.buffer.clone(), start..self.taken)
    }
}
