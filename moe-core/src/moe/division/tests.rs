//! The divider on simulated machines, whose costs follow other formulas than its own.

use super::way::FIRST_DIVISIONS;
use super::*;
use proptest::collection::vec;
use proptest::prelude::*;

const EXPERTS: usize = 128;
const EXPERT_BYTES: usize = 3 << 20;
const TOKEN_BYTES: usize = 8 << 10;

/// Each time is in microseconds, for one expert or for one of its tokens.
#[derive(Clone, Copy, Debug)]
struct Machine {
    upload: f64,
    staging: f64,
    gpu_token: f64,
    cpu_read: f64,
    cpu_token: f64,
    /// What a divided batch takes beyond its two sides.
    overhead: f64,
}

const SERVER: Machine = Machine {
    upload: 62.0,
    staging: 0.0,
    gpu_token: 0.1,
    cpu_read: 35.0,
    cpu_token: 3.0,
    overhead: 100.0,
};
const OLD_DESKTOP: Machine = Machine {
    upload: 520.0,
    gpu_token: 1.5,
    cpu_read: 90.0,
    cpu_token: 14.0,
    ..SERVER
};
const WEAK_CPU: Machine = Machine {
    cpu_read: 300.0,
    cpu_token: 60.0,
    ..SERVER
};
const MAPPED: Machine = Machine {
    staging: 45.0,
    ..SERVER
};

fn microseconds(count: f64) -> Duration {
    Duration::from_secs_f64(count * 1e-6)
}

impl Machine {
    fn run(&self, loads: &[usize], of_gpu: &[usize]) -> Times {
        self.run_with_ahead(loads, of_gpu, 0)
    }

    /// The first so many experts have been uploaded `ahead`.
    fn run_with_ahead(&self, loads: &[usize], of_gpu: &[usize], ahead: usize) -> Times {
        let of_cpu = (0..loads.len()).filter(|it| loads[*it] > 0 && !of_gpu.contains(it));
        let cpu: f64 = of_cpu
            .map(|it| self.cpu_read.hypot(loads[it] as f64 * self.cpu_token))
            .sum();
        let gpu_tokens: usize = of_gpu.iter().map(|&it| loads[it]).sum();
        let gpu = gpu_tokens as f64 * self.gpu_token;
        let uploaded = of_gpu.iter().filter(|&&it| it >= ahead).count() as f64;
        let (uploads, staging) = ((uploaded * self.upload).max(gpu), uploaded * self.staging);
        let exchange = match cpu > 0.0 {
            true => (tokens_of(loads) * TOKEN_BYTES) as f64 / EXPERT_BYTES as f64 * self.upload,
            false => 0.0,
        };
        let total = uploads.max(exchange + cpu + staging) + exchange + self.overhead;
        let [cpu, staging, uploads, gpu, total] =
            [cpu, staging, uploads, gpu, total].map(microseconds);
        Times {
            cpu,
            staging,
            uploads,
            gpu,
            total,
        }
    }

    /// The time of the best division, by trying all. `loads` must fall.
    fn best(&self, loads: &[usize]) -> f64 {
        let times = (0..=loads.len()).map(|count| self.run(loads, &Vec::from_iter(0..count)).total);
        times.min().unwrap().as_secs_f64()
    }

    fn undivided(&self, loads: &[usize]) -> Duration {
        let each = loads.iter().filter(|&&load| load > 0);
        microseconds((each.map(|&load| self.upload + load as f64 * self.gpu_token)).sum())
    }
}

fn tokens_of(loads: &[usize]) -> usize {
    loads.iter().sum::<usize>() / 8
}

/// Falling loads, of which the first tenth has over a third.
fn skewed(tokens: usize) -> Vec<usize> {
    let load = |expert: usize| tokens as f64 * 0.3 * (-(expert as f64) / 27.0).exp();
    Vec::from_iter((0..EXPERTS).map(|expert| load(expert).round() as usize))
}

fn demand(loads: &[usize]) -> Demand<'_> {
    Demand {
        loads,
        is_cached: &[],
        is_ahead: &[],
        expert_bytes: EXPERT_BYTES,
        input_bytes: tokens_of(loads) * TOKEN_BYTES,
        output_bytes: tokens_of(loads) * TOKEN_BYTES,
    }
}

/// The mean seconds of so many divided batches.
fn divide(divider: &mut Divider, machine: Machine, loads: &[usize], batches: usize) -> f64 {
    let each = (0..batches).map(|_| {
        let division = divider.divide(demand(loads));
        let times = machine.run(loads, division.of_gpu());
        divider.learn(&division, times);
        times.total.as_secs_f64()
    });
    each.sum::<f64>() / batches as f64
}

