//! Takes single matrices and vectors out of a file, however it stores them.

use std::sync::Arc;

use citric_formats::InputMap;

use super::forms::FormReader;
use crate::model::layout::{Layout, Projections};
use crate::read::checks::{checked, finite_values};
use crate::read::source::{Entries, Entry};
use crate::tensor::encoding::Encoding;
use crate::tensor::form::Form;
use crate::tensor::rows::RowOrder;
use crate::{Config, Error, Linear, Norm, Result, Tensor};

/// Takes the tensors out of `entries` one by one, so that any left over are unknown.
pub struct Binder<'a> {
    pub entries: Entries,
    pub config: &'a Config,
    pub layout: &'a Layout,
    pub parameters: usize,
    pub last_map: Option<Arc<InputMap>>,
}

impl Binder<'_> {
    pub fn linear(
        &mut self,
        stem: &str,
        [rows, cols]: [usize; 2],
        has_bias: bool,
        interleaved: Option<usize>,
    ) -> Result<Linear<Tensor>> {
        let is_packed_form = !self.entries.contains_key(&format!("{stem}.weight"));
        let weight = match self.layout.projections {
            Projections::Plain => {
                let (matrix, scale) = (self.matrix(stem, rows, cols)?, format!("{stem}.scale"));
                if self.entries.contains_key(&scale) {
                    matrix.scaled(self.scalar(&scale)?)
                } else {
                    matrix
                }
            }
            Projections::Masters => self.matrix(stem, rows, cols)?,
            Projections::Citric => self.citric(stem, rows, cols)?,
            Projections::Packed { divide } => self.packed(stem, rows, cols, divide)?,
        };
        let mut bias = has_bias.then(|| self.vector(&format!("{stem}.bias"), rows)).transpose()?;
        let order =
            interleaved.map_or(RowOrder::Plain, |head_dim| RowOrder::Interleaved { head_dim });
        if let Some(bias) = &mut bias {
            *bias = (0..rows).map(|row| bias[order.stored(row)]).collect();
        }
        // Conversion writes rows as it has read them, in their plain order.
        Ok(Linear { weight: if is_packed_form { weight } else { weight.in_order(order) }, bias })
    }

    fn citric(&mut self, stem: &str, rows: usize, cols: usize) -> Result<Tensor> {
        let name = format!("{stem}.weight");
        let Entry { bytes, shape, .. } = self.take(&name)?;
        let fits = |encoding: &Encoding| rows * encoding.row_bytes(cols) == bytes.len();
        let Some(encoding) = [Encoding::Trit5, Encoding::Trit8].into_iter().find(fits) else {
            return Err(Error::Shape {
                name,
                found: shape,
                expected: vec![rows, cols.div_ceil(5)],
            });
        };
        self.parameters += rows * cols;
        Ok(Tensor::new(&name, bytes, encoding, rows, cols)
            .scaled(self.scalar(&format!("{stem}.scale"))?))
    }

    fn packed(&mut self, stem: &str, rows: usize, cols: usize, divide: bool) -> Result<Tensor> {
        let (name, scale_name) = (format!("{stem}.weight"), format!("{stem}.weight_scale"));
        if self.entries.get(&name).is_some_and(|entry| entry.encoding.is_ok()) {
            let what = format!("a float projection (`{name}`) in a packed BitNet model");
            return Err(Error::unsupported(
                what,
                "for master weights, set `quantization_mode` to \"online\"",
            ));
        }
        let Entry { bytes, shape, .. } = self.take(&name)?;
        let expected = vec![rows.div_ceil(4), cols];
        if shape != expected || bytes.len() * 4 != rows * cols {
            return Err(Error::Shape { name, found: shape, expected });
        }
        let stored = self.scalar(&scale_name)?;
        let scale = if divide { 1.0 / stored } else { stored };
        if !scale.is_finite() {
            return Err(Error::BadValues { name: scale_name, found: "a divisor of zero" });
        }
        self.parameters += rows * cols;
        Ok(Tensor::new(&name, bytes, Encoding::BitNet2, rows, cols).scaled(scale))
    }

    pub fn matrix(&mut self, stem: &str, rows: usize, cols: usize) -> Result<Tensor> {
        self.parameters += rows * cols;
        let reader = FormReader { entries: &mut self.entries, stem, last_map: &mut self.last_map };
        match reader.read(&Form::CONVERTED, rows, cols)? {
            Some(matrix) => Ok(matrix),
            None => self.tensor(&format!("{stem}.weight"), &[rows, cols]),
        }
    }

    pub fn norm(&mut self, stem: &str, len: usize) -> Result<Norm> {
        let weights = self.vector(&format!("{stem}.weight"), len)?;
        Ok(weights.into_iter().map(|weight| weight + self.layout.norm_offset).collect())
    }

    pub fn norm_if(&mut self, present: bool, stem: &str, len: usize) -> Result<Option<Norm>> {
        present.then(|| self.norm(stem, len)).transpose()
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.parameters += len;
        finite_values(&self.tensor(name, &[len])?)
    }

    pub fn scalar(&mut self, name: &str) -> Result<f32> {
        Ok(finite_values(&self.tensor(name, &[1])?)?[0])
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let mut entry = self.take(name)?;
        if self.layout.projections == Projections::Citric {
            let (len, bytes) = (shape.iter().product::<usize>(), entry.bytes.len());
            let by_length =
                [Encoding::BF16, Encoding::F32].into_iter().find(|e| e.row_bytes(len) == bytes);
            if let Some(encoding) = by_length {
                entry.encoding = entry.encoding.or(Ok(encoding));
                entry.shape = shape.into();
            }
        }
        checked(name, entry, shape)
    }

    pub fn take(&mut self, name: &str) -> Result<Entry> {
        self.entries.remove(name).ok_or_else(|| Error::MissingTensor(name.into()))
    }
}
