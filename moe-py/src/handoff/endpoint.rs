//! One layer as the poller sees it: its flag, its buffers, and how a request is run.

use super::cpu_layer::{CpuLayer, Scratch, without_panic};
use super::lock;
use moe_kernels::host::{FloatSlice, FloatSliceMut, within};
use moe_kernels::{Dtype, Error, ErrorKind, Experts, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{ptr, slice};

/// A request has the count of tokens in its low bits, and the number of a buffer above them.
const TOKEN_BITS: u32 = 24;
const ID_BYTES: usize = size_of::<i64>();
const WEIGHT_BYTES: usize = size_of::<f32>();

/// The addresses of host memory for batches of up to `capacity` tokens.
#[derive(Clone)]
pub struct Buffer {
    /// A batch's ids, then its weights, then its hidden states.
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub capacity: usize,
    pub dtype: Dtype,
}

pub struct Endpoint {
    pub flag: &'static AtomicU32,
    /// Whether requests are served. The lock is held while one runs.
    is_open: Mutex<bool>,
    cpu_layer: Mutex<Arc<CpuLayer>>,
    buffers: Mutex<BTreeMap<u8, Buffer>>,
    failure: Mutex<Option<Error>>,
    /// How long the latest request took.
    pub time: Mutex<Duration>,
}

/// The bytes of input and of output for some tokens.
fn batch_bytes(experts: &Experts, tokens: usize, dtype: Dtype) -> [usize; 2] {
    let states = tokens * experts.hidden_size() * dtype.size();
    [
        tokens * experts.top_k() * (ID_BYTES + WEIGHT_BYTES) + states,
        states,
    ]
}

impl Endpoint {
    pub fn new(flag: &'static AtomicU32, cpu_layer: CpuLayer) -> Self {
        Self {
            flag,
            is_open: Mutex::new(true),
            cpu_layer: Mutex::new(cpu_layer.into()),
            buffers: Mutex::default(),
            failure: Mutex::default(),
            time: Mutex::default(),
        }
    }

    pub fn replace(&self, cpu_layer: CpuLayer) -> Result<()> {
        let shape = |experts: &Experts| {
            format!(
                "{} ids, {} a token, and hidden size {}",
                experts.as_host().id_count(),
                experts.top_k(),
                experts.hidden_size()
            )
        };
        let mut current = lock(&self.cpu_layer);
        let [expected, found] =
            [&current.experts, &cpu_layer.experts].map(|experts| shape(experts));
        if found != expected {
            return Err(Error::mismatch("new experts", expected, found));
        }
        *current = cpu_layer.into();
        Ok(())
    }

    /// Refuses a buffer that was laid out for another shape than that of the experts.
    ///
    /// # Safety
    /// Whenever a request names `number`, both ranges must be allocated, and nothing else may reach
    /// them until the flag is zero again.
    pub unsafe fn set_buffer(&self, number: u8, buffer: Buffer) -> Result<()> {
        within("tokens in a batch", buffer.capacity, 1 << (TOKEN_BITS - 1))?;
        let expected = batch_bytes(
            &lock(&self.cpu_layer).experts,
            buffer.capacity,
            buffer.dtype,
        );
        let found = [buffer.input.len(), buffer.output.len()];
        if found != expected {
            return Err(Error::mismatch(
                "bytes of input and output",
                format_args!("{expected:?}"),
                format_args!("{found:?}"),
            ));
        }
        lock(&self.buffers).insert(number, buffer);
        Ok(())
    }

    pub fn take_failure(&self) -> Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    /// Waits for any request that is running.
    pub fn close(&self) {
        *lock(&self.is_open) = false;
    }

    /// Answers the request in the flag, if there is one, and says whether there was. While
    /// `draining` it is only released.
    pub fn poll(&self, draining: bool, scratch: &mut Scratch) -> bool {
        let request = self.flag.load(Ordering::Acquire);
        if request == 0 {
            return false;
        }
        // The poller's list may be out of date, and the flag another layer's by now. A flag is
        // passed on only after `close`, so if this is still open, the request that was seen is its
        // own.
        let is_open = lock(&self.is_open);
        if !*is_open {
            return false;
        }
        let cpu_layer = lock(&self.cpu_layer).clone();
        let mut has_answered = false;
        if !draining {
            let start = Instant::now();
            match self.serve(&cpu_layer, request, scratch) {
                Ok(()) => has_answered = true,
                Err(error) => _ = lock(&self.failure).get_or_insert(error),
            }
            *lock(&self.time) = start.elapsed();
        }
        self.flag.store(0, Ordering::Release);
        // The deferred experts run beside the GPU's next work, and end before the next request is seen.
        if has_answered {
            cpu_layer.run_deferred(scratch);
        }
        true
    }

    /// On any failure of a known request, the output is NaN.
    fn serve(&self, cpu_layer: &CpuLayer, request: u32, scratch: &mut Scratch) -> Result<()> {
        let experts = &cpu_layer.experts;
        experts.threads().place_caller();
        let tokens = (request % (1 << TOKEN_BITS)) as usize;
        let buffer = lock(&self.buffers)
            .get(&((request >> TOKEN_BITS) as u8))
            .cloned();
        let Some(buffer) = buffer.filter(|buffer| tokens <= buffer.capacity) else {
            return Err(Error::new(
                ErrorKind::Internal,
                format_args!("unknown request {request:#x}"),
            ));
        };
        let at = ptr::with_exposed_provenance_mut::<u8>;
        // SAFETY: a request names this buffer, so by the duty of `set_buffer` these bytes are ours
        // for now.
        let input = unsafe { slice::from_raw_parts(at(buffer.input.start), buffer.input.len()) };
        // SAFETY: that duty covers the output too.
        let output =
            unsafe { slice::from_raw_parts_mut(at(buffer.output.start), buffer.output.len()) };
        let [input_bytes, output_bytes] = batch_bytes(experts, tokens, buffer.dtype);
        let run = || {
            let (ids, rest) = input[..input_bytes].split_at(tokens * experts.top_k() * ID_BYTES);
            let (weights, hidden) = rest.split_at(tokens * experts.top_k() * WEIGHT_BYTES);
            let hidden = FloatSlice::from_bytes(buffer.dtype, hidden);
            let output = FloatSliceMut::from_bytes(buffer.dtype, &mut output[..output_bytes]);
            let Some((hidden, output)) = hidden.zip(output) else {
                return Err(Error::mismatch(
                    "hidden_states",
                    "F32, BF16 or F16",
                    buffer.dtype,
                ));
            };
            let ids = bytemuck::cast_slice(ids);
            cpu_layer.answer(hidden, ids, bytemuck::cast_slice(weights), output, scratch)
        };
        without_panic(run).inspect_err(|_| output.fill(0xff))
    }
}
