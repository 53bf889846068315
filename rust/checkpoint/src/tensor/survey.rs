//! The passes that read all of a tensor's values before it is used.

use citric_formats::{Format, GROUP};
use citric_pool::Team;

use super::decode::trits;
use super::encoding::Encoding;
use super::{Scaling, Tensor};
use crate::error::{Error, Result};

/// The least scale of a BitNet matrix.
const MASTER_FLOOR: f32 = 1e-5;

impl Tensor {
    /// What [`Self::survey`] will most likely make of the format.
    pub fn likely_format(&self) -> Option<Format> {
        let has_own_scales =
            matches!(self.scaling, Scaling::None) && self.cols.is_multiple_of(GROUP);
        match self.format {
            Some(Format::Ternary { group: Some(_) }) if has_own_scales => match self.encoding {
                Encoding::Q1_0 => Some(Format::Binary),
                _ => Some(Format::Ternary128),
            },
            format => format,
        }
    }

    /// Reads a ternary tensor through, to refuse illegal codes and to settle its format.
    pub fn survey(mut self, team: &Team) -> Result<Self> {
        if matches!(&self.scaling, Scaling::Qtea(coefficients) if !coefficients.are_legal(&self.bytes))
        {
            let found = "bytes that are neither trits nor numbers";
            return Err(Error::BadValues { name: self.name().into(), found });
        }
        let Some(Format::Ternary { group }) = self.format else {
            return Ok(self);
        };
        if self.likely_format() == Some(Format::Binary) {
            return Ok(Self { format: Some(Format::Binary), ..self });
        }
        let (encoding, row_bytes) = (self.encoding, self.encoding.row_bytes(self.cols));
        let block_bytes = encoding.block().1;
        let pieces: Vec<_> = self.bytes.chunks(self.piece_rows() * row_bytes).collect();
        let any = |test: &(dyn Fn(&[u8]) -> bool + Sync)| {
            team.map(pieces.len(), |piece| test(pieces[piece])).contains(&true)
        };
        let in_blocks = |test: &(dyn Fn(f32, &[u8]) -> bool + Sync)| {
            any(&|piece| {
                let mut blocks =
                    piece.chunks(block_bytes).map(|block| trits::split_block(encoding, block));
                blocks.any(|(scale, codes)| test(scale, codes))
            })
        };
        let beyond_ternary = match encoding {
            // A row's last byte may hold anything in its padding.
            Encoding::Trit5 => any(&|piece| {
                let largest = |row: &[u8]| row[..self.cols / 5].iter().fold(0, |a, &b| b.max(a));
                piece.chunks(row_bytes).any(|row| largest(row) > trits::MAX_TRIT5)
            }),
            Encoding::Trit8 => {
                any(&|piece| piece.iter().fold(0, |a, b| b.wrapping_add(1).max(a)) > 2)
            }
            Encoding::BitNet2 | Encoding::I2_S => any(&trits::has_code_3),
            Encoding::TQ1_0 | Encoding::PTQ1_0 | Encoding::Q1_0 => false,
            _ => in_blocks(&|_, codes| trits::has_code_3(codes)),
        };
        if beyond_ternary {
            self.format = match (encoding, &self.scaling) {
                (Encoding::Trit5 | Encoding::Trit8 | Encoding::BitNet2, _) => {
                    let found = "codes that stand for none of -1, 0 and 1";
                    return Err(Error::BadValues { name: self.name().into(), found });
                }
                (_, Scaling::None) => Some(Format::Q4),
                _ => None,
            };
        } else if group.is_some() {
            // BitNet and Maple repeat a row's one scale in each of its blocks.
            let has_several_scales = |row: &[u8]| {
                let scale = |block| trits::split_block(encoding, block).0;
                row.chunks(block_bytes).any(|block| scale(block) != scale(&row[..block_bytes]))
            };
            if !any(&|piece| piece.chunks(row_bytes).any(has_several_scales)) {
                self.format = Some(Format::Ternary { group: None });
            } else if encoding != Encoding::Q2_0 || !any(&has_split_group) {
                self.format = self.likely_format();
            }
        }
        self.release();
        Ok(self)
    }

    /// Takes the values as BitNet's master weights, whose scale is their mean magnitude.
    pub fn ternarized(self, team: &Team) -> Result<Self> {
        let step = self.piece_rows();
        let sums = team.map(self.rows.div_ceil(step), |piece| {
            let mut values = vec![0.0; self.cols.next_multiple_of(8)];
            let mut lanes = [0.0; 8];
            for row in (piece * step..self.rows).take(step) {
                self.read_floats(row, &mut values[..self.cols]);
                for values in values.as_chunks::<8>().0 {
                    for (lane, value) in lanes.iter_mut().zip(values) {
                        *lane += f64::from(value.abs());
                    }
                }
            }
            lanes.iter().sum::<f64>()
        });
        let mean = (sums.iter().sum::<f64>() / self.len() as f64) as f32;
        if !mean.is_finite() {
            return Err(Error::not_finite(&self.name));
        }
        Ok(Self { scaling: Scaling::Masters(mean.max(MASTER_FLOOR)), ..self })
    }
}

/// Whether any two Q2_0 blocks that make a group differ in their scales. Bonsai's never do.
fn has_split_group(blocks: &[u8]) -> bool {
    const BYTES: usize = Encoding::Q2_0.block().1;
    blocks.as_chunks::<{ 2 * BYTES }>().0.iter().any(|pair| pair[..2] != pair[BYTES..][..2])
}
