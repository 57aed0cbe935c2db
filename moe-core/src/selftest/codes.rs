//! The values of small floats, from their definitions. Several formats' samples use them.

const E2M1_SIZES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

pub fn e2m1(code: u32) -> f32 {
    let size = E2M1_SIZES[code as usize % 8];
    if code < 8 { size } else { -size }
}

/// A code whose value is near `value`.
pub fn e2m1_near(value: f32) -> u32 {
    let is_reached = |size: &&f32| **size <= value.abs() * 1.4 + 0.2;
    let magnitude = E2M1_SIZES[1..].iter().filter(is_reached).count() as u32;
    magnitude | u32::from(value < 0.0) << 3
}

pub fn e4m3(code: u32) -> f32 {
    let (exponent, fraction) = ((code >> 3 & 15) as i32, (code & 7) as f32 / 8.0);
    let size = if exponent == 0 {
        fraction / 64.0
    } else {
        (1.0 + fraction) * (1 << exponent) as f32 / 128.0
    };
    if code < 128 { size } else { -size }
}
