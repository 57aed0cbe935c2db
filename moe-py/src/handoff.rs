//! The CPU's side of the exchange with a GPU stream. No Python runs here. `docs/hybrid.md` describes the protocol.
//!
//! Each layer has a flag in host memory. The stream copies a batch into a buffer, writes `buffer << 24 | tokens` to the
//! flag, and later waits for it to be zero. One thread polls all flags, runs the batch and writes that zero.
#![allow(unsafe_code)]

use crate::run::{Experts, WORKSPACE};
use crate::{Raise, array::Array};
use moe_kernels::internal::{Floats, FloatsMut, within};
use moe_kernels::{Batch, Dtype, Error, ErrorKind};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The poller spins for this long after a batch. Then it naps, since a replayed graph cannot wake it.
const SPIN: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_millis(12);

static STATIONS: Mutex<Vec<Arc<Post>>> = Mutex::new(Vec::new());
/// Changes whenever `STATIONS` does.
static EDITION: AtomicUsize = AtomicUsize::new(0);
static POLLER: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
static DRAINING: AtomicBool = AtomicBool::new(false);
static STOPPED: AtomicBool = AtomicBool::new(false);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Host memory that outlives any request for it. `input` holds I64 ids, F32 weights and hidden states, in that order.
#[derive(Clone, Copy)]
struct Buffer {
    input: usize,
    output: usize,
    capacity: usize,
    dtype: Dtype,
}

struct Post {
    number: usize,
    flag: &'static AtomicU32,
    /// One byte for each id, which the host may overwrite at any time.
    mask: Py<Array>,
    experts: Mutex<Arc<moe_kernels::Experts>>,
    buffers: Mutex<BTreeMap<u8, Buffer>>,
    failure: Mutex<Option<Error>>,
}

impl Post {
    /// Runs the batch that `request` describes. On any failure the output is NaN, and the error is kept.
    fn serve(&self, request: u32, ids: &mut Vec<i32>, mask: &mut Vec<bool>) -> Result<(), Error> {
        let experts = lock(&self.experts).clone();
        let tokens = request as usize & 0xff_ffff;
        let buffer = lock(&self.buffers)
            .get(&((request >> 24) as u8))
            .copied()
            .filter(|buffer| tokens <= buffer.capacity);
        let buffer = buffer.ok_or_else(|| {
            Error::new(
                ErrorKind::Internal,
                format_args!("unknown request {request:#x}"),
            )
        })?;
        let pairs = tokens * experts.top_k();
        let bytes = tokens * experts.hidden_size() * buffer.dtype.size();
        // SAFETY: the buffer has room for this many tokens, and the stream leaves it alone while the flag is set. The
        // mask has a byte for each id, and is read only atomically.
        let (input, output, flags) = unsafe {
            use std::{ptr::with_exposed_provenance_mut as at, slice};
            let flags = slice::from_raw_parts(
                self.mask.get().start().cast::<AtomicU8>(),
                self.mask.get().shape[0],
            );
            (
                slice::from_raw_parts(at::<u8>(buffer.input), 12 * pairs + bytes),
                slice::from_raw_parts_mut(at::<u8>(buffer.output), bytes),
                flags,
            )
        };
        let run = || {
            let wide = &input[..8 * pairs];
            let weights = &input[8 * pairs..12 * pairs];
            let hidden = &input[12 * pairs..];
            ids.clear();
            ids.extend(bytemuck::cast_slice(wide).iter().map(|&id: &i64| {
                if (0..flags.len() as i64).contains(&id) {
                    id as i32
                } else {
                    -1
                }
            }));
            mask.clear();
            mask.extend(flags.iter().map(|flag| flag.load(Relaxed) != 0));
            if let Some(id) = (0..mask.len()).find(|&id| !mask[id] && !experts.is_loaded(id)) {
                return Err(Error::invalid(format_args!(
                    "gpu_experts_mask: expert {id} is unmasked, but load_masked_experts=False left it out"
                )));
            }
            let both = Floats::from_bytes(buffer.dtype, hidden)
                .zip(FloatsMut::from_bytes(buffer.dtype, output));
            let (hidden, output) = both.ok_or_else(|| {
                Error::mismatch("hidden_states", "F32, BF16 or F16", buffer.dtype)
            })?;
            let batch = Batch::erased(hidden, ids, bytemuck::cast_slice(weights)).mask(mask);
            WORKSPACE.with_borrow_mut(|workspace| experts.forward_erased(workspace, batch, output))
        };
        let outcome = catch_unwind(AssertUnwindSafe(run))
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the poller panicked")));
        outcome.inspect_err(|_| output.fill(0xff))
    }
}

