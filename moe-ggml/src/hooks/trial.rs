//! A check at start-up: one tiny block of experts must give the same through us as on the host's own kernels.
//!
//! The layouts can be right while a meaning has changed. This takes the whole way that a model's graph does,
//! so a later ggml that passes it has a fair chance.

use super::backend;
use crate::host::abi::{self, Tensor};
use crate::host::{Context, CpuBackend, Host, as_too_new};
use moe_core::{Error, ErrorKind, Result, f16};
use std::slice;

const EXPERTS: usize = 3;
const TOP_K: usize = 2;
const TOKENS: usize = 2;
/// The hidden size, and an expert's width.
const SIZE: usize = 64;
/// Both sides may round activations to 8 bits. A mistake would be off by about 1.
const MOST_ERROR: f32 = 0.1;

pub fn run() -> Result<()> {
    let functions = Host::get().functions;
    let context = Context::new(functions, 16, 16)?;
    let graph = context.new_graph();
    let cpu = CpuBackend::new()?;
    // SAFETY: the context has room for these tensors, whose shapes fit their operations. Each is allocated
    // before it is filled, and nothing is used after its buffer has been freed.
    unsafe {
        let tensor = |type_id, [a, b, c]: [usize; 3]| {
            (functions.new_tensor_3d)(context.raw, type_id, a, b, c)
        };
        let stacks = [(); 3].map(|()| tensor(abi::Q8_0, [SIZE, SIZE, EXPERTS]));
        let states = tensor(abi::F32, [SIZE, 1, TOKENS]);
        let ids = tensor(abi::I32, [TOP_K, TOKENS, 1]);
        let weights = tensor(abi::F32, [1, TOP_K, TOKENS]);
        let product = |stack, input| (functions.mul_mat_id)(context.raw, stack, input, ids);
        let [gate, up] = [stacks[0], stacks[1]].map(|stack| product(stack, states));
        let down = product(stacks[2], (functions.swiglu_split)(context.raw, gate, up));
        let weighted = (functions.mul)(context.raw, down, weights);
        let row = SIZE * size_of::<f32>();
        let choice = |index| {
            (functions.view_2d)(
                context.raw,
                weighted,
                SIZE,
                TOKENS,
                TOP_K * row,
                index * row,
            )
        };
        let sum = (functions.add)(context.raw, choice(0), choice(1));
        (functions.build_forward_expand)(graph, sum);

        let memory = (functions.backend_cpu_buffer_type)();
        let buffer = (functions.backend_alloc_ctx_tensors_from_buft)(context.raw, memory);
        if buffer.is_null() {
            return Err(Error::new(ErrorKind::OutOfMemory, "ggml made no buffer"));
        }
        let bytes =
            |node: *mut Tensor| slice::from_raw_parts_mut((*node).data, (functions.nbytes)(node));
        fill(stacks.map(bytes), [states, weights].map(bytes), bytes(ids));
        let result = || {
            bytes(sum).fill(0);
            cpu.run(graph)
                .map(|()| bytemuck::cast_slice(bytes(sum)).to_vec())
        };
        let expected = result();
        backend::attach(cpu.0);
        let found = result();
        (functions.backend_buffer_free)(buffer);
        compare(&expected?, &found?, backend::take_counts(cpu.0).sums).map_err(as_too_new)
    }
}

fn fill(stacks: [&mut [u8]; 3], floats: [&mut [u8]; 2], ids: &mut [u8]) {
    // A linear congruential generator, whose top byte is good enough.
    let mut state = 1u32;
    let mut random_byte = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    for block in stacks
        .into_iter()
        .flat_map(|stack| stack.chunks_exact_mut(34))
    {
        block[..2].copy_from_slice(&f16::from_f32(1.0 / 512.0).to_le_bytes());
        // ggml's own quantizer never makes -128.
        block[2..].fill_with(|| random_byte() | 1);
    }
    for values in floats {
        bytemuck::cast_slice_mut(values).fill_with(|| f32::from(random_byte() as i8) / 64.0);
    }
    ids.copy_from_slice(bytemuck::bytes_of(&[2i32, 0, 1, 2]));
}

fn compare(expected: &[f32], found: &[f32], fused_sums: usize) -> Result<()> {
    const WHAT: &str = "a trial block of experts";
    if fused_sums != 1 {
        return Err(Error::mismatch(WHAT, "one call of our kernels", fused_sums));
    }
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|it| it * it).sum::<f32>();
    let gaps = &mut expected
        .iter()
        .zip(found)
        .map(|(expected, found)| expected - found);
    let error = (squares(gaps) / squares(&mut expected.iter().copied())).sqrt();
    match error <= MOST_ERROR {
        true => Ok(()),
        false => Err(Error::mismatch(
            WHAT,
            "ggml's own result",
            format_args!("an error of {error:.2}"),
        )),
    }
}
