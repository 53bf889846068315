//! One matrix's way into the cache, and back.
//!
//! A packed matrix is a `U8` tensor with a row for each row. Its name ends in its type: `.q4_0` and
//! `.q8_0` are GGML's blocks, with the last one padded; `.trit5` has an `F32` `.scales` beside it.

use std::ops::Range;

use citric_formats::{BLOCK, Format};
use citric_pool::Team;

use super::{Policy, quantize, ternary};
use crate::cache::Writer;
use crate::read::source::Entries;
use crate::tensor::encoding::Encoding;
use crate::{Error, Result, Role, Tensor};

/// Pieces that each thread packs between reports, after which their source pages are let go.
const PIECES_PER_ROUND: usize = 32;

pub struct Job {
    pub role: Role,
    pub tensor: Tensor,
    pub target: Format,
}

/// A matrix as it is being packed, and its room in the file.
pub struct Room {
    tensor: Tensor,
    pub format: Format,
    codes_at: usize,
    scales_at: Option<usize>,
}

/// How the cache stores a format: the type, the end of its name, and the scales beside each row.
fn storage(format: Format, cols: usize) -> (Encoding, &'static str, usize) {
    match format {
        Format::Ternary { .. } => {
            (Encoding::Trit5, "trit5", cols.div_ceil(format.scale_span(cols)))
        }
        Format::Q4 => (Encoding::Q4_0, "q4_0", 0),
        Format::Q8 => (Encoding::Q8_0, "q8_0", 0),
        _ => unreachable!("nothing is packed as {format:?}"),
    }
}

pub fn packed_bytes(tensor: &Tensor, format: Format) -> usize {
    let (encoding, _, scales) = storage(format, tensor.cols());
    tensor.rows() * (encoding.row_bytes(tensor.cols()) + scales * size_of::<f32>())
}

impl Job {
    pub fn name(&self, end: &str) -> String {
        format!("{}.{end}", self.role)
    }

    pub fn read(&self, entries: &mut Entries) -> Option<Tensor> {
        let (rows, cols) = (self.tensor.rows(), self.tensor.cols());
        let scales = entries.remove(&self.name("scales"));
        let format = match &scales {
            Some(scales) => ternary::formats()
                .find(|&f| scales.bytes.len() == rows * storage(f, cols).2 * size_of::<f32>())?,
            None => self.target,
        };
        let (encoding, end, _) = storage(format, cols);
        let codes = entries.remove(&self.name(end))?.bytes;
        if codes.len() != rows * encoding.row_bytes(cols) {
            return None;
        }
        let tensor = Tensor::new(&self.name(end), codes, encoding, rows, cols);
        Some(match (scales, format) {
            (Some(scales), Format::Ternary { group }) => tensor.with_scales(scales.bytes, group),
            _ => tensor,
        })
    }

    /// Settles the matrix's format, and makes room for it.
    pub fn declare(&self, writer: &mut Writer, policy: Policy, team: &Team) -> Result<Room> {
        let mut tensor = self.tensor.clone();
        let mut format = self.target;
        if self.role != Role::Head {
            if policy.masters {
                tensor = tensor.ternarized(team)?;
            }
            format = ternary::format_of(&tensor, team).unwrap_or(format);
        }
        let (rows, cols) = (tensor.rows(), tensor.cols());
        let (encoding, end, scale_count) = storage(format, cols);
        let row_bytes = encoding.row_bytes(cols);
        let codes_at = writer.declare(&self.name(end), "U8", [rows, row_bytes]);
        let scales_at = (scale_count > 0)
            .then(|| writer.declare(&self.name("scales"), "F32", [rows, scale_count]));
        Ok(Room { tensor, format, codes_at, scales_at })
    }
}

impl Room {
    pub fn source_bytes(&self) -> usize {
        self.tensor.stored_bytes()
    }