#[test]
fn it_comes_near_the_best_division_within_a_dozen_batches_on_any_machine() {
    for machine in [SERVER, OLD_DESKTOP, WEAK_CPU, MAPPED] {
        let divider = &mut Divider::default();
        for tokens in [512, 32, 8192, 128, 2048] {
            for loads in [skewed(tokens), vec![tokens / 16; EXPERTS]] {
                divide(divider, machine, &loads, 12);
                let ratio = divide(divider, machine, &loads, 200) / machine.best(&loads);
                assert!(ratio < 1.07, "{ratio} at {tokens} tokens on {machine:?}");
            }
        }
    }
}

#[test]
fn a_side_that_was_slow_at_first_gets_its_share_back() {
    let cold_gpu = Machine {
        upload: 1e5,
        ..SERVER
    };
    let cold_cpu = Machine {
        cpu_read: 1e5,
        ..SERVER
    };
    for cold in [cold_gpu, cold_cpu] {
        let (divider, loads) = (&mut Divider::default(), &skewed(512));
        divide(divider, cold, loads, 10);
        divide(divider, SERVER, loads, 20);
        assert!(divide(divider, SERVER, loads, 10) < 1.05 * SERVER.best(loads));
    }
}

#[test]
fn one_slow_batch_does_not_move_the_division() {
    let (divider, loads) = (&mut Divider::default(), &skewed(512));
    divide(divider, SERVER, loads, 30);
    let before = divider.divide(demand(loads)).of_gpu;
    divide(divider, WEAK_CPU, loads, 1);
    assert_eq!(divider.divide(demand(loads)).of_gpu, before);
}

#[test]
fn cached_experts_go_to_the_gpu_however_light_they_are() {
    let loads = &skewed(512);
    let is_cached = &Vec::from_iter((0..EXPERTS).map(|expert| expert % 4 == 3));
    let division = Divider::default().divide(Demand {
        is_cached,
        ..demand(loads)
    });
    assert!(division.cpu_experts() > 0);
    assert!((0..EXPERTS).all(|it| !is_cached[it] || division.of_gpu().contains(&it)));
}

/// A host that has a way of its own, and runs prompts of 40 layers.
#[derive(Clone, Copy, Default)]
struct Host {
    /// So many of the first divisions take a hundred times as long on the CPU and in their overhead.
    cold_divisions: usize,
    /// The experts that a divided layer uploads for the next one.
    ahead: usize,
    way: HostsWay,
}

impl Host {
    /// How many of 640 batches run the host's way, and their time over what that way alone would take.
    fn run(mut self, machine: Machine, loads: &[usize]) -> (usize, f64) {
        let mut divider = Divider::new(self.way);
        let of_host = match self.way {
            HostsWay::Uploads => machine.undivided(loads),
            HostsWay::Cpu => machine.run(loads, &[]).total,
        };
        let (mut undivided, mut total, mut way) = (0, Duration::ZERO, Way::Undivided);
        for batch in 0..640 {
            let ahead = self.ahead * usize::from(way == Way::Divided && batch % 40 != 0);
            let division = divider.divide(Demand {
                is_ahead: &vec![true; ahead],
                ..demand(loads)
            });
            way = match divider.skips(demand(loads).input_bytes) {
                true => Way::Undivided,
                false => divider.way(&division),
            };
            if way == Way::Divided {
                let mut times = machine.run_with_ahead(loads, division.of_gpu(), ahead);
                total += times.total;
                if self.cold_divisions > 0 {
                    self.cold_divisions -= 1;
                    (times.cpu, times.total) = (100 * times.cpu, 200 * times.total);
                }
                divider.learn(&division, times);
                continue;
            } else if way == Way::TimedUndivided {
                divider.learn_undivided(&division, of_host);
            }
            undivided += 1;
            total += of_host;
        }
        (undivided, total.div_duration_f64(640 * of_host))
    }
}

const COSTLY: Machine = Machine {
    overhead: 2400.0,
    ..WEAK_CPU
};

#[test]
fn the_hosts_own_way_runs_only_where_dividing_does_not_gain() {
    let (undivided, time) = Host::default().run(SERVER, &skewed(512));
    assert!(undivided == 0 && time < 0.5, "{undivided} {time}");
    let costlier = Machine {
        overhead: 4000.0,
        ..COSTLY
    };
    let (undivided, time) = Host::default().run(costlier, &[128; EXPERTS]);
    assert!(undivided > 600 && time < 1.02, "{undivided} {time}");
}

