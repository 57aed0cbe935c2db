//! A format's kernel table. A backend builds one for each of its formats, which compiles the
//! kernels in its own crate, for every target whose tuning lists their method.
#![allow(unsafe_code)]

use super::call::Call;
use super::encoding::Encoding;
use super::kernels::along_columns::ColumnKernel;
use super::kernels::along_rows::Products;
use super::kernels::along_rows::{Bf16Pairs, Widened};
#[cfg(x86_kernels)]
use super::kernels::amx;
use super::kernels::bf16_stream::Bf16Tile;
use super::kernels::direct::DirectKernel;
use super::kernels::exact::{self, Peaks};
use super::kernels::f32_stream::F32Tile;
use super::kernels::i8_stream::I8Tile;
#[cfg(x86_kernels)]
use super::kernels::span::block_k_tiles;
use super::kernels::stage::Stager;
use super::kernels::{along_columns, along_rows, direct, i8_slab, i16_slab, stream};
use crate::format::{
    Block, ByteFormat, Centred, FloatCode, Format, Grouped, InPlaceFormat, K_TILE, Layout,
    WHOLE_BLOCK, decoded_layout,
};
use crate::simd::{Isa, LANES, LINE, Method, Simd, Target, TargetVisitor, visit_targets};
use std::fmt;
use std::marker::PhantomData;

/// One entry of a table.
pub struct Kernel {
    pub(super) method: Method,
    pub(super) target: Target,
    pub(super) encoding: Encoding,
    /// The CPU must have `target`, and the call must be checked for the table and `encoding`.
    pub(super) entry: unsafe fn(&mut Call),
    /// The kernel's form for a few tokens, on rows in place that are not staged.
    pub(super) direct: Option<DirectKernel>,
    /// The kernel's form for floats in place that are stored as `[K, N]`.
    pub(super) along_columns: Option<ColumnKernel>,
}

impl Kernel {
    /// The kernel's arithmetic.
    pub fn method(&self) -> Method {
        self.method
    }

    /// The form of its activations.
    #[cfg(any(test, feature = "selftest"))]
    pub(crate) fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// The CPU features that it needs.
    pub fn target(&self) -> Target {
        self.target
    }
}

type Expand = fn(Isa, &Layout, &[u8], usize, &mut [[f32; LANES]]) -> Peaks;

/// The kernels of one [`Format`]. It prints as its name, with its group if that is under 32.
pub struct KernelTable {
    name: &'static str,
    pub(super) group: usize,
    kernels: Vec<Kernel>,
    pub(super) largest_value: f32,
    pub(super) largest_i16_factor: f32,
    pub(super) i16_bias: f32,
    pub(crate) has_minimum: bool,
    pub(super) is_slow_to_decode: bool,
    pub(super) is_float: bool,
    pub(super) fits_bf16: bool,
    pub(super) has_short_i16_decoder: bool,
    pub(super) reads: fn(&Layout) -> bool,
    pub(super) add_outliers: fn(Isa, Encoding, &mut Call),
    pub(super) expand: Expand,
    /// What turns stored rows into the panels that these kernels read, if anything can.
    pub(super) in_place: Option<InPlace>,
}

/// How a table's panels are made from rows that stay in place.
#[derive(Clone, Copy)]
pub(super) struct InPlace {
    pub stager: Stager,
    /// The layout of a staged panel with one K tile.
    pub k_tile: Layout,
}

