//! What each instruction set must pass. Shapes are small, for emulators.
//!
//! `MOE_REQUIRE` lists targets, such as `amx,avx512`, that may not be skipped.

use crate::*;
use moe_kernels::backend::Selection;
use moe_kernels::testing::conformance::{self, Coverage, Outcome};
use moe_kernels::testing::sample::Subject;
use moe_kernels::testing::{all_subjects, ggml_subjects, subjects};
use std::io::Write;

#[test]
fn every_entry_of_every_kernel_table() {
    conform(
        subjects().into_iter().chain(planes::subjects()),
        Coverage::Full,
        &[],
    );
}

/// In full they would take an emulator as long as all else here, so that is a test of its own.
#[test]
fn the_kernels_of_ggmls_types_in_brief() {
    conform(ggml_subjects(), Coverage::Brief, WITHOUT_GGML_KERNELS);
}

/// ggml's types run the integer kernels of other targets on a CPU that has these.
pub const WITHOUT_GGML_KERNELS: &[&str] = &["avx512-bf16"];

/// Runs every kernel of `subjects`, which have none for the targets in `absent`.
#[allow(clippy::explicit_write)]
pub fn conform(subjects: impl IntoIterator<Item = Subject>, coverage: Coverage, absent: &[&str]) {
    let required = std::env::var("MOE_REQUIRE").unwrap_or_default();
    let mut ran = Vec::new();
    let mut skipped = Vec::new();
    for subject in subjects {
        conformance::run(
            &subject,
            coverage,
            |table, method, target, outcome| match outcome {
                Outcome::Passed(_) => ran.push(target.to_string()),
                Outcome::Skipped(why) => skipped.push(format!("{target} ({why})")),
                Outcome::Failed(why) => panic!("{table} {method} {target}: {why}"),
            },
        );
    }
    for target in required
        .split(',')
        .filter(|name| !name.is_empty() && !absent.contains(name))
        .chain(["portable"])
    {
        assert!(
            ran.iter().any(|name| name == target),
            "no {target} kernel ran"
        );
    }
    let count = skipped.len();
    skipped.sort();
    skipped.dedup();
    // The test harness would hide `eprintln!`.
    writeln!(
        std::io::stderr(),
        "{} kernels passed; SKIPPED {count}: {}",
        ran.len(),
        skipped.join(", ")
    )
    .unwrap();
}

#[test]
fn a_set_runs_its_own_kernels_or_is_refused() {
    for isa in Isa::all() {
        let Ok(isa) = isa.resolve() else {
            assert_refused(
                Config::new(1, 1, 1, 1)
                    .options(Options::new().isa(isa))
                    .plan(),
                &[&isa.to_string()],
            );
            continue;
        };
        for table in all_subjects()
            .into_iter()
            .flat_map(|subject| subject.tables)
        {
            for precision in [Precision::Accurate, Precision::Fast] {
                let (_, _, target) = *Selection::new(
                    table,
                    true,
                    &moe_kernels::backend::KernelChoice::new(isa, precision).unwrap(),
                )
                .unwrap()
                .switches()
                .last()
                .unwrap();
                assert_eq!(Isa::of(target), isa, "{table} {precision}");
            }
        }
    }
}

#[test]
fn whole_layers_from_a_thread_that_is_not_the_main_one() {
    for (family, format) in [
        ("deepseek_v3", "fp8"),
        ("qwen2_moe", "awq"),
        ("kimi_k25", "k2"),
        ("gpt_oss", "mxfp4"),
        ("glm4_moe", "nvfp4"),
        ("llama4", "bf16"),
        ("deepseek_v4", "int8"),
    ] {
        let generated = Generated::new(family, variant(format), [4, 2, 96, 64]);
        let folder = saved(&generated);
        for precision in [Precision::Accurate, Precision::Fast] {
            let layer = Model::open(folder.path())
                .unwrap()
                .layer(1)
                .options(Options::new().precision(precision))
                .load()
                .unwrap();
            let errors = std::thread::scope(|scope| {
                scope.spawn(|| errors(&generated, &layer)).join().unwrap()
            });
            errors
                .within(precision)
                .unwrap_or_else(|why| panic!("{family} {format}: {why}"));
        }
    }
}

#[test]
fn outliers_and_ragged_widths() {
    for subject in subjects() {
        let fixture = Fixture::new(subject.name, [2, 1, 168, 33]);
        let mut hidden = Rng(1).normals(40 * 168);
        hidden.chunks_mut(168).for_each(|token| {
            [5, 70, 167]
                .into_iter()
                .for_each(|channel| token[channel] *= 300.0)
        });
        let ids: Vec<_> = (0..40).map(|token| i32::from(token < 2)).collect();
        assert_accurate(
            fixture
                .run_on(&fixture.load(Options::new()), &hidden, &ids)
                .1,
            subject.name,
        );
    }
}

