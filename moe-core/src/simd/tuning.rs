//! One `Tuning` for each target: the methods that it runs, their tile shapes, and their switch
//! points.
//!
//! A *tile* is the tokens by panels whose sums a kernel keeps in registers. Its shape follows from
//! the count of registers. The switch points of AVX2 and AVX-512 were measured on Zen 3 to 5, and
//! AVX-VNNI's are taken from AVX2. Those of AMX follow from the model in `docs/amx.md`.

use super::Method;

/// How kernels are shaped and chosen on one target.
#[derive(Debug)]
pub struct Tuning {
    /// Panels in a tile: 1 or 2. A lone token usually takes 2, or its sums would wait on each other.
    pub(crate) panels: usize,
    /// Panels in a tile of [`Method::I16`]. With twice [`Self::panels`], a tile has half the tokens, and
    /// the second panel is multiplied straight from memory.
    pub(crate) i16_panels: usize,
    /// Tokens in a tile of [`Method::F32`] where that only backs up a format's faster kernels.
    pub(crate) fallback_tokens: usize,
    /// The streams in which rows in place are prefetched. Zen 5 is fastest with one that never jumps, and
    /// Zen 3 with two, one for each panel of an N tile.
    pub(crate) block_streams: usize,
    /// Independent vectors of sums that keep the multipliers busy, for measuring their peak.
    #[cfg_attr(not(feature = "selftest"), allow(dead_code))]
    pub(crate) busy_sums: usize,
    /// Whether the target differs from another only in faster table look-ups, so that its kernels
    /// are built just for the formats that use a table.
    pub(crate) only_for_lookups: bool,
    /// The kernels that are built for this target.
    pub(crate) kernels: &'static [KernelTuning],
}

/// The shape of one method on one target, and when it runs.
#[derive(Debug)]
pub(crate) struct KernelTuning {
    pub method: Method,
    /// The most tokens in a tile. Longer calls take several sweeps.
    pub tile_tokens: usize,
    pub switches: &'static [Switch],
}

/// Token counts of a call at which a method takes over.
#[derive(Debug)]
pub(crate) struct Switch {
    pub from_tokens: usize,
    pub to_tokens: usize,
    /// The method that it beats at these counts, or `None` for all that come before it.
    pub replaces: Option<Method>,
    pub matrices: Matrices,
}

/// The matrices that a switch holds for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Matrices {
    All,
    /// Each scale covers whole tiles of 64 columns.
    WithLongGroups,
    /// Each K tile has several scales.
    WithShortGroups,
    /// Each scale covers whole K tiles.
    WithoutShortGroups,
    /// Codes are looked up in a codebook.
    SlowToDecode,
    /// The codes are integer bytes.
    WithShortI16Decoder,
    /// The weights are read where they lie, and are not packed.
    InPlace,
}

impl Tuning {
    /// The entry of `method`, if this target runs it.
    pub(crate) const fn kernel(&self, method: Method) -> Option<&'static KernelTuning> {
        // Iterators and `==` are not available in constants.
        let mut index = 0;
        while index < self.kernels.len() {
            if self.kernels[index].method as u8 == method as u8 {
                return Some(&self.kernels[index]);
            }
            index += 1;
        }
        None
    }

    /// The most tokens in a tile of `method`, or 0 if this target does not run it.
    pub(crate) const fn tile_tokens(&self, method: Method) -> usize {
        match self.kernel(method) {
            Some(kernel) => kernel.tile_tokens,
            None => 0,
        }
    }
}

const fn from(tokens: usize) -> Switch {
    Switch {
        from_tokens: tokens,
        to_tokens: usize::MAX,
        replaces: None,
        matrices: Matrices::All,
    }
}

const fn beats(method: Method, from_tokens: usize) -> Switch {
    Switch {
        replaces: Some(method),
        ..from(from_tokens)
    }
}

/// Bytes are scaled once for each group and token, and i16 only once for each group.
const fn beats_bytes_in_short_groups(from_tokens: usize) -> Switch {
    Switch {
        matrices: Matrices::WithShortGroups,
        ..beats(Method::I8x2, from_tokens)
    }
}

/// A kernel that decodes in registers does so in every sweep, and the others only once.
const fn if_slow_to_decode(switch: Switch) -> Switch {
    Switch {
        matrices: Matrices::SlowToDecode,
        ..switch
    }
}

const ALWAYS: &[Switch] = &[from(1)];

