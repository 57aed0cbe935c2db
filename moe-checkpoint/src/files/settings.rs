//! Typed access to `config.json`.

use moe_core::{Error, Result};
use serde_json::Value;

/// An object in a config. A key that is absent or `null` has no value, and unknown keys are never
/// looked at.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// Searched in order.
    scopes: [&'a Value; 2],
    file: &'a str,
}

impl<'a> Settings<'a> {
    /// A model's settings: those under `text_config`, then those at the top. `file` names them in
    /// errors.
    pub fn new(config: &'a Value, file: &'a str) -> Self {
        Self {
            scopes: [&config["text_config"], config],
            file,
        }
    }

    /// The settings at the top alone.
    pub fn top(self) -> Self {
        self.within(self.scopes[1])
    }

    /// The settings in another object of the same file.
    pub fn within(self, object: &'a Value) -> Self {
        Self {
            scopes: [object, object],
            ..self
        }
    }

    /// The settings in the object under a key. There are none if it has no value.
    pub fn object(self, key: &str) -> Self {
        self.within(self.get(key).unwrap_or(&Value::Null))
    }

    /// The members of the object under a key, in the file's order where that matters.
    pub fn members(self, key: &str) -> impl Iterator<Item = (&'a str, Self)> + use<'a> {
        let value = self.get(key).unwrap_or(&Value::Null);
        let sorted = value.as_object().into_iter().flatten();
        let sorted = sorted.map(|(key, value)| (key.as_str(), value));
        // See `json::read_config`.
        let in_order = value.as_array().into_iter().flatten();
        let in_order = in_order.filter_map(|pair| Some((pair[1].as_str()?, &pair[0])));
        let all = sorted.chain(in_order);
        all.map(move |(key, value)| (key, self.within(value)))
    }

    /// The keys at the top.
    pub(crate) fn top_keys(self) -> impl Iterator<Item = &'a str> {
        self.scopes[1]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key.as_str())
    }

    /// The name of the file.
    pub fn file(self) -> &'a str {
        self.file
    }

    /// The value of a key.
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.scopes
            .iter()
            .map(|scope| &scope[key])
            .find(|value| !value.is_null())
    }

    /// The error for a key whose value cannot be used.
    pub fn unexpected(self, key: &str, expected: impl std::fmt::Display) -> Error {
        let found = self.get(key).map_or("nothing".into(), |value| {
            value.to_string().chars().take(80).collect::<String>()
        });
        Error::mismatch(format_args!("{}: {key}", self.file), expected, found)
    }

    /// Puts the file's name before an error.
    pub fn blame(self, error: Error) -> Error {
        error.about(self.file)
    }

    fn typed<T>(
        self,
        key: &str,
        expected: impl std::fmt::Display,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key)
            .map(|value| read(value).ok_or_else(|| self.unexpected(key, expected)))
            .transpose()
    }

    /// A string.
    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    /// A string in lower case, which is empty if the key has no value.
    pub fn lower_case(self, key: &str) -> Result<String> {
        Ok(self.text(key)?.unwrap_or("").to_ascii_lowercase())
    }

    /// A number.
    pub fn number(self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    /// A boolean, which Python also writes as 0 or 1.
    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", |value| {
            value.as_bool().or(whole(value, 1).map(|bit| bit == 1))
        })
    }

    /// A whole number up to `limit`.
    pub fn count(self, key: &str, limit: usize) -> Result<Option<usize>> {
        self.typed(key, format_args!("a whole number up to {limit}"), |value| {
            whole(value, limit)
        })
    }

    /// A list of whole numbers up to `limit`.
    pub fn counts(self, key: &str, limit: usize) -> Result<Option<Vec<usize>>> {
        let read = |value: &Value| {
            value
                .as_array()?
                .iter()
                .map(|value| whole(value, limit))
                .collect()
        };
        self.typed(
            key,
            format_args!("a list of whole numbers up to {limit}"),
            read,
        )
    }

    /// A whole number from 1 to `limit`, under the first of `keys` that is there.
    pub fn size(self, keys: &[&str], limit: usize) -> Result<usize> {
        let key = keys
            .iter()
            .find(|key| self.get(key).is_some())
            .unwrap_or(&keys[0]);
        let size = self
            .get(key)
            .and_then(|value| whole(value, limit))
            .filter(|&size| size > 0);
        size.ok_or_else(|| self.unexpected(key, format_args!("a whole number from 1 to {limit}")))
    }
}

fn whole(value: &Value, limit: usize) -> Option<usize> {
    value
        .as_f64()
        .filter(|number| number.fract() == 0.0 && (0.0..=limit as f64).contains(number))
        .map(|number| number as usize)
}