    /// Packs the matrix. `importance` weighs the columns' errors, and `on_bytes` hears how much of
    /// the source has been read.
    pub fn fill(
        &self,
        writer: &Writer,
        importance: Option<&[f32]>,
        team: &Team,
        on_bytes: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        let Self { ref tensor, format, codes_at, scales_at } = *self;
        let (rows, step) = (tensor.rows(), tensor.piece_rows());
        let (encoding, _, scale_count) = storage(format, tensor.cols());
        let row_bytes = encoding.row_bytes(tensor.cols());
        let importance = importance.and_then(quantize::block_weights);
        let round = step * PIECES_PER_ROUND * team.threads();
        for first in (0..rows).step_by(round) {
            on_bytes(self.source_bytes() / rows * first)?;
            let results = team.map(round.min(rows - first).div_ceil(step), |piece| {
                let start = first + piece * step;
                let (codes, scales) = pack_rows(
                    tensor,
                    start..rows.min(start + step),
                    format,
                    importance.as_deref(),
                )?;
                writer.write(codes_at + start * row_bytes, &codes)?;
                scales_at.map_or(Ok(()), |at| {
                    writer.write(
                        at + start * scale_count * size_of::<f32>(),
                        bytemuck::cast_slice(&scales),
                    )
                })
            });
            tensor.release();
            results.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }
}

fn pack_rows(
    tensor: &Tensor,
    rows: Range<usize>,
    format: Format,
    importance: Option<&[[f32; BLOCK]]>,
) -> Result<(Vec<u8>, Vec<f32>)> {
    let cols = tensor.cols();
    let mut codes = Vec::with_capacity(rows.len() * storage(format, cols).0.row_bytes(cols));
    let mut scales = Vec::new();
    let mut values = vec![0.0; cols.next_multiple_of(BLOCK)];
    for row in rows {
        tensor.read_floats(row, &mut values[..cols]);
        if let Format::Ternary { .. } = format {
            ternary::pack(&values[..cols], format.scale_span(cols), &mut codes, &mut scales);
            continue;
        }
        for (index, block) in values.as_chunks().0.iter().enumerate() {
            let importance = importance.map(|blocks| &blocks[index]);
            let unfit = || Error::not_finite(tensor.name());
            match format {
                Format::Q4 => {
                    codes.extend_from_slice(&quantize::q4_0(block, importance).ok_or_else(unfit)?)
                }
                _ => codes.extend_from_slice(&quantize::q8_0(block).ok_or_else(unfit)?),
            }
        }
    }
    Ok((codes, scales))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Precision;
    use crate::cache::Slot;
    use crate::testing::{Random, coded_values_of, float_tensor, go_on, on_team, seeded};

    /// The matrix after a trip through the cache.
    fn packed(values: &[f32], cols: usize, target: Format) -> Result<Tensor> {
        let folder = tempfile::tempdir().unwrap();
        let role = Role::Layer { index: 0, projection: crate::Projection::Up };
        let job = Job { role, tensor: float_tensor(values, cols), target };
        let policy = Policy {
            precision: Precision::Auto,
            masters: false,
            sensitive_outputs: false,
            quantized: false,
        };
        on_team(|team| {
            Slot::new(folder.path(), "model", "source".into(), false).get_or_build(
                &["trit5", "scales"].map(|end| job.name(end)),
                Some(team),
                &go_on,
                |mut entries| job.read(&mut entries),
                |writer| job.declare(writer, policy, team)?.fill(writer, None, team, |_| Ok(())),
            )
        })
    }

    fn ternary(random: &mut Random, rows: usize, cols: usize, group: usize) -> Vec<f32> {
        let mut values = vec![0.0; rows * cols];
        for group in values.chunks_mut(cols).flat_map(|row| row.chunks_mut(group)) {
            let scale = random.normal();
            group.fill_with(|| (random.below(3) as f32 - 1.0) * scale);
        }
        values
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn ternary_values_are_kept(seed: u64, rows in 1_usize..5, cols in 1_usize..700, blocks in 1_usize..24) {
            let values = ternary(&mut Random(seed), rows, cols, blocks * BLOCK);
            let tensor = packed(&values, cols, Format::Q4).unwrap();
            prop_assert_eq!(tensor.encoding(), Encoding::Trit5);
            prop_assert_eq!(coded_values_of(&tensor), values);
        }

        #[test]
        fn floats_of_any_width_stay_close(seed: u64, cols in 1_usize..200, wide: bool) {
            let mut random = Random(seed);
            let values: Vec<_> = (0..7 * cols).map(|_| random.normal()).collect();
            let (target, step) = if wide { (Format::Q8, 0.004) } else { (Format::Q4, 0.25) };
            let bound = step * quantize::largest_magnitude(&values);
            for (found, value) in coded_values_of(&packed(&values, cols, target).unwrap()).iter().zip(&values) {
                prop_assert!((found - value).abs() <= bound);
            }
        }
    }

    #[test]
    fn the_widest_group_is_chosen() {
        for (span, group) in [(512, None), (256, Some(256)), (128, Some(128)), (96, Some(32))] {
            let tensor = packed(&ternary(&mut Random(1), 3, 512, span), 512, Format::Q4).unwrap();
            assert_eq!(tensor.format(), Some(Format::Ternary { group }));
        }
    }

    #[test]
    fn the_last_value_of_a_long_matrix_counts() {
        let mut values = ternary(&mut Random(1), 1100, 512, 512);
        assert_eq!(coded_values_of(&packed(&values, 512, Format::Q4).unwrap()), values);
        *values.last_mut().unwrap() = 9.0;
        assert_eq!(packed(&values, 512, Format::Q4).unwrap().format(), Some(Format::Q4));
        *values.last_mut().unwrap() = f32::NAN;
        assert!(matches!(packed(&values, 512, Format::Q4), Err(Error::BadValues { .. })));
    }
}
