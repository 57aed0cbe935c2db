//! Two uses of exact weights: the products with loud channels, and expanding a panel at load.

use super::Call;
use super::encode::Encoding;
use super::format::Format;
use super::panel::{Header, Walk, unroll, values_of};
use crate::Isa;
use crate::pack::layout::{Layout, STEP};
use crate::simd::{LANES, LINE, Routine, Simd, dispatch};
use std::marker::PhantomData;

/// Adds the products of each token's loud channels to the output of a checked call.
pub(super) fn add_loud<F: Format>(isa: Isa, encoding: Encoding, call: &mut Call) {
    dispatch(
        isa,
        AddLoud::<F> {
            encoding,
            call,
            format: PhantomData,
        },
    )
}

struct AddLoud<'a, 'b, F> {
    encoding: Encoding,
    call: &'a mut Call<'b>,
    format: PhantomData<F>,
}

impl<F: Format> Routine for AddLoud<'_, '_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let layout = &{ *self.call.layout };
        let weights = self.call.weights;
        let panels = 2 * self.call.strips();
        for (record, out) in self
            .call
            .records
            .iter()
            .zip(self.call.out.chunks_exact_mut(panels * LANES))
        {
            for loud in self.encoding.loud_list(record, layout.steps) {
                let (step, k) = (loud.column as usize / STEP, loud.column as usize % STEP);
                assert!(step < layout.steps);
                let walk = Walk::new(layout, weights.as_ptr(), step);
                let out = out.as_chunks_mut::<LANES>().0;
                unroll!(within in [0 1 2 3 4 5 6 7] {
                    if within == k % (32 / F::BITS) {
                        for (panel, out) in out.iter_mut().enumerate() {
                            let offset = panel * layout.panel_bytes;
                            // SAFETY: the step exists, in each of the panels that `weights` holds.
                            let weights = unsafe {
                                let header = Header::read::<F>(s, layout, walk.header.add(offset));
                                let line = walk.codes.add(offset + k * F::BITS / 32 * LINE);
                                s.mul(values_of::<S, F>(s, line, header.zeros, within), header.scales)
                            };
                            *out = s.to_floats(s.mul_add(weights, s.splat(loud.value), s.load(out)));
                        }
                    }
                });
            }
        }
    }
}

/// The largest magnitudes met in each row while expanding.
pub(crate) struct Peaks {
    pub code: [f32; LANES],
    pub scale: [f32; LANES],
}

/// Writes the weights of `panel`, from step `first` on, one column to each element of `columns`.
pub(super) fn expand<F: Format>(
    isa: Isa,
    layout: &Layout,
    panel: &[u8],
    first: usize,
    columns: &mut [[f32; LANES]],
) -> Peaks {
    assert!(
        layout.bits == F::BITS && layout.zeros == F::ZEROS && panel.len() == layout.panel_bytes
    );
    assert!(first + columns.len() / STEP <= layout.steps);
    dispatch(
        isa,
        Expand::<F> {
            layout,
            walk: Walk::new(layout, panel.as_ptr(), first),
            columns,
            format: PhantomData,
        },
    )
}

struct Expand<'a, F> {
    layout: &'a Layout,
    walk: Walk,
    columns: &'a mut [[f32; LANES]],
    format: PhantomData<F>,
}

impl<F: Format> Routine for Expand<'_, F> {
    type Output = Peaks;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) -> Peaks {
        let (mut code, mut scale) = (s.zero(), s.zero());
        for step in self.columns.as_chunks_mut::<STEP>().0 {
            // SAFETY: `expand` has checked that the panel has these steps.
            let header = unsafe { Header::read::<F>(s, self.layout, self.walk.header) };
            scale = s.max_i32(scale, s.abs(header.scales));
            for (eight, columns) in step.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let codes = self.walk.codes.wrapping_add(eight * F::BITS * LINE / 4);
                unroll!(k in [0 1 2 3 4 5 6 7] {
                    // SAFETY: likewise.
                    let values = unsafe { values_of::<S, F>(s, codes, header.zeros, k) };
                    code = s.max_i32(code, s.abs(values));
                    columns[k] = s.to_floats(s.mul(values, header.scales));
                });
            }
            self.walk.advance::<F>(self.layout);
        }
        Peaks {
            code: s.to_floats(code),
            scale: s.to_floats(scale),
        }
    }
}
