//! Helpers for this crate's tests.

use std::io::Write;
use std::ops::ControlFlow;

use citric_pool::{Pool, Team};
use proptest::test_runner::{Config, RngSeed};

use crate::Tensor;
use crate::tensor::encoding::Encoding;
use crate::tensor::mapping::Bytes;

pub fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn on_team<R: Send>(work: impl FnOnce(&Team) -> R + Send) -> R {
    Pool::new(Some(2)).unwrap().run(work)
}

pub fn go_on(_: &str, _: u64, _: u64) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

pub fn mapped(bytes: &[u8]) -> Bytes {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Bytes::map(file.path()).unwrap()
}

pub fn float_tensor(values: &[f32], cols: usize) -> Tensor {
    Tensor::new(
        "floats",
        mapped(bytemuck::cast_slice(values)),
        Encoding::F32,
        values.len() / cols,
        cols,
    )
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

/// A linear congruential generator.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    pub fn normal(&mut self) -> f32 {
        (0..12).map(|_| self.below(1000) as f32 / 999.0).sum::<f32>() - 6.0
    }
}
