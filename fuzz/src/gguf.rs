#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    moe_kernels::testing::fuzz::gguf(input);
});
