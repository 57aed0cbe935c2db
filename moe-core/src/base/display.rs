//! How names and sizes appear in messages.

use std::fmt::{self, Display};

/// Prints text with everything that could steer a terminal escaped.
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '\\' | '"' | '\'' => write!(f, "{c}"),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

/// Prints a byte count in the largest binary unit that suits it.
pub struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        if power == 0 {
            return write!(f, "{} bytes", self.0);
        }
        let count = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let prefix = b"KMGTPE"[power as usize - 1] as char;
        write!(f, "{count:.2} {prefix}iB")
    }
}
