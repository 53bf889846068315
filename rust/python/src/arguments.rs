//! Python's strings and unbounded integers, as the engine's types.

use citric_engine::Error;
use citric_model::{HeadChoice, Isa, KvChoice, Options, Precision, StorageChoice};
use pyo3::PyResult;

use crate::errors::{machine_error, raise};

/// Wide enough that a value out of range gets our message, not an `OverflowError`.
pub type Int = i128;

fn refuse<T>(name: &'static str, expected: &'static str, found: String) -> PyResult<T> {
    Err(raise(Error::Parameter { name, expected, found }))
}

pub fn count(name: &'static str, value: Int) -> PyResult<usize> {
    if value < 0 {
        return refuse(name, "at least 0", value.to_string());
    }
    Ok(value.try_into().unwrap_or(usize::MAX))
}

pub fn optional_positive(name: &'static str, value: Option<Int>) -> PyResult<Option<usize>> {
    match value {
        Some(value @ ..1) => refuse(name, "at least 1", value.to_string()),
        _ => value.map(|value| count(name, value)).transpose(),
    }
}

pub fn token(place: &'static str, token: Int, vocab_size: usize) -> PyResult<u32> {
    token.try_into().map_err(|_| raise(Error::TokenOutOfRange { place, token, vocab_size }))
}

pub fn isa() -> PyResult<Isa> {
    Isa::from_env().map_err(machine_error)
}

pub fn precision(weights: &str) -> PyResult<Precision> {
    match weights {
        "auto" => Ok(Precision::Auto),
        "q4" => Ok(Precision::Q4),
        "q8" => Ok(Precision::Q8),
        "f32" => Ok(Precision::F32),
        _ => refuse("weights", r#""auto", "q4", "q8" or "f32""#, format!("{weights:?}")),
    }
}

pub fn storage(storage: &str) -> PyResult<StorageChoice> {
    match storage {
        "auto" => Ok(StorageChoice::Auto),
        "memory" => Ok(StorageChoice::Memory),
        "mapped" => Ok(StorageChoice::Mapped),
        _ => refuse("storage", r#""auto", "memory" or "mapped""#, format!("{storage:?}")),
    }
}

/// The options that decide how a model is laid out; the rest are left empty.
pub fn layout(
    weights: &str,
    head: &str,
    kv: &str,
    context: Option<Int>,
) -> PyResult<Options<'static>> {
    Ok(Options {
        weights: precision(weights)?,
        head: match head {
            "auto" => HeadChoice::Auto,
            "sketch" => HeadChoice::Sketch,
            "exact" => HeadChoice::Exact,
            _ => refuse("head", r#""auto", "sketch" or "exact""#, format!("{head:?}"))?,
        },
        kv: match kv {
            "auto" => KvChoice::Auto,
            "int8" => KvChoice::Int8,
            "f16" => KvChoice::F16,
            _ => refuse("kv", r#""auto", "int8" or "f16""#, format!("{kv:?}"))?,
        },
        context: optional_positive("context", context)?,
        ..Options::new(isa()?, Default::default())
    })
}