pub(super) const PORTABLE: Tuning = Tuning {
    // The compiler has 16 or 32 registers of four lanes, so one panel already takes four a token.
    panels: 1,
    i16_panels: 1,
    fallback_tokens: 4,
    block_streams: 2,
    busy_sums: 6,
    only_for_lookups: false,
    kernels: &[KernelTuning {
        method: Method::F32,
        // More tokens spill, but decoding in plain Rust costs more than a spill.
        tile_tokens: 6,
        switches: ALWAYS,
    }],
};

/// A vector is two of 16 registers.
pub(super) const AVX2: Tuning = Tuning {
    // Two panels would leave registers for only three tokens.
    panels: 1,
    // Three tokens by two panels take 29 instructions for 12 products, where six tokens by one panel take 32.
    i16_panels: 2,
    // Every further shape is compiled for every format, and seldom runs.
    fallback_tokens: 4,
    block_streams: 2,
    // Twelve registers cover the latency of two multipliers.
    busy_sums: 6,
    only_for_lookups: false,
    kernels: &[
        KernelTuning {
            method: Method::F32,
            // 12 registers of sums, 2 of weights and 1 of activations.
            tile_tokens: 6,
            switches: ALWAYS,
        },
        KernelTuning {
            method: Method::F32Prescaled,
            // One token fewer than for plain floats, since the decoder needs registers too.
            tile_tokens: 5,
            // Prescaling saves a multiplication on every weight.
            switches: ALWAYS,
        },
        YMM_I8X2,
        YMM_I16,
        KernelTuning {
            // Scaling every 16 columns takes back what bytes save, so there i16 wins once it has
            // repaid its decoding.
            switches: &[
                Switch {
                    to_tokens: 19,
                    ..from(1)
                },
                Switch {
                    matrices: Matrices::WithoutShortGroups,
                    ..from(1)
                },
            ],
            ..YMM_I8
        },
        YMM_I8_SLAB,
    ],
};

const YMM_I8X2: KernelTuning = KernelTuning {
    method: Method::I8x2,
    // Each token has a vector of sums for each of its two bytes: 8 registers.
    tile_tokens: 2,
    // One product takes four columns, where f32 takes one.
    switches: ALWAYS,
};

const YMM_I16: KernelTuning = KernelTuning {
    method: Method::I16,
    // 12 registers of sums, and the other 4 for operands and the product.
    tile_tokens: 6,
    // Decoding to memory is repaid once the other method needs a second sweep, or a third for bytes.
    switches: &[
        beats(Method::F32, 7),
        beats(Method::F32Prescaled, 6),
        beats(Method::I8x2, 5),
        beats_bytes_in_short_groups(3),
        if_slow_to_decode(beats(Method::I8x2, 3)),
        // These formats decode in registers, with half the instructions that f32 needs for that.
        Switch {
            matrices: Matrices::WithShortI16Decoder,
            ..beats(Method::F32Prescaled, 2)
        },
    ],
};

const YMM_I8: KernelTuning = KernelTuning {
    method: Method::I8,
    // 8 registers of sums, beside the totals and the decoder's.
    tile_tokens: 4,
    // The byte kernel does half the multiplications of i16 at any count.
    switches: ALWAYS,
};

const YMM_I8_SLAB: KernelTuning = KernelTuning {
    method: Method::I8Slab,
    // The tile of `i8`, whose loop this kernel shares.
    tile_tokens: 4,
    // Decoding to memory is repaid by a third sweep, or by a second if codes are looked up.
    switches: &[from(9), if_slow_to_decode(from(5))],
};

/// The registers of AVX2, and so most of its shapes. Only the integer products differ.
pub(super) const AVX_VNNI: Tuning = Tuning {
    // A second would load more than its shorter products leave time for.
    i16_panels: 1,
    kernels: &[YMM_I8X2, YMM_I16, YMM_I8, YMM_I8_SLAB],
    ..AVX2
};

