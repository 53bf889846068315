//! Views of a tensor whose rows are not stored one after the other. Nothing is copied.

use super::{Scaling, Tensor, decode};
use crate::tensor::mapping::Bytes;

/// Where a matrix's rows lie among the stored ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowOrder {
    Plain,
    /// A Llama GGUF file's Q or K, which has the pairs that RoPE turns side by side.
    Interleaved {
        head_dim: usize,
    },
    EverySecond {
        first: usize,
    },
}

impl RowOrder {
    pub fn stored(self, row: usize) -> usize {
        match self {
            Self::Plain => row,
            Self::Interleaved { head_dim } => {
                let (within, half) = (row % head_dim, head_dim / 2);
                row - within + within % half * 2 + within / half
            }
            Self::EverySecond { first } => first + 2 * row,
        }
    }

    /// Stored rows for each of the matrix's.
    pub(super) fn step(self) -> usize {
        if let Self::EverySecond { .. } = self { 2 } else { 1 }
    }
}

impl Tensor {
    pub(crate) fn in_order(self, order: RowOrder) -> Self {
        Self { rows: self.rows / order.step(), order, ..self }
    }

    /// For a plain tensor of floats.
    pub(crate) fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, is_transposed: true, ..self }
    }

    /// The `index`th of `count` equal runs of a plain tensor's rows.
    pub(crate) fn part(&self, index: usize, count: usize) -> Self {
        let part = |bytes: &Bytes| {
            let len = bytes.len() / count;
            bytes.slice(index * len, len).expect("a part lies within the whole")
        };
        let scaling = match &self.scaling {
            Scaling::Exponents(exponents) => Scaling::Exponents(part(exponents)),
            other => other.clone(),
        };
        Self { bytes: part(&self.bytes), rows: self.rows / count, scaling, ..self.clone() }
    }

    /// A stored row of a transposed tensor.
    pub(super) fn read_column(&self, row: usize, out: &mut [f32]) {
        let size = self.encoding.row_bytes(1);
        let lines = self.bytes.chunks_exact(self.bytes.len() / self.cols);
        let column: Vec<u8> = lines.flat_map(|line| &line[row * size..][..size]).copied().collect();
        decode::floats(self.encoding, &column, out);
    }
}
