//! Measures what the machine can do at best: read from DRAM, and multiply.

use crate::base::Result;
use crate::moe::ExpertSet;
use crate::simd::{
    Isa, LINE, Method, Simd, Target, TargetVisitor, dispatch, prefetch_bytes, visit_targets,
};
use crate::sys::Threads;
use std::hint::black_box;
use std::time::Instant;

/// Bytes a second, reading one of some equal `windows` of the packed weights of `layers`, in `streams`
/// prefetched streams for each thread.
pub fn bandwidth(
    layers: &[&ExpertSet],
    streams: usize,
    window: usize,
    windows: usize,
) -> Result<f64> {
    let (isa, threads) = (layers[0].isa(), layers[0].threads());
    let buffers = layers.iter().flat_map(|layer| layer.weights());
    let pieces: Vec<_> = buffers.flat_map(|buffer| buffer.chunks(1 << 20)).collect();
    let edge = |window: usize| (pieces.len() * window).div_ceil(windows);
    let pieces = &pieces[edge(window).min(pieces.len() - 1)..edge(window + 1)];
    let start = Instant::now();
    threads.each(pieces.iter(), |bytes| {
        match streams {
            1 => read::<1>(isa, bytes),
            2 => read::<2>(isa, bytes),
            _ => read::<4>(isa, bytes),
        }
        Ok(())
    })?;
    Ok(
        pieces.iter().map(|bytes| bytes.len()).sum::<usize>() as f64
            / start.elapsed().as_secs_f64(),
    )
}

fn read<const STREAMS: usize>(isa: Isa, bytes: &[u8]) {
    dispatch!(isa, |s| {
        let (lines, mut sum) = (bytes.as_chunks::<LINE>().0, s.zero());
        // No kernel may outrun the ceiling by prefetching further.
        let ahead = prefetch_bytes().max(1024);
        // An odd length keeps the streams in different cache sets.
        let length = ((lines.len() / STREAMS).max(1) - 1) | 1;
        for index in 0..length.min(lines.len() / STREAMS) {
            for stream in 0..STREAMS {
                let line = &lines[stream * length + index];
                s.prefetch(line.as_ptr().wrapping_add(ahead));
                sum = s.xor(sum, s.load_bytes(line));
            }
        }
        black_box(s.to_bytes(sum));
    })
}

/// Operations a second from tasks that each return how many they did.
fn rate(threads: &Threads, task: impl Fn() -> usize + Sync) -> Result<f64> {
    let (start, done) = (Instant::now(), std::sync::atomic::AtomicUsize::new(0));
    threads.each(0..16 * threads.count(), |_| {
        done.fetch_add(task(), std::sync::atomic::Ordering::Relaxed);
        Ok(())
    })?;
    Ok(done.into_inner() as f64 / start.elapsed().as_secs_f64())
}

/// FLOP a second of f32 multiply-adds, on the vectors of a resolved `isa`.
pub fn float_peak(isa: Isa, threads: &Threads) -> Result<f64> {
    rate(threads, || dispatch!(isa, |s| multiply(s)))
}

#[inline(always)]
fn multiply<S: Simd>(s: S) -> usize {
    const PASSES: usize = 100_000;
    let chains = S::TUNING.busy_sums;
    let factor = s.splat(black_box(0.5));
    let mut sums = [s.zero(); 12];
    for chain in 0..chains {
        sums[chain] = s.splat(black_box(1.0));
    }
    for _ in 0..PASSES {
        for chain in 0..chains {
            sums[chain] = s.mul_add(sums[chain], factor, factor);
        }
    }
    for chain in 1..chains {
        sums[0] = s.add(sums[0], sums[chain]);
    }
    black_box(s.to_bytes(sums[0]));
    PASSES * chains * 32
}

/// Operations a second of integer multiply-adds, on the best vectors of a resolved `isa`: for i16,
/// and for bytes. It is `None` if its kernels have none.
pub fn integer_peaks(isa: Isa, threads: &Threads) -> Result<Option<[f64; 2]>> {
    struct Find(Target, Option<[fn() -> usize; 2]>);

    impl TargetVisitor for Find {
        fn visit<S: Simd>(&mut self) {
            if const { S::TUNING.tile_tokens(Method::I16) > 0 } && S::TARGET == self.0 {
                self.1 = Some([multiply_integers::<S, false>, multiply_integers::<S, true>]);
            }
        }
    }

    let mut available = isa.targets().iter().filter(|target| target.check().is_ok());
    let found = available.find_map(|&target| {
        let mut find = Find(target, None);
        visit_targets(&mut find);
        find.1
    });
    let measure =
        |[words, bytes]: [fn() -> usize; 2]| Ok([rate(threads, words)?, rate(threads, bytes)?]);
    found.map(measure).transpose()
}

/// Keeps the integer multipliers busy, and returns the operations done.
fn multiply_integers<S: Simd, const BYTES: bool>() -> usize {
    const PASSES: usize = 100_000;
    let s = S::detect().expect("an available target");
    s.enter(
        #[inline(always)]
        || {
            let chains = S::TUNING.busy_sums;
            let factor = s.splat_bits(black_box(0x0102_0304));
            let mut sums = [s.zero(); 12];
            for chain in 0..chains {
                sums[chain] = s.splat_bits(black_box(1));
            }
            for _ in 0..PASSES {
                for chain in 0..chains {
                    sums[chain] = match BYTES {
                        true => s.dot_bytes(sums[chain], factor, factor),
                        false => s.dot_i16(sums[chain], factor, factor),
                    };
                }
            }
            for chain in 1..chains {
                sums[0] = s.add_i32(sums[0], sums[chain]);
            }
            black_box(s.to_bytes(sums[0]));
            PASSES * chains * if BYTES { 128 } else { 64 }
        },
    )
}

/// FLOP a second of BF16 tile products, if `isa` is AMX.
pub fn tile_peak(isa: Isa, threads: &Threads) -> Result<Option<f64>> {
    #[cfg(x86_kernels)]
    if let (Isa::Amx, Some(proof)) = (isa, crate::simd::x86::Amx::detect()) {
        return rate(threads, || multiply_tiles(proof)).map(Some);
    }
    let _ = (isa, threads);
    Ok(None)
}

/// Keeps the tile unit busy on values like those of real layers, and returns the FLOP done.
#[cfg(x86_kernels)]
#[allow(unsafe_code)]
fn multiply_tiles(proof: crate::simd::x86::Amx) -> usize {
    const PASSES: usize = 10_000;
    let mut rng = super::Rng(1);
    let values = [(); 512].map(|()| half::bf16::from_f32(rng.normal()));
    let tiles = crate::simd::x86::amx::AmxGuard::configure(proof, 16, LINE);
    tiles.zero::<0>();
    tiles.zero::<1>();
    tiles.zero::<2>();
    tiles.zero::<3>();
    // SAFETY: `values` has the 16 lines of a tile.
    unsafe {
        tiles.load::<4>(values.as_ptr().cast(), LINE);
        tiles.load::<6>(values.as_ptr().cast(), LINE);
    }
    for _ in 0..PASSES {
        tiles.dot_bf16::<0, 4, 6>();
        tiles.dot_bf16::<1, 4, 6>();
        tiles.dot_bf16::<2, 4, 6>();
        tiles.dot_bf16::<3, 4, 6>();
    }
    PASSES * 4 * 2 * 16 * 16 * 32
}
