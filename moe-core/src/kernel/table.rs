//! A format's kernel table. A backend builds one for each of its decoders, which instantiates the loops in its crate.

use super::encode::Encoding;
use super::floats::Floats;
use super::format::{Format, Integer};
use super::switch::Method;
use super::{Call, Kernel, Peaks, exact, stream};
use crate::Isa;
use crate::pack::layout::{Layout, Scale};
use crate::simd::{LANES, Portable, Simd};
#[cfg(x86_kernels)]
use {
    super::{bytes::Bytes, floats::DotBf16, tiles_bf16, tiles_int8, words},
    crate::simd::x86::{Amx, Avx2, Avx512, Avx512Bf16, Avx512Vbmi, Avx512Vnni, AvxVnni},
};

type Expand = fn(Isa, &Layout, &[u8], usize, &mut [[f32; LANES]]) -> Peaks;

/// A decoder with the kernels made from it.
pub struct Codec {
    name: &'static str,
    pub(crate) bits: usize,
    pub(crate) zeros: bool,
    pub(crate) largest: f32,
    pub(crate) headroom: f32,
    pub(crate) is_integer: bool,
    kernels: Vec<Kernel>,
    pub(super) add_loud: fn(Isa, Encoding, &mut Call),
    pub(crate) expand: Expand,
}

/// Adds an entry for each x86 target; in `$entry`, `S` names that target.
macro_rules! add {
    ($codec:ident, $method:ident on $($target:ident)* => $entry:expr) => {$(
        #[cfg(x86_kernels)]
        {
            type S = $target;
            $codec.kernels.push(Kernel { method: Method::$method, target: S::TARGET, entry: $entry });
        }
    )*};
}

impl Codec {
    /// The kernels that every format has: the scalar reference, f32 vectors, 16-bit words and BF16 tiles.
    pub fn new<F: Format>(name: &'static str) -> Self {
        const {
            assert!(
                matches!(F::BITS, 4 | 8 | 16 | 32)
                    && (!F::PLAIN_BF16 || F::BITS == 16 && !F::ZEROS)
            )
        };
        let reference = stream::run::<Portable, Floats<F, false>>;
        let mut codec = Self {
            name,
            bits: F::BITS,
            zeros: F::ZEROS,
            largest: F::LARGEST,
            headroom: F::HEADROOM,
            is_integer: false,
            kernels: vec![Kernel {
                method: Method::Floats,
                target: Portable::TARGET,
                entry: reference,
            }],
            add_loud: exact::add_loud::<F>,
            expand: exact::expand::<F>,
        };
        add!(codec, Floats on Avx2 Avx512 => stream::run::<S, Floats<F, false>>);
        add!(codec, Words on Avx2 AvxVnni Avx512 Avx512Vnni => words::run::<S, F>);
        add!(codec, TilesBf16 on Amx => tiles_bf16::run::<F>);
        if F::PLAIN_BF16 {
            add!(codec, DotBf16 on Avx512Bf16 => stream::run::<S, DotBf16>);
        }
        codec
    }

    /// Adds the f32 kernel that leaves the decoder's shift in place.
    pub fn lifted<F: Format>(mut self) -> Self {
        assert!(self.bits == F::BITS && self.zeros == F::ZEROS);
        add!(self, Lifted on Avx2 Avx512 => stream::run::<S, Floats<F, true>>);
        self
    }

    /// Adds the kernels that multiply bytes. Codes of 8 bits have them only where sums are 32 bits wide.
    pub fn bytes<I: Integer>(mut self) -> Self {
        assert!(self.bits == I::BITS && self.zeros == I::ZEROS);
        self.is_integer = true;
        if const { I::BITS == 4 } {
            add!(self, TwoPlanes on Avx2 Avx512 => stream::run::<S, Bytes<I, 2>>);
            add!(self, OnePlane on Avx2 Avx512 => stream::run::<S, Bytes<I, 1>>);
        }
        add!(self, TwoPlanes on AvxVnni Avx512Vnni => stream::run::<S, Bytes<I, 2>>);
        add!(self, OnePlane on AvxVnni Avx512Vnni => stream::run::<S, Bytes<I, 1>>);
        add!(self, TilesInt8 on Amx => tiles_int8::run::<I>);
        self
    }

    /// Adds byte kernels that use VBMI, for a decoder whose unsigned bytes come from a table.
    pub fn looked_up<I: Integer>(mut self) -> Self {
        assert!(self.bits == I::BITS && self.zeros == I::ZEROS);
        add!(self, TwoPlanes on Avx512Vbmi => stream::run::<S, Bytes<I, 2>>);
        add!(self, OnePlane on Avx512Vbmi => stream::run::<S, Bytes<I, 1>>);
        self
    }

    /// The name of the format. Cache files record it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Every entry of the table.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    pub(super) fn reads(&self, layout: &Layout) -> bool {
        layout.bits == self.bits
            && layout.zeros == self.zeros
            && (self.bits <= 8 || layout.scale == Scale::None)
    }
}
