//! The transformer one block at a time, with its matrix products done in Python.

use std::path::PathBuf;

use citric_checkpoint::{Layer, Role, Tensor};
use citric_model::{Options, Product};
use citric_pool::Pool;
use numpy::{PyArray2, PyArrayMethods, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::{Int, layout, optional_positive};
use crate::checkpoint::Checkpoint;
use crate::exit::call_python;
use crate::relay::Callbacks;

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Matrix {
    role: Option<Role>,
    tensor: Tensor,
}

impl Matrix {
    pub fn new(role: Option<Role>, tensor: &Tensor) -> Self {
        Self { role, tensor: tensor.clone() }
    }
}

#[pymethods]
impl Matrix {
    #[getter]
    fn name(&self) -> &str {
        self.tensor.name()
    }

    #[getter]
    fn role(&self) -> String {
        self.role.map(|role| role.to_string()).unwrap_or_default()
    }

    #[getter]
    fn layer(&self) -> Option<usize> {
        self.role?.layer()
    }

    #[getter]
    fn serves_per_layer_inputs(&self) -> bool {
        self.role.is_some_and(Role::serves_per_layer_inputs)
    }

    #[getter]
    fn writes_residual(&self) -> bool {
        self.role.is_some_and(Role::writes_residual)
    }

    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.tensor.rows(), self.tensor.cols())
    }

    #[pyo3(signature = (start=0, stop=usize::MAX))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        start: usize,
        stop: usize,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (rows, cols) = (start..stop.min(self.tensor.rows()), self.tensor.cols());
        filled(py, [rows.len(), cols], |values| {
            for (row, values) in rows.zip(values.chunks_exact_mut(cols)) {
                self.tensor.read_floats(row, values);
            }
            self.tensor.release();
        })
    }
}

#[pyclass(module = "citric_rs._core")]
pub struct Blocks {
    blocks: citric_model::Blocks,
    pool: Pool,
}

#[pymethods]
impl Blocks {
    #[new]
    #[pyo3(signature = (checkpoint, *, cache_dir, weights="f32", threads=None))]
    fn new(
        py: Python,
        checkpoint: &Checkpoint,
        cache_dir: PathBuf,
        weights: &str,
        threads: Option<Int>,
    ) -> PyResult<Self> {
        let options = Options { cache_dir, ..layout(weights, "exact", "auto", None)? };
        let threads = optional_positive("threads", threads)?;
        Callbacks::default().serve(py, |line| {
            let pool = Pool::new(threads)?;
            let progress = |stage: &str, done, total| line.progress(stage, done, total);
            let blocks = pool
                .run(|team| citric_model::Blocks::open(&checkpoint.0, &options, team, &progress))?;
            Ok(Self { blocks, pool })
        })
    }

    fn __len__(&self) -> usize {
        self.blocks.config().layers.len()
    }

    #[getter]
    fn head(&self) -> Matrix {
        Matrix::new(Some(Role::Head), &self.blocks.weights().head)
    }

    #[getter]
    fn residual_scale(&self) -> f32 {
        self.blocks.config().residual_scale
    }

    #[getter]
    fn logit_scale(&self) -> f32 {
        self.blocks.config().logit_scale
    }

    #[getter]
    fn logit_softcap(&self) -> Option<f32> {
        self.blocks.config().logit_softcap
    }

    #[getter]
    fn norms_outputs(&self) -> bool {
        self.blocks.weights().layers.iter().any(Layer::norms_outputs)
    }

    fn can_start_at(&self, block: usize) -> bool {
        self.blocks.can_start_at(block)
    }

    fn embed(&mut self, windows: Vec<Vec<u32>>, multiply: Bound<PyAny>) -> PyResult<Stream> {
        let (py, Self { blocks, pool }) = (multiply.py(), self);
        let stream =
            Callbacks { multiply: Some(multiply), ..Callbacks::default() }.serve(py, |line| {
                Ok(pool
                    .run(|team| blocks.embed(team, windows, &|product| line.multiply(product)))?)
            })?;
        Ok(Stream { stream, hidden_size: blocks.config().hidden_size })
    }

    fn advance(&mut self, stream: &mut Stream, multiply: Bound<PyAny>) -> PyResult<()> {
        if stream.stream.block >= self.__len__() {
            return Err(PyValueError::new_err("the stream has passed the last block"));
        }
        let (py, Self { blocks, pool }, stream) = (multiply.py(), self, &mut stream.stream);
        Callbacks { multiply: Some(multiply), ..Callbacks::default() }.serve(py, |line| {
            Ok(pool.run(|team| blocks.advance(team, stream, &|product| line.multiply(product)))?)
        })
    }
}

#[pyclass(module = "citric_rs._core")]
pub struct Stream {
    stream: citric_model::Stream,
    hidden_size: usize,
}

#[pymethods]
impl Stream {
    fn states<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let states = self.stream.states();
        filled(py, [states.len() / self.hidden_size, self.hidden_size], |copy| {
            copy.copy_from_slice(states)
        })
    }

    fn restart(&mut self, block: usize, states: PyReadonlyArray2<f32>) -> PyResult<()> {
        let own = self.stream.states();
        own.copy_from_slice(contents(&states, [own.len() / self.hidden_size, self.hidden_size])?);
        self.stream.block = block;
        Ok(())
    }
}

/// Has Python's `multiply` work a product out.
pub fn answer(multiply: &Bound<PyAny>, product: &mut Product) -> PyResult<()> {
    let (tokens, cols) = (product.inputs.len(), product.inputs.width());
    let inputs = filled(multiply.py(), [tokens, cols], |copy| {
        copy.copy_from_slice(product.inputs.values())
    })?;
    let matrices: Vec<_> =
        product.matrices.iter().map(|(role, tensor)| Matrix::new(Some(*role), tensor)).collect();
    let mut results = multiply.call1((matrices, inputs))?.try_iter()?;
    for index in 0..product.matrices.len() {
        let missing = || PyValueError::new_err("multiply must give a result for each matrix");
        let result: PyReadonlyArray2<f32> = results.next().ok_or_else(missing)??.extract()?;
        product.answer(index, contents(&result, [tokens, product.matrices[index].1.rows()])?);
    }
    Ok(())
}

/// NumPy allocates the array, since it asks for huge pages.
fn filled(
    py: Python<'_>,
    shape: [usize; 2],
    fill: impl FnOnce(&mut [f32]),
) -> PyResult<Bound<'_, PyArray2<f32>>> {
    let empty = || py.import("numpy")?.call_method1("empty", (shape, "float32"));
    let array = call_python(py, empty)?.cast_into::<PyArray2<f32>>()?;
    fill(array.readwrite().as_slice_mut()?);
    Ok(array)
}

fn contents<'a>(array: &'a PyReadonlyArray2<f32>, shape: [usize; 2]) -> PyResult<&'a [f32]> {
    if array.shape() != shape || !array.is_c_contiguous() {
        return Err(PyValueError::new_err(format!("expected an array of {shape:?} in C order")));
    }
    Ok(array.as_slice()?)
}
