//! A packed matrix: its bytes, and all that is needed to multiply or unpack them.

use super::call::{Call, Runnable};
use super::{Encode, Encoding, KernelChoice, Selection, Staging, row_gains};
use crate::base::{Error, FloatSlice, Result};
use crate::format::{ColumnOrder, Layout, MatrixPart, STRIP, Storage};
use crate::simd::{Isa, dispatch};
use crate::sys::{Buffer, with_default_float_mode};
use crate::tensor::{Role, StoredForm};
use std::ops::Range;
use std::sync::Arc;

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
    /// Whether a row's range is too wide for any kernel but the f32 one.
    needs_f32: bool,
    /// `None` if the weights were quantized at load.
    origin: Option<Origin>,
}

/// One call of a kernel on a [`PackedMatrix`].
pub(crate) struct StripProduct<'a> {
    pub strips: Range<usize>,
    /// The count of tokens that chooses the kernel. `records` may be only some of them.
    pub tokens: usize,
    /// In the matrix's encoding for that count.
    pub records: &'a [&'a [u8]],
    /// The weights that this thread is likely to read next.
    pub next: *const u8,
    /// `[token][row]`, without the bias.
    pub out: &'a mut [f32],
    pub scratch: &'a mut [u8],
}

impl<'m> PackedMatrix<'m> {
    pub(super) fn new(form: MatrixForm, origin: Option<Origin>, memory: Memory<'m>) -> Self {
        assert_eq!(memory.bytes().len(), form.bytes());
        let needs_f32 = row_gains::needs_f32(&form.layout, memory.bytes());
        Self {
            form,
            memory,
            needs_f32,
            origin,
        }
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
        Ok(Self::new(
            form,
            origin,
            self.memory.slice(self.strip_bytes(&strips)),
        ))
    }

    /// The same weights, multiplied by other kernels.
    pub fn with_kernels(mut self, kernels: &mut KernelChoice) -> Result<Self> {
        self.form.kernels = kernels.select(self.form.kernels.table())?;
        Ok(self)
    }

    /// Bytes of the checkpoint's tensor with this role, if [`Self::unpack`] can write it.
    pub fn stored_bytes(&self, role: Role) -> Option<usize> {
        Some(self.stored_form(role)?.bytes)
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

    fn kernel(&self, tokens: usize) -> &Runnable {
        self.form.kernels.pick(tokens, self.needs_f32)
    }

    /// What the kernel for this many tokens reads.
    pub(crate) fn encoding(&self, tokens: usize) -> Encoding {
        self.kernel(tokens).encoding()
    }

    /// Encodes one of `tokens` tokens, with its inputs in this matrix's order.
    pub(crate) fn encode(
        &self,
        tokens: usize,
        token: FloatSlice,
        staging: &mut Staging,
        record: &mut [u8],
    ) {
        let isa = self.form.isa();
        let values = staging.load(isa, token, self.form.order.as_ref(), self.form.layout.steps);
        dispatch(
            isa,
            Encode {
                encoding: self.encoding(tokens),
                values,
                keep_residuals: true,
                record,
            },
        );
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

    pub(crate) fn multiply_strips(&self, product: StripProduct) {
        let StripProduct {
            strips,
            tokens,
            records,
            next,
            out,
            scratch,
        } = product;
        self.kernel(tokens).run(Call {
            layout: &self.form.layout,
            weights: self.strips(&strips),
            next,
            records,
            out,
            scratch,
        });
    }
}

impl AsRef<MatrixForm> for PackedMatrix<'_> {
    fn as_ref(&self) -> &MatrixForm {
        &self.form
    }
}