#[test]
fn a_layer_at_tile_edges_has_the_same_bits_on_any_threads_and_keeps_nan_in_its_token() {
    for subject in subjects() {
        let fixture = Fixture::new(subject.name, [1, 1, 64, 64]);
        let [alone, together] =
            [1, 3].map(|count| fixture.load(Options::new().threads(Threads::new(count).unwrap())));
        for tokens in [4, 5, 17, 33, 97] {
            let ids = vec![0; tokens];
            let mut hidden = Rng(1).normals(tokens * 64);
            let (clean, errors) = fixture.run_on(&alone, &hidden, &ids);
            assert_accurate(errors, (subject.name, tokens));
            hidden[9] = f32::NAN;
            let poisoned = fixture.run_on(&together, &hidden, &ids).0;
            assert!(
                poisoned[..64].iter().all(|value| value.is_nan()) && poisoned[64..] == clean[64..],
                "{} {tokens}",
                subject.name
            );
        }
    }
}

/// On 16 threads the job is cut and N tiles are shared, and on one neither happens.
#[test]
fn long_jobs_and_deep_rows_have_the_same_bits_however_they_are_cut() {
    for (name, precision, tokens) in [
        ("bf16", Precision::Accurate, 130),
        ("k2", Precision::Accurate, 20),
        ("int8", Precision::Fast, 130),
        ("int8", Precision::Accurate, 4),
        ("q5_1", Precision::Fast, 70),
    ] {
        let fixture = Fixture::new(name, [1, 1, 1152, 64]);
        let [alone, together] = [1, 16].map(|count| {
            let options = Options::new()
                .precision(precision)
                .threads(Threads::new(count).unwrap());
            fixture.run(&fixture.load(options), &vec![0; tokens])
        });
        alone.1.within(precision).unwrap();
        assert!(alone.0 == together.0, "{name} {precision}");
    }
}

#[test]
fn the_budget_holds_on_hard_inputs() {
    hard::search(&hard::FORMS, 2, [3, 128, 64]);
    hard::search(&crate::ggml_blocks::SHORT_FORMS, 2, [3, 128, 64]);
}

#[test]
fn inputs_that_all_round_one_way_count_in_full_against_gates_that_lean() {
    // Most inputs are 1.00393, which is nearly half of bf16's step away from its nearest value.
    let twists = [
        hard::Twist::Aligned(254.27599),
        hard::Twist::Shut(5.9755416),
    ];
    let hard = hard::Hard::new([7, 256, 128], 0, &twists);
    for form in [("bf16", 0), ("k2", 32)] {
        let fixture = hard.in_form(form);
        for kernel in hard::kernels_of(form) {
            hard::check(&fixture, &hard.tokens, hard::forcing(kernel)).unwrap();
        }
    }
}

#[test]
fn the_router_on_this_cpu() {
    crate::router::matches_sorting(Isa::Auto, 8);
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
#[allow(unsafe_code)]
mod tiles {
    use super::*;
    use std::arch::asm;

    #[repr(align(64))]
    struct Configuration([u8; 64]);

    #[test]
    fn another_librarys_configuration_is_survived_and_kept() {
        if let Err(why) = Isa::Amx.resolve() {
            return writeln!(
                std::io::stderr(),
                "SKIPPED the test of tile configuration: {why}"
            )
            .unwrap();
        }
        let fixture = Fixture::new("k2", [1, 1, 64, 64]);
        let experts = fixture.load(
            Options::new()
                .isa(Isa::Amx)
                .threads(Threads::new(1).unwrap()),
        );
        let clean = fixture.run(&experts, &[0; 20]).0;
        let mut foreign = Configuration([0; 64]);
        let mut after = Configuration([0; 64]);
        (foreign.0[0], foreign.0[16], foreign.0[48]) = (1, 8, 3);
        // SAFETY: the CPU has tiles, and this is a valid configuration of one.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const foreign) };
        assert_eq!(fixture.run(&experts, &[0; 20]).0, clean);
        // SAFETY: `after` has room for it.
        unsafe { asm!("sttilecfg [{}]", "tilerelease", in(reg) &raw mut after) };
        assert_eq!(after.0, foreign.0);
    }

    /// Linux refuses tiles to a process that has a signal stack too small for their state.
    #[test]
    fn a_refusal_falls_back_and_says_why() {
        if std::env::var_os("MOE_SMALL_SIGNAL_STACK").is_some() {
            let stack = libc::stack_t {
                ss_sp: Vec::leak(vec![0u8; 4096]).as_mut_ptr().cast(),
                ss_flags: 0,
                ss_size: 4096,
            };
            // SAFETY: the stack is leaked, so it outlives the thread.
            let outcome = unsafe { libc::sigaltstack(&stack, std::ptr::null_mut()) };
            assert_eq!(outcome, 0);
            assert_refused(Isa::Amx.resolve(), &["Linux refused", "signal stack"]);
            return assert_eq!(Isa::Auto.resolve().unwrap(), Isa::Avx512);
        }
        if let Err(why) = Isa::Amx.resolve() {
            return writeln!(
                std::io::stderr(),
                "SKIPPED the test of refused tiles: {why}"
            )
            .unwrap();
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let done = child
            .arg("a_refusal_falls_back")
            .env("MOE_SMALL_SIGNAL_STACK", "1")
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&done.stdout).contains("1 passed"),
            "{done:?}"
        );
    }
}

#[test]
fn floats_that_are_not_rounded_in_either_orientation() {
    unrounded::check(Isa::Auto, [161, 40], &[2, 19], &[Dtype::BF16]);
}
