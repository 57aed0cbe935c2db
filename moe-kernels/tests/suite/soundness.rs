//! What safe callers, and the hosts around us, may do without harm.

use crate::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};

/// A panic's payload that panics again when it is dropped.
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("the payload was dropped");
    }
}

#[test]
fn a_payload_that_panics_when_dropped_is_an_error_on_any_thread() {
    let fixture = Fixture::new("bf16", [4, 2, 64, 64]);
    let threads = Threads::new(3).unwrap();
    let options = Options::new().threads(threads.clone());
    let error = fixture
        .checked(options.clone())
        .unwrap()
        .load_with(&|_| std::panic::panic_any(Bomb));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Internal);

    // The barrier gives each thread one item, so the caller and both workers panic.
    let barrier = Barrier::new(3);
    let error = threads.each(0..3, |_| {
        barrier.wait();
        std::panic::panic_any(Bomb)
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Internal);
    assert_accurate(fixture.run(&fixture.load(options), &[0, 3]).1, "afterwards");
}

#[test]
fn a_checkpoint_that_shrinks_during_a_load_is_an_error() {
    let folder = saved(&Generated::new(
        "qwen3_moe",
        variant("bf16"),
        [4, 2, 256, 256],
    ));
    let model = Model::open(folder.path()).unwrap();
    let checked = model
        .layer(1)
        .options(Options::new().parts(2))
        .check()
        .unwrap();
    let file = std::fs::File::options()
        .write(true)
        .open(folder.path().join("model.safetensors"))
        .unwrap();
    let outcome = checked.load_with(&|_| file.set_len(0).unwrap());
    assert_refused(outcome, &["model.safetensors", "truncated"]);
}

#[test]
fn a_progress_callback_may_run_a_layer_on_the_same_threads() {
    let fixture = Fixture::new("k2", [80, 2, 128, 128]);
    let options = Options::new().threads(Threads::new(2).unwrap()).parts(1);
    let other = fixture.load(options.clone());
    let checked = fixture.checked(options).unwrap();
    let total = checked.weight_bytes();
    let reports = Mutex::new(Vec::new());
    let progress = |done| {
        assert_accurate(fixture.run(&other, &[0, 3]).1, done);
        reports.lock().unwrap().push(done);
    };
    checked.load_with(&progress).unwrap();
    // The pool is free several times within one part.
    let reports = reports.into_inner().unwrap();
    assert!(
        reports.is_sorted() && reports[0] < total / 2 && reports.last() == Some(&total),
        "{reports:?}"
    );
}

#[test]
fn every_worker_wakes_for_every_broadcast_whatever_the_gap() {
    let threads = Threads::new(4).unwrap();
    let mut rng = Rng(1);
    for broadcast in 0..2000 {
        // Some gaps are long enough for the workers to fall asleep.
        if rng.below(4) == 0 {
            std::thread::sleep(std::time::Duration::from_micros(rng.below(900) as u64));
        }
        let arrived = AtomicUsize::new(0);
        let meet = |_| {
            arrived.fetch_add(1, Relaxed);
            // A lost wake-up would otherwise hang the test. No load is heavy enough to take this
            // long.
            let start = std::time::Instant::now();
            while arrived.load(Relaxed) < 4 {
                assert!(
                    start.elapsed().as_secs() < 600,
                    "a worker slept through broadcast {broadcast}"
                );
                std::thread::sleep(std::time::Duration::from_micros(1));
            }
            Ok(())
        };
        threads.each(0..4, meet).unwrap();
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[test]
fn a_hosts_float_mode_changes_no_bit_and_is_kept() {
    use std::arch::asm;
    const USUAL: u32 = 0x1f80;
    // Subnormals are flushed and read as zero, and rounding is towards zero.
    const HOSTS: u32 = USUAL | 0x8040 | 0x6000;
    let swap_mode = |mode: u32| {
        let mut before = 0u32;
        // SAFETY: both modes are valid, and this test does no arithmetic of its own in the host's.
        unsafe {
            asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut before, in(reg) &raw const mode)
        };
        before & !0x3f
    };
    // Every FP8 code here is subnormal.
    let mut generated = Generated::small("qwen2_moe", "fp8");
    for tensor in generated
        .tensors
        .values_mut()
        .filter(|tensor| tensor.dtype == Dtype::F8E4M3)
    {
        tensor.bytes.iter_mut().for_each(|code| *code &= 0x87);
    }
    let folder = saved(&generated);
    let model = Model::open(folder.path()).unwrap();
    let hidden = Rng(1).normals(3 * 96);
    let run_in = |mode: u32| {
        let mut output = vec![0f32; hidden.len()];
        swap_mode(mode);
        // New threads take over the mode of the one that starts them.
        let layer = model
            .layer(1)
            .options(Options::new().threads(Threads::new(3).unwrap()))
            .load()
            .unwrap();
        layer
            .forward(&mut Workspace::new(), &hidden, &mut output)
            .unwrap();
        assert_eq!(swap_mode(USUAL), mode);
        output
    };
    let usual = run_in(USUAL);
    assert!(usual.iter().all(|&value| value != 0.0));
    assert_eq!(run_in(HOSTS), usual);
}

#[test]
fn an_interrupt_ends_a_load_or_a_call_and_its_handler_may_use_the_same_threads() {
    use moe_kernels::host::interruptible;
    use std::sync::LazyLock;
    static LAYER: LazyLock<(Fixture, Experts)> = LazyLock::new(|| {
        let fixture = Fixture::new("k2", [4, 2, 128, 128]);
        let experts = fixture.load(Options::new().threads(Threads::new(3).unwrap()));
        (fixture, experts)
    });
    let (fixture, experts) = &*LAYER;
    let handler = || {
        let (fixture, experts) = &*LAYER;
        let run = || fixture.run(experts, &[0, 3]).1;
        assert_accurate(interruptible(|| false, run), "within the handler");
        true
    };
    // The first question comes only after a while.
    let late = |work: &dyn Fn() -> Result<()>| {
        interruptible(handler, || {
            std::thread::sleep(std::time::Duration::from_millis(150));
            work()
        })
    };
    let options = Options::new().threads(experts.threads().clone());
    assert_refused(
        late(&|| fixture.checked(options.clone())?.load().map(drop)),
        &["interrupted"],
    );

    let hidden = Rng(1).normals(200 * 128);
    let (ids, weights) = Rng(2).routing(200, 4, 2);
    let output = Mutex::new(vec![7f32; hidden.len()]);
    let batch = Batch::new(&hidden, &ids, &weights);
    let call = || experts.forward(&mut Workspace::new(), batch, &mut output.lock().unwrap());
    assert_refused(late(&call), &["interrupted"]);
    assert!(output.lock().unwrap().iter().all(|&value| value == 7.0));
    assert_accurate(fixture.run(experts, &ids).1, "afterwards");
}

#[test]
#[should_panic(expected = "overflow")]
fn a_layout_whose_size_overflows_is_refused_in_any_build() {
    moe_kernels::backend::Layout::new(64, 32, 1 << 63, 512);
}