impl KernelTable {
    /// Starts with the kernels that need only [`Format::value`]: f32, i16, and BF16 tiles.
    ///
    /// Cache files record `name`.
    pub fn of<F: Format>(name: &'static str) -> TableBuilder<F> {
        const {
            assert!(matches!(F::GROUP, 8 | 16 | 32 | WHOLE_BLOCK));
            assert!(!F::PLAIN_BF16 || F::K_TILE_BYTES == K_TILE / 2 * LINE);
            if let Block::Fixed { columns, .. } = F::BLOCK {
                assert!(columns.is_multiple_of(K_TILE) && K_TILE <= columns && columns <= 256);
            }
        };
        let table = Self {
            name,
            group: F::GROUP,
            kernels: Vec::new(),
            largest_value: F::LARGEST_VALUE,
            largest_i16_factor: F::LARGEST_I16_FACTOR,
            i16_bias: F::I16_BIAS,
            has_minimum: F::HAS_MINIMUM,
            is_slow_to_decode: F::IS_SLOW_TO_DECODE,
            is_float: F::IS_FLOAT,
            fits_bf16: F::FITS_BF16,
            has_short_i16_decoder: i16_slab::has_short_decoder::<F>(),
            reads: |layout| layout.known_to::<F>() == *layout,
            add_outliers: exact::add_outliers::<F>,
            expand: exact::expand::<F>,
            in_place: None,
        };
        let mut builder = TableBuilder {
            table,
            format: PhantomData,
        };
        visit_targets(&mut Required(&mut builder));
        #[cfg(x86_kernels)]
        builder.add(
            Method::AmxBf16,
            Target::Amx,
            Encoding::Bf16,
            amx::bf16::run::<F>,
        );
        builder
    }

    /// The kernels for the stored blocks of `F`, where they lie. All formats share their products.
    pub fn in_place<F: InPlaceFormat>(name: &'static str) -> Self {
        const { assert!(F::Packed::GROUP == 16 || F::Packed::GROUP == K_TILE) };
        const { assert!(matches!(F::MIDDLE_CODE, 2..=128)) };
        const { assert!(F::Packed::LARGEST_UNSIGNED <= 2 * F::MIDDLE_CODE as usize) };
        // `Centred` moves such a middle code up to exactly 128.
        const { assert!(!F::Packed::HAS_MINIMUM || F::MIDDLE_CODE.is_power_of_two()) };
        let mut table = match (F::Packed::GROUP, F::Packed::HAS_MINIMUM) {
            (16, false) => Self::of::<Centred<16, false>>(name).table,
            (16, true) => Self::of::<Centred<16, true>>(name).table,
            (_, false) => Self::of::<Centred<K_TILE, false>>(name).table,
            (_, true) => Self::of::<Centred<K_TILE, true>>(name).table,
        };
        table.i16_bias = F::Packed::I16_BIAS;
        table.in_place = Some(InPlace {
            stager: Stager::of_blocks::<F>(),
            k_tile: decoded_layout(F::Packed::GROUP, K_TILE).with_variant(F::MIDDLE_CODE),
        });
        let mut builder = TableBuilder::<F::Packed> {
            table,
            format: PhantomData,
        };
        visit_targets(&mut BytesInPlace::<F>(&mut builder));
        #[cfg(x86_kernels)]
        // ggml itself rounds tokens finely for the other types, so there we would be the coarser.
        if const { F::Packed::HAS_MINIMUM || block_k_tiles::<F>() > 1 } {
            builder.add(
                Method::AmxI8Rounded,
                Target::Amx,
                Encoding::I8By64,
                amx::rounded::entry(F::Packed::GROUP),
            );
        }
        builder.table
    }

    /// The kernels for plain floats, where they lie.
    pub fn of_floats_in_place<C: FloatCode>(name: &'static str) -> Self {
        let mut builder = Self::of::<Grouped<C>>(name);
        builder.table.in_place = Some(InPlace {
            stager: Stager::of_words::<Grouped<C>>(),
            k_tile: Layout::new(K_TILE, K_TILE, 0, Grouped::<C>::K_TILE_BYTES),
        });
        visit_targets(&mut DirectFloats(&mut builder));
        builder.table
    }

    /// See [`has_long_groups`].
    pub(super) fn has_long_groups(&self, layout: &Layout) -> bool {
        has_long_groups(self.group, layout)
    }

    /// The weights that share a scale, if those are fewer than a K tile.
    pub fn short_group(&self) -> Option<usize> {
        (self.group < K_TILE).then_some(self.group)
    }

    /// The name of the format.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Every entry.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }
}

/// Whether a matrix's K tiles come in pairs that share their scales, given its [`Format::GROUP`].
#[inline(always)]
pub(super) fn has_long_groups(group: usize, layout: &Layout) -> bool {
    group == WHOLE_BLOCK
        && layout.k_tiles.is_multiple_of(2)
        && layout.block_k_tiles.is_multiple_of(2)
}

impl fmt::Display for KernelTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.short_group() {
            Some(group) => f.pad(&format!("{}/{group}", self.name)),
            None => f.pad(self.name),
        }
    }
}

