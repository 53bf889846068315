//! The heavy arithmetic of `citric convert`, on NumPy's arrays.

use std::array::from_fn;
use std::sync::Arc;

use citric_formats::{BLOCK, Trellis};
use citric_kernels::matrix::MAX_COLS;
use citric_model::Isa;
use citric_pack::encode;
use citric_pack::viterbi::{self, Loss, ROWS};
use citric_pool::{Pool, Team};
use numpy::{PyArray2, PyArrayMethods, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::{Int, optional_positive};
use crate::arrays::{contents, contents_mut, filled};
use crate::errors::{machine_error, model_error};

type Array<'py, T> = Bound<'py, PyArray2<T>>;

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Workers {
    isa: Isa,
    pool: Arc<Pool>,
}

#[pymethods]
impl Workers {
    #[new]
    #[pyo3(signature = (threads=None))]
    fn new(threads: Option<Int>) -> PyResult<Self> {
        let pool = Pool::new(optional_positive("threads", threads)?).map_err(machine_error)?;
        Ok(Self { isa: Isa::from_env().map_err(machine_error)?, pool: pool.into() })
    }

    fn to_bytes(&self, weights: PyReadonlyArray2<f32>) -> PyResult<ByteMatrix> {
        let (py, [rows, cols]) = (weights.py(), sizes(&weights)?);
        if cols > MAX_COLS {
            return Err(PyValueError::new_err(format!("no kernel takes {cols} columns")));
        }
        let weights = contents(&weights, [rows, cols])?;
        let round = |team: &Team| citric_model::ByteMatrix::new(self.isa, weights, cols, team);
        let matrix = py.detach(|| self.pool.run(round)).map_err(model_error)?;
        Ok(ByteMatrix { matrix, pool: self.pool.clone() })
    }

    fn transpose<'py>(
        &self,
        values: PyReadonlyArray2<'py, f32>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (py, [rows, cols]) = (values.py(), sizes(&values)?);
        let values = contents(&values, [rows, cols])?;
        filled(py, [cols, rows], |out| {
            py.detach(|| self.pool.run(|team| citric_model::transpose(values, cols, out, team)));
        })
    }

    fn search_trellis<'py>(
        &self,
        bits: usize,
        wanted: PyReadonlyArray2<'py, f32>,
        shares: PyReadonlyArray2<'py, f32>,
        costs: [f32; BLOCK],
    ) -> PyResult<(Array<'py, u8>, Array<'py, f32>)> {
        let (py, rows) = (wanted.py(), wanted.dims()[0]);
        let trellis = Trellis::ALL.into_iter().find(|trellis| trellis.bits() == bits);
        let trellis = trellis.ok_or_else(|| PyValueError::new_err("a trellis has 2 to 5 bits"))?;
        let wanted: &[[f32; BLOCK]] = contents(&wanted, [rows, BLOCK])?.as_chunks().0;
        let shares = contents(&shares, [BLOCK, BLOCK])?.as_chunks().0;
        let loss = Loss { costs: &costs, shares: &from_fn(|place| shares[place]) };

        let mut found = vec![([0; BLOCK], [0.0; BLOCK]); rows];
        let search = |index: usize, found: &mut [([u8; BLOCK], [f32; BLOCK])], _| {
            let row = |lane: usize| &wanted[(index * ROWS + lane).min(rows - 1)];
            let lanes = from_fn(|place| from_fn(|lane| row(lane)[place]));
            let all = viterbi::search(self.isa, trellis, &loss, &lanes);
            for (found, codes) in found.iter_mut().zip(all) {
                let values = trellis.values(&codes);
                *found = (codes, from_fn(|place| values[Trellis::column(place)]));
            }
        };
        py.detach(|| self.pool.run(|team| team.for_each_chunk(&mut found, ROWS, search)));
        let bytes = filled(py, [rows, 4 * bits], |bytes| {
            let rows = bytes.chunks_exact_mut(4 * bits).zip(&found);
            rows.for_each(|(bytes, (codes, _))| encode::trellis(codes, bytes));
        })?;
        let values = filled(py, [rows, BLOCK], |values| {
            let rows = values.as_chunks_mut().0.iter_mut().zip(&found);
            rows.for_each(|(values, (_, found))| *values = *found);
        })?;
        Ok((bytes, values))
    }
}

#[pyclass(frozen, module = "citric_rs._core")]
pub struct ByteMatrix {
    matrix: citric_model::ByteMatrix,
    pool: Arc<Pool>,
}

#[pymethods]
impl ByteMatrix {
    fn apply<'py>(
        &self,
        inputs: PyReadonlyArray2<'py, f32>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (py, tokens, [rows, cols]) = (inputs.py(), inputs.dims()[0], self.matrix.shape());
        let inputs = contents(&inputs, [tokens, cols])?;
        filled(py, [tokens, rows], |out| {
            py.detach(|| self.pool.run(|team| self.matrix.multiply(inputs, out, team)));
        })
    }

    #[pyo3(signature = (inputs, sums, *, lower=false))]
    fn add_to(
        &self,
        inputs: PyReadonlyArray2<f32>,
        mut sums: PyReadwriteArray2<f32>,
        lower: bool,
    ) -> PyResult<()> {
        let (py, tokens, [rows, cols]) = (inputs.py(), inputs.dims()[0], self.matrix.shape());
        let inputs = contents(&inputs, [tokens, cols])?;
        let sums = contents_mut(&mut sums, [tokens, rows])?;
        py.detach(|| self.pool.run(|team| self.matrix.add_product(inputs, sums, lower, team)));
        Ok(())
    }
}

fn sizes(array: &PyReadonlyArray2<f32>) -> PyResult<[usize; 2]> {
    match [array.dims()[0], array.dims()[1]] {
        [0, _] | [_, 0] => Err(PyValueError::new_err("the array is empty")),
        sizes => Ok(sizes),
    }
}
