//! `citric_rs._core`: converts values, releases the GIL and maps errors. `_core.pyi` documents it.

#![forbid(unsafe_code)]

mod arguments;
mod checkpoint;
mod engine;
mod errors;
mod loading;
mod machine;
mod request;
mod waiting;

#[pyo3::pymodule(name = "_core")]
mod module {
    #[pymodule_export]
    use crate::{
        checkpoint::{Checkpoint, gguf_metadata},
        engine::Engine,
        machine::{check_kernels, cpu, limits},
        request::{Doorbell, Request, Update},
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
