//! Typed reading of a config's or a GGUF file's keys, with errors that name the key.

use serde::Deserialize;
use serde_json::Value;

/// What reading gives, before an error is tied to its file.
pub type Outcome<T> = Result<T, String>;

pub trait Keys {
    /// The value, unless it is absent or null.
    fn optional<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Outcome<Option<T>>;

    fn required<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Outcome<T> {
        self.optional(key)?.ok_or_else(|| format!("it lacks `{key}`"))
    }

    /// False if it is absent.
    fn flag(&self, key: &str) -> Outcome<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// A count from 1 to `limit`.
    fn size(&self, key: &str, limit: usize) -> Outcome<Option<usize>> {
        match self.optional(key)? {
            Some(size) if !(1..=limit).contains(&size) => {
                Err(format!("`{key}` is {size}; it must be from 1 to {limit}"))
            }
            size => Ok(size),
        }
    }

    fn required_size(&self, key: &str, limit: usize) -> Outcome<usize> {
        self.size(key, limit)?.ok_or_else(|| format!("it lacks `{key}`"))
    }

    /// A finite number above 0.
    fn positive(&self, key: &str) -> Outcome<Option<f32>> {
        match self.optional::<f32>(key)? {
            Some(value) if !(value.is_finite() && value > 0.0) => {
                Err(format!("`{key}` is {value}; it must be above 0"))
            }
            value => Ok(value),
        }
    }
}

impl Keys for Value {
    fn optional<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Outcome<Option<T>> {
        Option::deserialize(&self[key]).map_err(|error| format!("`{key}`: {error}"))
    }
}

/// The entries of the objects in one, where later ones win.
pub fn merged<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Value {
    let entries = objects.into_iter().filter_map(Value::as_object).flatten();
    Value::Object(entries.map(|(key, value)| (key.clone(), value.clone())).collect())
}
