//! Checked reading of a config's keys, be they JSON or GGUF metadata. A null counts as absent.

use serde_json::Value;

use crate::{Error, Result};

/// The keys and values of a GGUF file or a JSON object.
pub type Metadata = serde_json::Map<String, Value>;

/// Far above any real model, and low enough that a product of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 12;

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    map: &'a Metadata,
    /// Goes before each key.
    prefix: &'a str,
}

/// What a value must be: a description for the error, and a reader.
pub struct Kind<T>(&'static str, fn(&Value) -> Option<T>);

fn integer(value: &Value, least: usize, most: usize) -> Option<usize> {
    usize::try_from(value.as_u64()?).ok().filter(|value| (least..=most).contains(value))
}

fn float(value: &Value) -> Option<f32> {
    value.as_f64().map(|value| value as f32).filter(|value| value.is_finite() && *value >= 0.0)
}

pub const SIZE: Kind<usize> = Kind("a whole number from 1 to 2^24", |v| integer(v, 1, MAX_SIZE));
pub const COUNT: Kind<usize> = Kind("a whole number from 0 to 2^24", |v| integer(v, 0, MAX_SIZE));
pub const POSITIONS: Kind<usize> =
    Kind("a whole number from 1 to 2^31", |v| integer(v, 1, 1 << 31));
pub const LAYERS: Kind<usize> =
    Kind("a whole number from 1 to 1024", |v| integer(v, 1, MAX_LAYERS));
pub const HEAD_DIM: Kind<usize> = Kind("an even number from 2 to 4096", |v| {
    integer(v, 2, MAX_HEAD_DIM).filter(|size| size.is_multiple_of(2))
});
pub const EXPERTS: Kind<usize> = Kind("a whole number from 1 to 4096", |v| integer(v, 1, 1 << 12));
pub const TAPS: Kind<usize> = Kind("a whole number from 1 to 64", |v| integer(v, 1, 64));
pub const STATE_DIM: Kind<usize> =
    Kind("a whole number from 1 to 4096", |v| integer(v, 1, MAX_HEAD_DIM));
pub const SIGN: Kind<f32> =
    Kind("1 or -1", |v| Some(v.as_i64().filter(|v| [1, -1].contains(v))? as f32));
pub const POSITIVE: Kind<f32> = Kind("a positive number", |v| float(v).filter(|&v| v > 0.0));
pub const NUMBER: Kind<f32> = Kind("a number that is not negative", float);
pub const FLAG: Kind<bool> = Kind("true or false", Value::as_bool);
pub const TEXT: Kind<String> = Kind("a string", |v| v.as_str().map(String::from));
/// Some files write "none" as a negative id.
pub const TOKENS: Kind<Vec<u32>> = Kind("a token id or a list of them", |v| {
    let ids = v.as_array().map_or(std::slice::from_ref(v), Vec::as_slice);
    let ids: Option<Vec<i64>> = ids.iter().map(Value::as_i64).collect();
    Some(ids?.into_iter().filter_map(|id| id.try_into().ok()).collect())
});

impl<T> Kind<T> {
    pub fn read(&self, key: &str, value: &Value) -> Result<T> {
        self.1(value).ok_or_else(|| bad_key(key, value, self.0))
    }
}

pub fn bad_key(key: &str, found: impl ToString, expected: impl Into<String>) -> Error {
    let found = found.to_string().chars().take(80).collect();
    Error::BadKey { key: key.into(), found, expected: expected.into() }
}

impl<'a> Fields<'a> {
    pub fn new(map: &'a Metadata, prefix: &'a str) -> Self {
        Self { map, prefix }
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.map.get(&self.name(key)).filter(|value| !value.is_null())
    }

    pub fn optional<T>(&self, key: &str, kind: Kind<T>) -> Result<Option<T>> {
        self.value(key).map(|value| kind.read(&self.name(key), value)).transpose()
    }

    pub fn required<T>(&self, key: &str, kind: Kind<T>) -> Result<T> {
        self.optional(key, kind)?.ok_or_else(|| Error::MissingKey(self.name(key)))
    }

    pub fn or<T>(&self, key: &str, kind: Kind<T>, default: T) -> Result<T> {
        Ok(self.optional(key, kind)?.unwrap_or(default))
    }

    /// For a number whose absence may also be written as zero.
    pub fn nonzero(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.optional(key, NUMBER)?.filter(|&value| value > 0.0))
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let object = |value: &'a Value| match value.as_object() {
            Some(map) => Ok(Self::new(map, "")),
            None => Err(bad_key(&self.name(key), value, "an object")),
        };
        self.value(key).map(object).transpose()
    }

    /// An absent list is empty.
    pub fn list<T>(&self, key: &str, kind: Kind<T>) -> Result<Vec<T>> {
        let name = self.name(key);
        match self.value(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(list)) => list.iter().map(|value| kind.read(&name, value)).collect(),
            Some(value) => Err(bad_key(&name, value, "a list")),
        }
    }

    /// A value for each layer, from a list or from one value that serves them all.
    pub fn per_layer<T: Clone>(
        &self,
        key: &str,
        kind: Kind<T>,
        layers: usize,
    ) -> Result<Option<Vec<T>>> {
        let name = self.name(key);
        let list = |value: &Value| match value.as_array() {
            None => Ok(vec![kind.read(&name, value)?; layers]),
            Some(list) if list.len() == layers => {
                list.iter().map(|v| kind.read(&name, v)).collect()
            }
            Some(list) => Err(bad_key(
                &name,
                format!("a list of {}", list.len()),
                format!("a list of {layers}, one for each layer"),
            )),
        };
        self.value(key).map(list).transpose()
    }

    /// Fails if one of the keys switches its feature on.
    pub fn refuse(&self, features: &[(&str, &str)]) -> Result<()> {
        let is_on = |value: &Value| {
            *value != false && value.as_f64() != Some(0.0) && *value != Value::Array(vec![])
        };
        match features.iter().find(|(key, _)| self.value(key).is_some_and(is_on)) {
            Some((key, feature)) => Err(Error::unsupported(
                format!("{feature} (`{}`)", self.name(key)),
                "choose a model without it",
            )),
            None => Ok(()),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        self.map.keys()
    }
}