/// A [`KernelTable`] to which faster kernels can be added.
pub struct TableBuilder<F> {
    table: KernelTable,
    format: PhantomData<F>,
}

impl<F: Format> TableBuilder<F> {
    /// Adds the f32 kernel that leaves [`Format::VALUE_SHIFT`] in the weights.
    pub fn prescaled(mut self) -> Self {
        const { assert!(!F::HAS_MINIMUM, "a minimum has no shift") };
        visit_targets(&mut Prescaled(&mut self));
        self
    }

    /// The finished table.
    pub fn build(self) -> KernelTable {
        self.table
    }

    fn add(
        &mut self,
        method: Method,
        target: Target,
        encoding: Encoding,
        entry: unsafe fn(&mut Call),
    ) {
        self.table.kernels.push(Kernel {
            method,
            target,
            encoding,
            entry,
            direct: None,
            along_columns: None,
        });
    }

    /// Adds the forms of a kernel that read floats where they lie.
    fn add_floats_in_place<S: Simd, P: Products>(&mut self) {
        let kernel = self.kernel_mut(P::METHOD, S::TARGET);
        kernel.direct = Some(along_rows::kernel::<S, P>());
        kernel.along_columns = Some(along_columns::kernel::<S, P>());
    }

    fn kernel_mut(&mut self, method: Method, target: Target) -> &mut Kernel {
        let mut kernels = self.table.kernels.iter_mut();
        let kernel = kernels.find(|it| (it.method, it.target) == (method, target));
        kernel.expect("the kernel has been added")
    }
}

impl<F: ByteFormat> TableBuilder<F> {
    /// Adds the kernels that decode bytes in registers: `i8x2` and `i8`, and `amx-i8` where the groups allow it.
    /// The format's constants decide the rest: [`ByteFormat::USES_LOOKUPS`] and [`ByteFormat::AVOIDS_PAIRS`].
    pub fn bytes(mut self) -> Self {
        const { assert!(F::GROUP >= 16, "smaller groups are faster in f32") };
        visit_targets(&mut Bytes(&mut self));
        #[cfg(x86_kernels)]
        if const { F::GROUP >= K_TILE && !F::HAS_MINIMUM } {
            self.add(
                Method::AmxI8,
                Target::Amx,
                Encoding::I8By64,
                amx::i8::run::<F>,
            );
        }
        self
    }

    /// Adds `i8-slab`, which decodes bytes to memory once for many tokens. It pays where the decoder is long, as
    /// those of ggml's types are.
    pub fn byte_slabs(mut self) -> Self {
        visit_targets(&mut ByteSlabs(&mut self));
        self
    }
}

// Each condition below is a constant, so that a kernel is not compiled for the other targets.

const fn runs<S: Simd>(method: Method) -> bool {
    S::TUNING.kernel(method).is_some()
}

struct Required<'a, F>(&'a mut TableBuilder<F>);

impl<F: Format> TargetVisitor for Required<'_, F> {
    fn visit<S: Simd>(&mut self) {
        if const { runs::<S>(Method::F32) } {
            let entry = stream::run::<S, F32Tile<F, false>>;
            self.0.add(Method::F32, S::TARGET, Encoding::F32, entry);
        }
        if const { runs::<S>(Method::I16) } {
            let entry = i16_slab::run::<S, F>;
            self.0.add(Method::I16, S::TARGET, Encoding::I16, entry);
        }
        if const { runs::<S>(Method::Bf16) && F::PLAIN_BF16 } {
            let entry = stream::run::<S, Bf16Tile>;
            self.0.add(Method::Bf16, S::TARGET, Encoding::Bf16, entry);
        }
    }
}

struct Prescaled<'a, F>(&'a mut TableBuilder<F>);

impl<F: Format> TargetVisitor for Prescaled<'_, F> {
    fn visit<S: Simd>(&mut self) {
        if const { runs::<S>(Method::F32Prescaled) } {
            let entry = stream::run::<S, F32Tile<F, true>>;
            self.0
                .add(Method::F32Prescaled, S::TARGET, Encoding::Prescaled, entry);
        }
    }
}

struct ByteSlabs<'a, F>(&'a mut TableBuilder<F>);

