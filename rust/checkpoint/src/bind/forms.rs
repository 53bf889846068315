//! The one reader of the packed [`Form`]s, for converted folders, QTEA's checkpoints and the cache.

use std::sync::Arc;

use citric_formats::{HADAMARD_COLS, InputMap, QTEA_GROUP, TRIT_FACTORS};

use crate::read::source::{Entries, Entry};
use crate::tensor::decode::{self, qtea};
use crate::tensor::encoding::Encoding;
use crate::tensor::form::Form;
use crate::tensor::mapping::Bytes;
use crate::{Error, Result, Tensor};

/// Reads the tensors whose names begin with one stem.
pub struct FormReader<'a> {
    pub entries: &'a mut Entries,
    pub stem: &'a str,
    /// The input map of the matrix before, which this one may share.
    pub last_map: &'a mut Option<Arc<InputMap>>,
}

impl FormReader<'_> {
    /// Takes the matrix out of the entries, in the first of `forms` that they hold it in.
    pub fn read(mut self, forms: &[Form], rows: usize, cols: usize) -> Result<Option<Tensor>> {
        let found = forms.iter().find(|&&form| self.holds(form, rows, cols));
        let matrix = found.map(|&form| match form {
            Form::Q4_0 => self.q4_0(rows, cols),
            Form::Q8_0 => self.codes(form, rows, cols),
            Form::Ternary { group } => self.ternary(group, rows, cols),
            Form::MixedTernary => self.mixed_ternary(rows, cols),
            Form::Qtea => self.qtea(rows, cols),
            Form::Trellis(_) => self.trellis(form, rows, cols),
        });
        matrix.transpose()
    }

    fn holds(&self, form: Form, rows: usize, cols: usize) -> bool {
        let entry = |end| self.entries.get(&self.name(end));
        let has_scales = |scales: &Entry| scales.shape == [rows, form.scales_per_row(cols)];
        entry(form.codes_name()).is_some()
            && match form {
                // These differ only in their number of scales.
                Form::Ternary { .. } => entry(Form::SCALES).is_some_and(has_scales),
                _ => true,
            }
    }

    /// The packing at first load may have rotated its inputs.
    fn q4_0(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        let codes = self.codes(Form::Q4_0, rows, cols)?;
        let has_scales = self.entries.contains_key(&self.name(Form::INPUT_SCALES));
        if !has_scales || !cols.is_multiple_of(HADAMARD_COLS) {
            return Ok(codes);
        }
        let scales = self.floats(Form::INPUT_SCALES, Encoding::F32, cols)?;
        let map = self.share(InputMap::Rotated { scales, block: HADAMARD_COLS });
        Ok(codes.with_input_map(map, 4 * cols))
    }

    fn ternary(&mut self, group: Option<usize>, rows: usize, cols: usize) -> Result<Tensor> {
        let form = Form::Ternary { group };
        let scales = self.take(Form::SCALES, "F32", &[rows, form.scales_per_row(cols)])?;
        Ok(self.codes(form, rows, cols)?.with_scales(scales, group))
    }

    fn mixed_ternary(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        let order = self.take("input.order", "U16", &[cols])?;
        let order: Vec<u16> = order.as_chunks().0.iter().map(|&b| u16::from_le_bytes(b)).collect();
        if order.iter().any(|&col| usize::from(col) >= cols) {
            return Err(self.bad("input.order", "columns that the matrix lacks"));
        }
        let widths = self.indices("widths", cols.next_multiple_of(HADAMARD_COLS) + 1)?;
        if widths.len() > TRIT_FACTORS.len() {
            return Err(self.bad("widths", "more than three trits for a weight"));
        }
        let map_bytes = 4 * (cols + widths.len());
        let scales = self.floats(Form::INPUT_SCALES, Encoding::F16, cols)?;
        let map = self.share(InputMap::Mixed { order, scales, widths });
        let trits = self.codes(Form::MixedTernary, rows, map.coded_cols())?;
        let row_scales = self.take(Form::SCALES, "F32", &[rows])?;
        Ok(trits.with_scales(row_scales, None).with_input_map(map, map_bytes))
    }

    fn trellis(&mut self, form: Form, rows: usize, cols: usize) -> Result<Tensor> {
        let scales = self.floats(Form::INPUT_SCALES, Encoding::F16, cols)?;
        let map = self.share(InputMap::Rotated { scales, block: 1 << cols.trailing_zeros() });
        let row_scales = self.take(Form::SCALES, "F32", &[rows])?;
        let codes = self.codes(form, rows, cols)?;
        Ok(codes.with_scales(row_scales, None).with_input_map(map, 2 * cols))
    }

    fn qtea(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        let trits = self.codes(Form::Qtea, rows, cols)?;
        let columns = self.indices("qtea.salient_cols", cols)?;
        let (groups, count) = (cols.div_ceil(QTEA_GROUP), columns.len());
        let coefficients = qtea::Coefficients {
            alpha: self.take("qtea.group_alpha", "F32", &[rows, groups])?,
            beta: self.take("qtea.group_beta", "F32", &[rows, groups])?,
            values: self.take("qtea.residual_value", "U8", &[count, rows.div_ceil(4)])?,
            places: self.take("qtea.residual_index", "U8", &[count, rows.div_ceil(16)])?,
        };
        let divisors = self.floats("qtea.residual_scale", Encoding::F32, count)?;
        if divisors.contains(&0.0) {
            return Err(self.bad("qtea.residual_scale", "a divisor of zero"));
        }
        let scales = self.floats("qtea.col_v", Encoding::F32, cols)?;
        let map = InputMap::Qtea { scales, salient: columns.into_iter().zip(divisors).collect() };
        Ok(trits
            .with_qtea(coefficients, count)
            .with_input_map(self.share(map), 4 * cols + 8 * count))
    }

    fn share(&mut self, map: InputMap) -> Arc<InputMap> {
        self.last_map.take_if(|last| **last != map);
        self.last_map.get_or_insert_with(|| map.into()).clone()
    }

    fn codes(&mut self, form: Form, rows: usize, cols: usize) -> Result<Tensor> {
        let bytes = self.take(form.codes_name(), "U8", &[rows, form.row_bytes(cols)])?;
        Ok(Tensor::new(&self.name(form.codes_name()), bytes, form.encoding(), rows, cols))
    }

    fn floats(&mut self, end: &str, encoding: Encoding, len: usize) -> Result<Vec<f32>> {
        let (bytes, mut values) = (self.take(end, &encoding.name(), &[len])?, vec![0.0; len]);
        decode::floats(encoding, &bytes, &mut values);
        match values.iter().all(|value| value.is_finite()) {
            true => Ok(values),
            false => Err(Error::not_finite(&self.name(end))),
        }
    }

    /// A list of any length, of numbers below `limit`.
    fn indices(&mut self, end: &str, limit: usize) -> Result<Vec<usize>> {
        let len = self.entries.get(&self.name(end)).map_or(0, |entry| entry.bytes.len() / 4);
        let bytes = self.take(end, "I32", &[len])?;
        let index =
            |&bytes| Some(u32::from_le_bytes(bytes) as usize).filter(|&index| index < limit);
        let indices: Option<Vec<_>> = bytes.as_chunks().0.iter().map(index).collect();
        indices.ok_or_else(|| self.bad(end, "columns that the matrix lacks"))
    }

    fn take(&mut self, end: &str, dtype: &str, shape: &[usize]) -> Result<Bytes> {
        let name = self.name(end);
        let entry = self.entries.remove(&name).ok_or_else(|| Error::MissingTensor(name.clone()))?;
        if entry.shape != shape {
            return Err(Error::Shape { name, found: entry.shape, expected: shape.into() });
        }
        let element_bytes = match dtype {
            "U8" => 1,
            "U16" | "F16" => 2,
            _ => 4,
        };
        let found = entry.encoding.map_or_else(|other| other, Encoding::name);
        if found != dtype || entry.bytes.len() != element_bytes * shape.iter().product::<usize>() {
            return Err(Error::Damaged(format!(
                "tensor `{name}` is not {dtype} of shape {shape:?}"
            )));
        }
        Ok(entry.bytes)
    }

    fn name(&self, end: &str) -> String {
        format!("{}.{end}", self.stem)
    }

    fn bad(&self, end: &str, found: &'static str) -> Error {
        Error::BadValues { name: self.name(end), found }
    }
}
