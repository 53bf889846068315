//! `citric_rs._core`: converts values, releases the GIL and maps errors. `_core.pyi` documents it.

#![forbid(unsafe_code)]

mod arguments;
mod arrays;
mod checkpoint;
mod engine;
mod errors;
mod exit;
mod grammar;
mod layer_runner;
mod machine;
mod matrix;
mod packers;
mod params;
mod relay;
mod request;
mod waiting;
mod workers;

#[pyo3::pymodule(name = "_core")]
mod module {
    #[pymodule_export]
    use crate::{
        checkpoint::{Checkpoint, float_tensors, gguf_metadata},
        engine::Engine,
        grammar::{Grammar, Vocabulary},
        layer_runner::{LayerRunner, Stream},
        machine::{cache_line_seconds, check_kernels, cpu, limits},
        matrix::Matrix,
        packers::{pack_blocks, pack_trits, row_bytes},
        params::default_params,
        request::{Doorbell, Embedding, Request, Scoring, Update},
        workers::{ByteMatrix, Workers},
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::exit::register(module)
    }
}
