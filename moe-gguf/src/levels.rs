//! The 16 values that a nibble can stand for, as tables of bytes.

/// Small integers, by their nibble.
#[derive(Clone, Copy)]
pub struct Levels(pub [i8; 16]);

pub const NON_LINEAR: Levels = Levels([
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
]);
pub const TWICE_E2M1: Levels = Levels::with_signs([0, 1, 2, 3, 4, 6, 8, 12]);

// Iterators are not available in constants.
impl Levels {
    /// Three bits that choose one of `magnitudes`, and a fourth for the sign.
    pub const fn with_signs(magnitudes: [i8; 8]) -> Self {
        let mut levels = [0; 16];
        let mut index = 0;
        while index < 8 {
            levels[index] = magnitudes[index];
            levels[8 + index] = -magnitudes[index];
            index += 1;
        }
        Self(levels)
    }

    /// The largest magnitude.
    pub const fn peak(self) -> usize {
        let mut peak = 0;
        let mut index = 0;
        while index < 16 {
            if self.0[index].unsigned_abs() > peak {
                peak = self.0[index].unsigned_abs();
            }
            index += 1;
        }
        peak as usize
    }

    /// The most doublings that keep the levels within `±limit`.
    pub const fn shift_within(self, limit: usize) -> i32 {
        (limit / self.peak()).ilog2() as i32
    }

    /// Each level times `2^shift`, plus `offset`. Beyond 127 it is to be read as unsigned.
    pub const fn table(self, shift: i32, offset: usize) -> [i8; 16] {
        let mut table = self.0;
        let mut index = 0;
        while index < 16 {
            table[index] = (table[index] << shift).wrapping_add(offset as i8);
            index += 1;
        }
        table
    }
}
