//! Helpers for the tests of this crate and of `citric-pack`.

use std::io::Write;

use citric_pool::{Pool, Team};

use crate::Tensor;
use crate::tensor::encoding::Encoding;
use crate::tensor::mapping::Bytes;

pub fn on_team<R: Send>(work: impl FnOnce(&Team) -> R + Send) -> R {
    Pool::new(Some(2)).unwrap().run(work)
}

pub fn mapped(bytes: &[u8]) -> Bytes {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Bytes::map(file.path()).unwrap()
}

pub fn stored_tensor(bytes: &[u8], encoding: Encoding, rows: usize, cols: usize) -> Tensor {
    Tensor::new("test", mapped(bytes), encoding, rows, cols)
}

pub fn float_tensor(values: &[f32], cols: usize) -> Tensor {
    stored_tensor(bytemuck::cast_slice(values), Encoding::F32, values.len() / cols, cols)
}

pub fn floats_of(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.len()];
    for (row, values) in values.chunks_mut(tensor.cols()).enumerate() {
        tensor.read_floats(row, values);
    }
    values
}

/// The values that a kernel would see.
pub fn coded_values_of(tensor: &Tensor) -> Vec<f32> {
    let format = tensor.format().unwrap();
    let mut coded = citric_formats::CodedRow::new(format, tensor.cols());
    let mut values = vec![0.0; tensor.len()];
    for (row, values) in values.chunks_mut(tensor.cols()).enumerate() {
        tensor.read_codes(row, &mut coded);
        assert!(coded.codes.iter().all(|&code| code <= format.max_code()));
        coded.dequantize(format, values);
    }
    values
}