impl<F: ByteFormat> TargetVisitor for ByteSlabs<'_, F> {
    fn visit<S: Simd>(&mut self) {
        const { assert!(F::GROUP >= K_TILE || F::GROUP == 16 && !I8Tile::<F, 1>::needs_pairs::<S>()) };
        if const { runs::<S>(Method::I8Slab) } {
            let encoding = I8Tile::<F, 1>::encoding::<S>();
            self.0
                .add(Method::I8Slab, S::TARGET, encoding, i8_slab::run::<S, F>);
        }
    }
}

struct DirectFloats<'a, C>(&'a mut TableBuilder<Grouped<C>>);

impl<C: FloatCode> TargetVisitor for DirectFloats<'_, C> {
    fn visit<S: Simd>(&mut self) {
        if const { runs::<S>(Method::F32) && !matches!(S::TARGET, Target::Portable) } {
            self.0.add_floats_in_place::<S, Widened<C>>();
        }
        if const { runs::<S>(Method::Bf16) && C::PLAIN_BF16 } {
            self.0.add_floats_in_place::<S, Bf16Pairs>();
        }
    }
}

struct BytesInPlace<'a, F: InPlaceFormat>(&'a mut TableBuilder<F::Packed>);

impl<F: InPlaceFormat> BytesInPlace<'_, F> {
    fn add<S: Simd, const BYTES: usize>(&mut self, method: Method) {
        let encoding = I8Tile::<F::Packed, BYTES>::encoding::<S>();
        self.0.add(
            method,
            S::TARGET,
            encoding,
            i8_slab::run_staged::<S, F::Packed, BYTES>,
        );
        // Each copy takes long to compile. AVX-VNNI uses that of AVX2, and few CPUs have AVX-512 without VNNI.
        if const { matches!(S::TARGET, Target::Avx2 | Target::Avx512Vnni) } {
            self.0.kernel_mut(method, S::TARGET).direct = Some(direct::of_blocks::<S, F, BYTES>());
        }
    }
}

impl<F: InPlaceFormat> TargetVisitor for BytesInPlace<'_, F> {
    fn visit<S: Simd>(&mut self) {
        if const { runs::<S>(Method::I8Slab) } {
            self.add::<S, 2>(Method::I8x2);
            // A staged panel is a slab, so the two methods of single bytes are one here.
            self.add::<S, 1>(Method::I8);
            let encoding = I8Tile::<F::Packed, 1>::encoding::<S>();
            self.0.add(
                Method::I8Slab,
                S::TARGET,
                encoding,
                i8_slab::run_staged::<S, F::Packed, 1>,
            );
        }
    }
}

struct Bytes<'a, F>(&'a mut TableBuilder<F>);

/// Whether the target `S` gets a kernel that multiplies the codes of `F` by activations of so many `BYTES`.
const fn streams_bytes<S: Simd, F: ByteFormat, const BYTES: usize>() -> bool {
    // A target that only adds faster look-ups would give any other format a copy of a kernel that it has.
    let is_copy = S::TUNING.only_for_lookups && !F::USES_LOOKUPS;
    let is_declined = F::AVOIDS_PAIRS && I8Tile::<F, BYTES>::needs_pairs::<S>();
    runs::<S>(I8Tile::<F, BYTES>::METHOD) && !is_copy && !is_declined
}

impl<F: ByteFormat> Bytes<'_, F> {
    fn add<S: Simd, const BYTES: usize>(&mut self) {
        const {
            assert!(
                F::GROUP >= K_TILE || F::AVOIDS_PAIRS || !I8Tile::<F, BYTES>::needs_pairs::<S>(),
                "groups of 16 with codes above 129 must set AVOIDS_PAIRS"
            )
        };
        if const { streams_bytes::<S, F, BYTES>() } {
            let (method, encoding) = (
                I8Tile::<F, BYTES>::METHOD,
                I8Tile::<F, BYTES>::encoding::<S>(),
            );
            (self.0).add(
                method,
                S::TARGET,
                encoding,
                stream::run::<S, I8Tile<F, BYTES>>,
            );
        }
    }
}

impl<F: ByteFormat> TargetVisitor for Bytes<'_, F> {
    fn visit<S: Simd>(&mut self) {
        self.add::<S, 2>();
        self.add::<S, 1>();
    }
}