#[test]
fn slow_first_divisions_do_not_leave_the_batches_to_the_host() {
    for cold_divisions in 1..=FIRST_DIVISIONS {
        let host = Host {
            cold_divisions,
            ..Host::default()
        };
        let (undivided, _) = host.run(SERVER, &skewed(2048));
        assert!(undivided < 16, "{undivided} after {cold_divisions}");
    }
}

const UPLOADS_AHEAD: Host = Host {
    cold_divisions: 0,
    ahead: 40,
    way: HostsWay::Uploads,
};

#[test]
fn a_gain_that_comes_only_from_uploading_ahead_outlasts_the_batches_that_have_none() {
    let loads = &[128; EXPERTS];
    assert!(Host::default().run(COSTLY, loads).1 > 1.0);
    let (undivided, time) = UPLOADS_AHEAD.run(COSTLY, loads);
    assert!(undivided < 16 && time < 0.85, "{undivided} {time}");
}

#[test]
fn uploads_that_wait_for_the_products_are_not_taken_for_a_slow_link() {
    let slow_gpu = Machine {
        upload: 5.0,
        gpu_token: 0.5,
        cpu_token: 10.0,
        ..COSTLY
    };
    let (undivided, time) = UPLOADS_AHEAD.run(slow_gpu, &[512; EXPERTS]);
    assert!(undivided > 590 && time < 1.01, "{undivided} {time}");
}

#[test]
fn a_host_that_would_use_the_cpu_loses_nothing_where_the_formula_misjudges_it() {
    let host = Host {
        way: HostsWay::Cpu,
        ..Host::default()
    };
    // BF16 on AMX, whose experts the CPU's own threads decode for the GPU.
    let fast_products = Machine {
        upload: 260.0,
        staging: 250.0,
        cpu_read: 75.0,
        cpu_token: 1.35,
        ..SERVER
    };
    let (undivided, time) = host.run(fast_products, &skewed(512));
    assert!(undivided > 600 && time < 1.02, "{undivided} {time}");
    let (undivided, time) = host.run(fast_products, &skewed(4096));
    assert!(undivided < 16 && time < 0.75, "{undivided} {time}");
    let (undivided, time) = host.run(WEAK_CPU, &skewed(4096));
    assert!(undivided == 0 && time < 0.01, "{undivided} {time}");
}

#[test]
fn a_batch_that_is_all_cached_is_left_to_the_host() {
    let (mut divider, loads) = (Divider::default(), &skewed(64));
    let division = divider.divide(Demand {
        is_cached: &[true; EXPERTS],
        ..demand(loads)
    });
    assert_eq!(divider.way(&division), Way::Undivided);
    // The host would upload these again.
    let division = divider.divide(Demand {
        is_ahead: &[true; EXPERTS],
        ..demand(loads)
    });
    assert_eq!(divider.way(&division), Way::Divided);
}

#[test]
fn a_share_outside_0_to_1_is_refused() {
    for share in [-0.1, 1.5, f64::NAN] {
        let message = Divider::fixed(share).unwrap_err().to_string();
        assert!(message.contains(&format!("expected 0 to 1, found {share}")));
    }
}

proptest! {
    #![proptest_config(crate::base::seeded(128))]

    #[test]
    fn a_fixed_share_takes_the_busiest_whatever_was_measured_or_is_cached(
        experts in vec((0..6usize, any::<bool>()), 0..40),
        share in 0.0..=1.0,
    ) {
        let (loads, is_cached): (Vec<_>, Vec<_>) = experts.into_iter().unzip();
        let divider = &mut Divider::fixed(share).unwrap();
        let first = divider.divide(demand(&loads));
        divide(divider, WEAK_CPU, &loads, 5);
        let later = divider.divide(Demand { is_cached: &is_cached, ..demand(&loads) });
        prop_assert_eq!(first.of_gpu(), later.of_gpu());
        prop_assert_eq!(divider.way(&later), Way::Divided);

        let used = loads.iter().filter(|&&load| load > 0).count();
        prop_assert_eq!(first.of_gpu().len() + first.cpu_experts(), used);
        prop_assert!((first.of_gpu().len() as f64 - share * used as f64).abs() <= 0.5);
        let least = first.of_gpu().iter().map(|&it| loads[it]).min().unwrap_or(usize::MAX);
        prop_assert!((0..loads.len()).all(|it| first.of_gpu().contains(&it) || loads[it] <= least));
    }
}
