//! `citric_rs._core`: converts values, releases the GIL and maps errors. `_core.pyi` documents it.

#![forbid(unsafe_code)]

mod arguments;
mod blocks;
mod checkpoint;
mod engine;
mod errors;
mod exit;
mod grammar;
mod machine;
mod params;
mod relay;
mod request;
mod waiting;

#[pyo3::pymodule(name = "_core")]
mod module {
    #[pymodule_export]
    use crate::{
        blocks::{Blocks, Matrix, Stream},
        checkpoint::{Checkpoint, gguf_metadata},
        engine::Engine,
        grammar::{Grammar, Vocabulary},
        machine::{check_kernels, cpu, limits},
        params::default_params,
        request::{Doorbell, Request, Scoring, Update},
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::exit::register(module)
    }
}
