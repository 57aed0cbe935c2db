//! The prefix of the names of a layer's tensors.

/// The start of the names of one layer's tensors, such as `model.layers.3`, or of something within
/// it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix(String);

impl Prefix {
    /// The prefix of the module with this name.
    pub fn new(module: &str) -> Self {
        Self(module.into())
    }

    /// This prefix followed by one more name.
    pub fn join(&self, name: impl std::fmt::Display) -> Self {
        Self(format!("{}.{name}", self.0))
    }

    /// The rest of this name, if it is that of something within `module`.
    pub fn within(&self, module: &Self) -> Option<&str> {
        self.strip_prefix(&**module)?.strip_prefix('.')
    }
}

impl std::ops::Deref for Prefix {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}
