//! QTEA's matrices: ternary groups with a scale and an offset, and a sparse FP8 residual.

use citric_formats::{CodedRow, QTEA_GROUP};

use super::floats::floats;
use super::trits;
use crate::tensor::encoding::Encoding;
use crate::tensor::mapping::Bytes;

const GROUP_BYTES: usize = Encoding::Qtea.block().1;

/// What lies beside the trits. The shapes were checked.
#[derive(Debug)]
pub struct Coefficients {
    /// `f32 [rows, groups]`
    pub alpha: Bytes,
    /// `f32 [rows, groups]`
    pub beta: Bytes,
    /// E4M3 `[salient, ceil(rows / 4)]`: one for every four rows.
    pub values: Bytes,
    /// `[salient, ceil(rows / 16)]`: two bits for each value, which say whose it is.
    pub places: Bytes,
}

impl Coefficients {
    pub fn all(&self) -> [&Bytes; 4] {
        [&self.alpha, &self.beta, &self.values, &self.places]
    }

    /// Decodes row `row` of `[rows, cols]`, whose trits are `stored`.
    pub fn decode(&self, stored: &[u8], row: usize, [rows, cols]: [usize; 2], out: &mut CodedRow) {
        for (bytes, codes) in
            stored.chunks(GROUP_BYTES).zip(out.codes[..cols].chunks_mut(QTEA_GROUP))
        {
            trits::trit5(bytes, codes);
        }
        let len = size_of_val(&out.scales[..]);
        floats(Encoding::F32, &self.alpha[row * len..][..len], &mut out.scales);
        floats(Encoding::F32, &self.beta[row * len..][..len], &mut out.offsets);

        let quad = row / 4;
        let columns =
            self.values.chunks(rows.div_ceil(4)).zip(self.places.chunks(rows.div_ceil(16)));
        for (residual, (values, places)) in out.residuals.iter_mut().zip(columns) {
            let place = places[quad / 4] >> (2 * (quad % 4)) & 3;
            *residual = if usize::from(place) == row % 4 { values[quad] } else { 0 };
        }
    }

    /// Whether every byte stands for five trits, and no residual is NaN.
    pub fn are_legal(&self, trits: &[u8]) -> bool {
        trits.iter().fold(0, |most, &byte| byte.max(most)) <= trits::MAX_TRIT5
            && self.values.iter().all(|byte| byte & 0x7f != 0x7f)
    }
}