fn poll() {
    let mut posts = Vec::new();
    let mut edition = usize::MAX;
    let mut last = Instant::now();
    let (mut ids, mut mask) = (Vec::new(), Vec::new());
    while !STOPPED.load(Acquire) {
        if edition != EDITION.load(Acquire) {
            (edition, posts) = (EDITION.load(Acquire), lock(&STATIONS).clone());
        }
        let napping = last.elapsed() > SPIN;
        for post in (0..if napping {
            1
        } else {
            2048 / (posts.len() + 1) + 1
        })
            .flat_map(|_| &posts)
        {
            let request = post.flag.load(Acquire);
            if request != 0 {
                if !DRAINING.load(Relaxed)
                    && let Err(error) = post.serve(request, &mut ids, &mut mask)
                {
                    lock(&post.failure).get_or_insert(error);
                }
                post.flag.store(0, Release);
                last = Instant::now();
            }
        }
        if last.elapsed() > SPIN {
            let start = Instant::now();
            thread::park_timeout(NAP);
            // An early wake means that a batch is on its way.
            last = if start.elapsed() < NAP {
                Instant::now()
            } else {
                last
            };
        } else if last.elapsed() > Duration::from_millis(1) {
            thread::yield_now();
        }
    }
}

fn wake() {
    lock(&POLLER)
        .as_ref()
        .inspect(|poller| poller.thread().unpark());
}

/// One layer's place with the poller. It leaves when this is dropped, by which time its stream must be idle.
#[pyclass(frozen)]
pub struct Station(Arc<Post>);

#[pymethods]
impl Station {
    /// `flag` is the address of four zero bytes that are never freed.
    #[new]
    fn new(experts: &Experts, mask: Py<Array>, flag: usize) -> PyResult<Self> {
        if mask
            .get()
            .require_shape(&[experts.inner.id_count()])?
            .dense()?
            .len()
            != experts.inner.id_count()
        {
            return Err(mask.get().wrong("booleans", "wider elements"));
        }
        // SAFETY: as stated above; the other side writes it only as a whole.
        let flag = unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(flag)) };
        let (mut poller, mut stations) = (lock(&POLLER), lock(&STATIONS));
        if poller.is_none() {
            *poller = Some(
                thread::Builder::new()
                    .name("moe-poller".into())
                    .spawn(poll)?,
            );
        }
        let experts = experts.inner.clone().into();
        let number = EDITION.fetch_add(1, Release);
        stations.push(Arc::new(Post {
            number,
            flag,
            mask,
            experts,
            buffers: Mutex::default(),
            failure: Mutex::default(),
        }));
        Ok(Self(stations[stations.len() - 1].clone()))
    }

    /// Identifies the station to the callbacks.
    #[getter]
    fn number(&self) -> usize {
        self.0.number
    }

    /// Swaps in experts of the same shape.
    fn replace(&self, experts: &Experts) {
        *lock(&self.0.experts) = experts.inner.clone();
    }

    /// Says which buffer requests mean by `number`.
    fn set_buffer(
        &self,
        number: u8,
        input: usize,
        output: usize,
        capacity: usize,
        dtype: &str,
    ) -> PyResult<()> {
        let capacity = within("tokens in a batch", capacity, 1 << 23).raise()?;
        lock(&self.0.buffers).insert(
            number,
            Buffer {
                input,
                output,
                capacity,
                dtype: dtype.parse().raise()?,
            },
        );
        Ok(())
    }

    /// Wakes the poller, and raises any failure since the last call.
    fn check(&self) -> PyResult<()> {
        wake();
        lock(&self.0.failure).take().map_or(Ok(()), Err).raise()
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        lock(&STATIONS).retain(|post| post.number != self.0.number);
        EDITION.fetch_add(1, Release);
    }
}

/// The addresses of two host functions that do what the stream's own write and wait do, for drivers without those.
///
/// Their argument is `station << 32 | request` itself, so there is no record to keep alive or to leak.
#[pyfunction]
pub fn callbacks() -> (usize, usize) {
    fn flag(argument: usize) -> Option<&'static AtomicU32> {
        lock(&STATIONS)
            .iter()
            .find(|post| post.number == argument >> 32)
            .map(|post| post.flag)
    }
    extern "C" fn write(argument: usize) {
        flag(argument).inspect(|flag| flag.store(argument as u32, Release));
        wake();
    }
    extern "C" fn wait(argument: usize) {
        let flag = flag(argument);
        while flag.is_some_and(|flag| flag.load(Acquire) != 0) && !STOPPED.load(Relaxed) {
            thread::yield_now();
        }
    }
    (write as *const () as usize, wait as *const () as usize)
}

/// From now on every request is released without being run, so that streams empty quickly at exit.
#[pyfunction]
pub fn drain() {
    DRAINING.store(true, Relaxed);
    wake();
}

/// Ends the poller, before the driver takes the flags' memory away.
#[pyfunction]
pub fn stop(py: Python) {
    STOPPED.store(true, Release);
    wake();
    let poller = lock(&POLLER).take();
    py.detach(|| drop(poller.map(JoinHandle::join)));
}
