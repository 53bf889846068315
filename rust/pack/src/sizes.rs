//! How much a matrix takes in memory and in the cache.

use citric_checkpoint::{Form, Tensor};
use citric_formats::Format;
use citric_kernels::Isa;
use citric_kernels::matrix::{Layout, MAX_COLS};

use crate::error::{Error, Result};

/// How `tensor` lies in memory with codes of `format`, or as floats if there is none.
pub fn layout(tensor: &Tensor, format: Option<Format>, isa: Isa) -> Result<Layout> {
    let cols = if format.is_some() { tensor.coded_cols() } else { tensor.cols() };
    if cols > MAX_COLS {
        return Err(Error::TooWide { name: tensor.name().to_owned(), cols });
    }
    Ok(Layout::new(isa, format, tensor.rows(), cols))
}

/// The codes and scales of `tensor`, once packed in `form`.
pub fn packed_bytes(tensor: &Tensor, form: Form) -> usize {
    let cols = tensor.cols();
    tensor.rows() * (form.row_bytes(cols) + form.scales_per_row(cols) * size_of::<f32>())
}
