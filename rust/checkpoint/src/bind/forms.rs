//! The forms in which a converted model or a QTEA checkpoint stores a matrix, in place of its
//! `.weight`. `docs/quantisation.md` specifies them.

use std::sync::Arc;

use citric_formats::{InputMap, MIXED_BLOCK, QTEA_GROUP, TRIT_FACTORS};

use crate::read::source::Entries;
use crate::tensor::decode::{self, qtea};
use crate::tensor::encoding::Encoding;
use crate::tensor::mapping::Bytes;
use crate::{Error, Result, Tensor};

/// The end of the name of a QTEA matrix's trits.
pub const QTEA_TRITS: &str = "qtea.ternary";

/// The tensors whose names begin with one stem.
pub struct Parts<'a> {
    pub entries: &'a mut Entries,
    pub stem: &'a str,
    /// The input map of the matrix before, which this one may share.
    pub last_map: &'a mut Option<Arc<InputMap>>,
}

impl Parts<'_> {
    /// Takes the matrix out of the entries, if it is in one of the forms.
    pub fn matrix(mut self, rows: usize, cols: usize) -> Result<Option<Tensor>> {
        let forms = ["q4_0", "q8_0", "trit5", QTEA_TRITS];
        let found = forms.into_iter().find(|end| self.entries.contains_key(&self.name(end)));
        let matrix = found.map(|end| match end {
            "q4_0" => self.codes(end, Encoding::Q4_0, rows, cols),
            "q8_0" => self.codes(end, Encoding::Q8_0, rows, cols),
            "trit5" => self.ternary(rows, cols),
            _ => self.qtea(rows, cols),
        });
        matrix.transpose()
    }

    fn ternary(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        let order = self.take("input.order", "U16", &[cols])?;
        let order: Vec<u16> = order.as_chunks().0.iter().map(|&b| u16::from_le_bytes(b)).collect();
        if order.iter().any(|&col| usize::from(col) >= cols) {
            return Err(self.bad("input.order", "columns that the matrix lacks"));
        }
        let widths = self.indices("widths", cols.next_multiple_of(MIXED_BLOCK) + 1)?;
        if widths.len() > TRIT_FACTORS.len() {
            return Err(self.bad("widths", "more than three trits for a weight"));
        }
        let map_bytes = 4 * (cols + widths.len());
        let scales = self.floats("input.scale", Encoding::F16, cols)?;
        let map = self.share(InputMap::Mixed { order, scales, widths });
        let trits = self.codes("trit5", Encoding::Trit5, rows, map.coded_cols())?;
        let row_scales = self.take("scales", "F32", &[rows])?;
        Ok(trits.with_scales(row_scales, None).with_input_map(map, map_bytes))
    }

    fn qtea(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        let trits = self.codes(QTEA_TRITS, Encoding::Qtea, rows, cols)?;
        let columns = self.indices("qtea.salient_cols", cols)?;
        let (groups, count) = (cols.div_ceil(QTEA_GROUP), columns.len());
        let parts = qtea::Parts {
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
        Ok(trits.with_qtea(parts, count).with_input_map(self.share(map), 4 * cols + 8 * count))
    }

    fn share(&mut self, map: InputMap) -> Arc<InputMap> {
        self.last_map.take_if(|last| **last != map);
        self.last_map.get_or_insert_with(|| map.into()).clone()
    }

    fn codes(&mut self, end: &str, encoding: Encoding, rows: usize, cols: usize) -> Result<Tensor> {
        let bytes = self.take(end, "U8", &[rows, encoding.row_bytes(cols)])?;
        Ok(Tensor::new(&self.name(end), bytes, encoding, rows, cols))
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
