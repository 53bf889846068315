//! Questions about the CPU.

use citric_engine::Limits;
use citric_kernels::{Isa, check};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pythonize::pythonize;

use crate::arguments::{Int, isa, optional_positive};
use crate::errors::raise;

#[pyfunction]
pub fn cpu(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let cpu = PyDict::new(py);
    cpu.set_item("isa", isa()?.name())?;
    cpu.set_item("available", Vec::from_iter(Isa::available().into_iter().map(Isa::name)))?;
    cpu.set_item("threads", citric_pool::default_threads())?;
    cpu.set_item("available_memory", citric_pool::available_memory())?;
    Ok(cpu)
}

#[pyfunction]
pub fn check_kernels(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let describe = |check: check::KernelCheck| {
        let row = PyDict::new(py);
        row.set_item("isa", check.isa)?;
        row.set_item("kernel", check.kernel)?;
        row.set_item("error", check.error)?;
        row.set_item("tolerance", check.tolerance)?;
        Ok(row)
    };
    py.detach(check::kernels).into_iter().map(describe).collect()
}

#[pyfunction]
#[pyo3(signature = (threads=None))]
pub fn limits(py: Python<'_>, threads: Option<Int>) -> PyResult<Bound<'_, PyAny>> {
    let (isa, threads) = (isa()?, optional_positive("threads", threads)?);
    let limits = py.detach(|| Limits::measure(isa, threads)).map_err(raise)?;
    Ok(pythonize(py, &limits)?)
}

#[pyfunction]
pub fn cache_line_seconds(py: Python<'_>) -> PyResult<f64> {
    let time = || Ok(citric_pool::Pool::new(Some(2))?.time_cache_line().as_secs_f64());
    py.detach(time).map_err(raise)
}
