//! Gives every matrix a format, packing into the cache those that were stored without one.
//!
//! A packed matrix is a `U8` tensor with a row for each row. Its name ends in its type: `.q4_0` and
//! `.q8_0` are GGML's blocks, with the last one padded; `.trit5` has an `F32` `.scales` beside it.

mod quantize;
pub mod ternary;

use std::collections::HashMap;
use std::ops::Range;

use citric_formats::{BLOCK, Format};
use citric_pool::Team;

use crate::cache::{Slot, Writer};
use crate::encoding::Encoding;
use crate::layout::{Layout, Projections};
use crate::source::Entries;
use crate::{Error, Progress, Result, Tensor, Weights, report};

/// The head's name among those of [`Weights::try_map`].
pub const HEAD: &str = "head";

/// Pieces that each thread packs between reports, after which their source pages are let go.
const PIECES_PER_ROUND: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Quantised matrices keep their values. Floats become ternary if they are, or else 4-bit.
    #[default]
    Auto,
    /// As `Auto`, but matrices quantised to more than 4 bits are narrowed too.
    Q4,
    /// As `Auto`, but floats become 8-bit.
    Q8,
    /// Nothing is packed or rounded.
    F32,
}

impl Precision {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Q4 => "q4",
            Self::Q8 => "q8",
            Self::F32 => "f32",
        }
    }
}

/// Decides what becomes of each matrix.
#[derive(Clone, Copy)]
pub struct Policy {
    pub precision: Precision,
    pub masters: bool,
    sensitive_outputs: bool,
    /// The file is quantised, so any floats in it were left on purpose.
    quantized: bool,
}

impl Policy {
    pub fn new(precision: Precision, layout: &Layout, stored: &Weights<Tensor>) -> Self {
        Self {
            precision,
            masters: layout.projections == Projections::Masters,
            sensitive_outputs: layout.parts.sensitive_outputs,
            quantized: stored.matrices().iter().any(|(_, tensor)| !tensor.encoding().is_float()),
        }
    }

    /// The format to pack a matrix in unless it proves ternary, or `None` to use it as it is.
    pub fn target(self, role: &str, tensor: &Tensor) -> Option<Format> {
        let is_output = role.ends_with(".down") || role.ends_with("per_layer.projection");
        let sensitive = role == HEAD || self.sensitive_outputs && is_output;
        let narrow = !sensitive
            && match self.precision {
                Precision::Auto => !self.quantized,
                Precision::Q4 => true,
                Precision::Q8 | Precision::F32 => false,
            };
        match tensor.format() {
            _ if self.precision == Precision::F32 => None,
            Some(format) if narrow && format.max_code() > Format::Q4.max_code() => Some(Format::Q4),
            Some(_) => None,
            None => Some(if narrow { Format::Q4 } else { Format::Q8 }),
        }
    }
}

struct Job {
    role: String,
    tensor: Tensor,
    target: Format,
}

pub fn prepare(
    stored: Weights<Tensor>,
    policy: Policy,
    slot: &Slot,
    team: &Team,
    progress: &Progress,
) -> Result<Weights<Tensor>> {
    let mut jobs = Vec::new();
    let weights = map_with_head(stored, |role, tensor| {
        let tensor = tensor.survey(team)?;
        match policy.target(role, &tensor) {
            Some(target) => jobs.push(Job { role: role.into(), tensor: tensor.clone(), target }),
            None if policy.masters && role != HEAD => return tensor.ternarized(team),
            None => {}
        }
        Ok(tensor)
    })?;
    if jobs.is_empty() {
        return Ok(weights);
    }
    let names: Vec<_> =
        jobs.iter().flat_map(|job| ["trit5", "scales"].map(|end| job.name(end))).collect();
    let read = |mut entries: Entries| -> Option<HashMap<&str, Tensor>> {
        jobs.iter().map(|job| Some((job.role.as_str(), job.read(&mut entries)?))).collect()
    };
    let write = |writer: &mut Writer| {
        let (mut done, total) = (0, jobs.iter().map(|job| job.tensor.stored_bytes()).sum());
        for job in &jobs {
            let bytes = job.tensor.stored_bytes();
            let on_rows =
                |rows| report(progress, "packing", done + bytes / job.tensor.rows() * rows, total);
            job.write(writer, policy, team, on_rows)?;
            done += bytes;
        }
        report(progress, "packing", total, total)
    };
    let mut packed = slot.get_or_build(&names, Some(team), progress, read, write)?;
    map_with_head(weights, |role, tensor| Ok(packed.remove(role).unwrap_or(tensor)))
}

fn map_with_head(
    weights: Weights<Tensor>,
    mut f: impl FnMut(&str, Tensor) -> Result<Tensor>,
) -> Result<Weights<Tensor>> {
    let weights = weights.try_map(&mut f)?;
    Ok(Weights { head: f(HEAD, weights.head.clone())?, ..weights })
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
    fn name(&self, end: &str) -> String {
        format!("{}.{end}", self.role)
    }

    fn read(&self, entries: &mut Entries) -> Option<Tensor> {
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

    fn write(
        &self,
        writer: &mut Writer,
        policy: Policy,
        team: &Team,
        on_rows: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        let mut tensor = self.tensor.clone();
        let mut format = self.target;
        if self.role != HEAD {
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

        let (writer, step) = (&*writer, tensor.piece_rows());
        let round = step * PIECES_PER_ROUND * team.threads();
        for first in (0..rows).step_by(round) {
            on_rows(first)?;
            let results = team.map(round.min(rows - first).div_ceil(step), |piece| {
                let start = first + piece * step;
                let (codes, scales) = pack_rows(&tensor, start..rows.min(start + step), format)?;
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

fn pack_rows(tensor: &Tensor, rows: Range<usize>, format: Format) -> Result<(Vec<u8>, Vec<f32>)> {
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
        for block in values.as_chunks().0 {
            let unfit = || Error::not_finite(tensor.name());
            match format {
                Format::Q4 => codes.extend_from_slice(&quantize::q4_0(block).ok_or_else(unfit)?),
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
    use crate::testing::{Random, coded_values_of, float_tensor, go_on, on_team, seeded};

    /// The matrix after a trip through the cache.
    fn packed(values: &[f32], cols: usize, target: Format) -> Result<Tensor> {
        let folder = tempfile::tempdir().unwrap();
        let job = Job { role: "up".into(), tensor: float_tensor(values, cols), target };
        let policy = Policy {
            precision: Precision::Auto,
            masters: false,
            sensitive_outputs: false,
            quantized: false,
        };
        on_team(|team| {
            Slot::new(folder.path(), "model", "source".into()).get_or_build(
                &["trit5", "scales"].map(|end| job.name(end)),
                Some(team),
                &go_on,
                |mut entries| job.read(&mut entries),
                |writer| job.write(writer, policy, team, |_| Ok(())),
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
