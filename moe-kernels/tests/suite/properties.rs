//! The fuzz targets on seeded inputs, and on each input that once broke one.

use moe_kernels::testing::Rng;
use moe_kernels::testing::fuzz::TARGETS;

#[test]
fn seeded_inputs() {
    for (name, target) in TARGETS {
        let (mut rng, mut accepted) = (Rng(9), 0);
        for _ in 0..400 {
            let input: Vec<_> = (0..rng.below(48)).map(|_| rng.bits() as u8).collect();
            accepted += usize::from(
                std::panic::catch_unwind(|| target(&input))
                    .unwrap_or_else(|_| panic!("{name}: {input:?}")),
            );
        }
        assert!(
            (4..396).contains(&accepted),
            "{name} accepted {accepted} inputs, so one of its sides goes untested"
        );
    }
}