/// A vector is one of 32 registers.
pub(super) const AVX512: Tuning = Tuning {
    // Two panels share each load of activations, and read memory in two streams.
    panels: 2,
    i16_panels: 2,
    fallback_tokens: 4,
    block_streams: 1,
    // Twelve registers cover the latency of two multipliers.
    busy_sums: 12,
    only_for_lookups: false,
    kernels: &[
        KernelTuning {
            method: Method::F32,
            // 16 registers of sums. From 9 tokens on, i16 runs.
            tile_tokens: 8,
            switches: ALWAYS,
        },
        KernelTuning {
            method: Method::F32Prescaled,
            // 16 registers of sums, which leaves the decoder as many.
            tile_tokens: 8,
            // Prescaling saves a multiplication on every weight.
            switches: ALWAYS,
        },
        ZMM_I8X2,
        ZMM_I16,
        ZMM_I8,
        ZMM_I8_SLAB,
    ],
};

const ZMM_I8X2: KernelTuning = KernelTuning {
    method: Method::I8x2,
    // 20 registers of sums: two panels by two bytes for each token.
    tile_tokens: 5,
    // One product takes four columns, where f32 takes one.
    switches: ALWAYS,
};

const ZMM_I16: KernelTuning = KernelTuning {
    method: Method::I16,
    // 20 registers of sums. Each token also takes one of 15 general registers, for its address.
    tile_tokens: 10,
    // Plain floats hold out for one sweep and bytes for two. Prescaled f32 loses within its first,
    // since it does twice the multiplications and saves no decoding.
    switches: &[
        beats(Method::F32, 9),
        beats(Method::F32Prescaled, 7),
        beats(Method::I8x2, 11),
        beats_bytes_in_short_groups(5),
        if_slow_to_decode(beats(Method::I8x2, 6)),
    ],
};

const ZMM_I8: KernelTuning = KernelTuning {
    method: Method::I8,
    // 12 registers of sums and 12 of totals.
    tile_tokens: 6,
    // The byte kernel does half the multiplications of i16 at any count.
    switches: ALWAYS,
};

const ZMM_I8_SLAB: KernelTuning = KernelTuning {
    method: Method::I8Slab,
    tile_tokens: 6,
    // Two panels in registers leave so little decoding to save that on Zen 5 no type is faster before a ninth
    // sweep. Looking codes up is still repaid by a second.
    switches: &[
        from(49),
        if_slow_to_decode(from(7)),
        // A staged panel is a slab already. This method's longer windows pay from a third sweep on.
        Switch {
            matrices: Matrices::InPlace,
            ..from(13)
        },
    ],
};

/// The registers of AVX-512, and so its shapes. Only the integer products differ.
pub(super) const AVX512_VNNI: Tuning = Tuning {
    kernels: &[ZMM_I8X2, ZMM_I16, ZMM_I8, ZMM_I8_SLAB],
    ..AVX512
};

/// VNNI with a byte permutation, which looks a nibble up without masking it first.
pub(super) const AVX512_VBMI: Tuning = Tuning {
    only_for_lookups: true,
    kernels: &[ZMM_I8X2, ZMM_I8],
    ..AVX512
};

pub(super) const AVX512_BF16: Tuning = Tuning {
    kernels: &[KernelTuning {
        method: Method::Bf16,
        // The tile of `i16`, whose loop has the same form.
        tile_tokens: 10,
        // Up to two tokens, memory is the limit, and f32 rounds nothing.
        switches: &[from(3)],
    }],
    ..AVX512
};

pub(super) const AMX: Tuning = Tuning {
    kernels: &[
        KernelTuning {
            method: Method::AmxBf16,
            // Four tiles of sums: two of 16 tokens, by two panels.
            tile_tokens: 32,
            // Stored BF16 needs no decoding, so tiles win once vectors no longer keep up with
            // memory. Other formats must first repay about 200 cycles a K tile, by the model in
            // `docs/amx.md`.
            switches: &[
                beats(Method::Bf16, 4),
                beats(Method::I16, 9),
                beats(Method::F32, 9),
                beats(Method::I8, 18),
                beats(Method::I8Slab, 18),
            ],
        },
        KernelTuning {
            method: Method::AmxI8,
            tile_tokens: 32,
            // Vectors scale the sums after every tile. If a scale covers just half of one, that
            // costs more than BF16's decoding once there are many tokens.
            switches: &[
                Switch {
                    matrices: Matrices::WithLongGroups,
                    ..from(7)
                },
                Switch {
                    to_tokens: 24,
                    ..from(10)
                },
            ],
        },
        KernelTuning {
            method: Method::AmxI8Rounded,
            tile_tokens: 32,
            // On a Xeon, rounding the weights is repaid once vectors would need a third sweep.
            switches: &[from(13)],
        },
    ],
    ..AVX512
};
