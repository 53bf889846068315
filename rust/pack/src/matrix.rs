//! One matrix's way into the cache, and back.

use std::ops::Range;
use std::sync::Arc;

use citric_checkpoint::raw::Entries;
use citric_checkpoint::{Form, FormReader, Role, Tensor};
use citric_formats::{BLOCK, InputMap};
use citric_kernels::Isa;
use citric_pool::Team;

use crate::cache::Writer;
use crate::error::Result;
use crate::feedback::Feedback;
use crate::moments::{LANES, Moments};
use crate::{quantize, ternary};

/// Pieces that each thread packs between reports, after which their source pages are let go.
const PIECES_PER_ROUND: usize = 32;

/// A matrix that needs packing. Its role is the stem of its tensors' names in the cache.
pub struct Job {
    pub role: Role,
    pub tensor: Tensor,
    /// Its form, unless its values prove to be ternary.
    pub target: Form,
    /// See [`Tensor::ternarized`].
    pub is_master: bool,
}

/// A matrix with its form settled, and its place in the file.
pub struct Placed {
    tensor: Tensor,
    pub form: Form,
    codes_at: usize,
    scales_at: Option<usize>,
    /// For the scales of its inputs, should they come to be rotated.
    rotation_name: String,
}

/// How rounding to 4 bits heeds a matrix's inputs.
pub enum Guide {
    /// Each column's weight within its block.
    Importance(Vec<[f32; BLOCK]>),
    Feedback(Feedback),
}

impl Guide {
    /// `None` if calibration broke down.
    pub fn new(isa: Isa, moments: Moments, team: &Team) -> Option<Self> {
        match moments.only_squares() {
            Some(squares) => quantize::block_weights(squares).map(Self::Importance),
            None => Feedback::new(isa, moments, team).map(Self::Feedback),
        }
    }
}

impl Job {
    /// The most that the job adds to the file's header.
    pub fn longest_names(&self) -> [String; 2] {
        [Form::TERNARY[0].codes_name(), Form::INPUT_SCALES].map(|end| self.name(end))
    }

    /// Takes the packed matrix out of a cache file's tensors.
    pub fn read(
        &self,
        entries: &mut Entries,
        last_map: &mut Option<Arc<InputMap>>,
    ) -> Option<Tensor> {
        let reader = FormReader { entries, stem: &self.role.to_string(), last_map };
        let forms = [&[self.target][..], &Form::TERNARY].concat();
        reader.read(&forms, self.tensor.rows(), self.tensor.cols()).ok()?
    }

    /// Settles the matrix's form, and makes room for it.
    pub fn place(&self, writer: &mut Writer, team: &Team) -> Result<Placed> {
        let tensor = match self.is_master {
            true => self.tensor.clone().ternarized(team)?,
            false => self.tensor.clone(),
        };
        let form = match self.role {
            Role::Head => self.target,
            _ => ternary::form_of(&tensor, team).unwrap_or(self.target),
        };
        let (rows, cols) = (tensor.rows(), tensor.cols());
        let scales = form.scales_per_row(cols);
        let codes_at =
            writer.declare(&self.name(form.codes_name()), "U8", &[rows, form.row_bytes(cols)]);
        let scales_at =
            (scales > 0).then(|| writer.declare(&self.name(Form::SCALES), "F32", &[rows, scales]));
        let rotation_name = self.name(Form::INPUT_SCALES);
        Ok(Placed { tensor, form, codes_at, scales_at, rotation_name })
    }

    fn name(&self, end: &str) -> String {
        format!("{}.{end}", self.role)
    }
}

impl Placed {
    pub fn source_bytes(&self) -> usize {
        self.tensor.stored_bytes()
    }

    /// Packs the matrix. `on_bytes` is told how much of the source has been read.
    pub fn write(
        &self,
        writer: &mut Writer,
        guide: Option<&Guide>,
        team: &Team,
        on_bytes: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        let Self { ref tensor, form, codes_at, scales_at, ref rotation_name } = *self;
        if let Some(Guide::Feedback(Feedback { rotation: Some(rotation), .. })) = guide {
            let at = writer.declare(rotation_name, "F32", &[tensor.cols()]);
            writer.write(at, bytemuck::cast_slice(rotation.scales()))?;
        }
        let (rows, step) = (tensor.rows(), tensor.piece_rows().next_multiple_of(LANES));
        let code_bytes = form.row_bytes(tensor.cols());
        let scale_bytes = form.scales_per_row(tensor.cols()) * size_of::<f32>();
        let write_rows = |start: usize| {
            let range = start..rows.min(start + step);
            let (codes, scales) = match guide {
                Some(Guide::Feedback(feedback)) => (feed_back(tensor, range, feedback)?, vec![]),
                Some(Guide::Importance(blocks)) => pack_rows(tensor, range, form, Some(blocks))?,
                None => pack_rows(tensor, range, form, None)?,
            };
            writer.write(codes_at + start * code_bytes, &codes)?;
            scales_at.map_or(Ok(()), |at| {
                writer.write(at + start * scale_bytes, bytemuck::cast_slice(&scales))
            })
        };
        let round = step * PIECES_PER_ROUND * team.threads();
        for first in (0..rows).step_by(round) {
            on_bytes(self.source_bytes() / rows * first)?;
            let pieces = round.min(rows - first).div_ceil(step);
            let results = team.map(pieces, |piece| write_rows(first + piece * step));
            tensor.release();
            results.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }
}

/// Some rows of `tensor` as Q8_0, which is how the tables of a converted model are stored.
pub fn rows_as_q8_0(tensor: &Tensor, rows: Range<usize>) -> Result<Vec<u8>> {
    Ok(pack_rows(tensor, rows, Form::Q8_0, None)?.0)
}

fn feed_back(tensor: &Tensor, rows: Range<usize>, feedback: &Feedback) -> Result<Vec<u8>> {
    let (cols, width) = (tensor.cols(), tensor.cols().next_multiple_of(BLOCK));
    let (mut codes, mut values) = (Vec::new(), vec![0.0; LANES * width]);
    for first in rows.clone().step_by(LANES) {
        let values = &mut values[..LANES.min(rows.end - first) * width];
        for (row, values) in (first..).zip(values.chunks_exact_mut(width)) {
            tensor.read_floats(row, &mut values[..cols]);
        }
        let done = feedback.q4_0(values.as_chunks_mut().0, &mut codes);
        done.ok_or_else(|| citric_checkpoint::Error::not_finite(tensor.name()))?;
    }
    Ok(codes)
}

/// The rows' codes, and the scales that lie beside them if the form has any.
fn pack_rows(
    tensor: &Tensor,
    rows: Range<usize>,
    form: Form,
    importance: Option<&[[f32; BLOCK]]>,
) -> Result<(Vec<u8>, Vec<f32>)> {
    let cols = tensor.cols();
    let (mut codes, mut scales) = (Vec::with_capacity(rows.len() * form.row_bytes(cols)), vec![]);
    let mut values = vec![0.0; cols.next_multiple_of(BLOCK)];
    let unfit = || citric_checkpoint::Error::not_finite(tensor.name());
    for row in rows {
        tensor.read_floats(row, &mut values[..cols]);
        let blocks = values.as_chunks().0;
        match form {
            Form::Q4_0 => {
                for (index, block) in blocks.iter().enumerate() {
                    let importance = importance.map(|blocks| &blocks[index]);
                    codes.extend_from_slice(&quantize::q4_0(block, importance).ok_or_else(unfit)?);
                }
            }
            Form::Q8_0 => {
                for block in blocks {
                    codes.extend_from_slice(&quantize::q8_0(block).ok_or_else(unfit)?);
                }
            }
            Form::Ternary { group } => {
                ternary::pack(&values[..cols], group.unwrap_or(cols), &mut codes, &mut scales);
            }
            Form::MixedTernary | Form::Qtea | Form::Trellis(_) => {
                unreachable!("only conversion makes {form:?}")
            }
        }
    }
    Ok((codes, scales))
}

#[cfg(test)]
mod tests {
    use citric_checkpoint::Error::BadValues;
    use citric_checkpoint::testing::{coded_values_of, float_tensor, on_team};
    use citric_checkpoint::{Encoding, Projection};
    use citric_formats::Format;
    use proptest::prelude::*;

    use super::*;
    use crate::Error;
    use crate::testing::{Random, claim, seeded};

    /// The matrix after a trip through the cache.
    fn packed(values: &[f32], cols: usize, target: Form) -> Result<Tensor> {
        let folder = tempfile::tempdir().unwrap();
        let role = Role::Layer { index: 0, projection: Projection::Up };
        let job = Job { role, tensor: float_tensor(values, cols), target, is_master: false };
        on_team(|team| {
            let mut writer = Writer::new(claim(folder.path(), team), job.longest_names())?;
            job.place(&mut writer, team)?.write(&mut writer, None, team, |_| Ok(()))?;
            writer.finish(team, |mut entries| job.read(&mut entries, &mut None))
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
            let tensor = packed(&values, cols, Form::Q4_0).unwrap();
            prop_assert_eq!(tensor.encoding(), Encoding::Trit5);
            prop_assert_eq!(coded_values_of(&tensor), values);
        }

        #[test]
        fn floats_of_any_width_stay_close(seed: u64, cols in 1_usize..200, wide: bool) {
            let mut random = Random(seed);
            let values: Vec<_> = (0..7 * cols).map(|_| random.normal()).collect();
            let (target, step) = if wide { (Form::Q8_0, 0.004) } else { (Form::Q4_0, 0.25) };
            let bound = step * quantize::largest_magnitude(&values);
            for (found, value) in coded_values_of(&packed(&values, cols, target).unwrap()).iter().zip(&values) {
                prop_assert!((found - value).abs() <= bound);
            }
        }
    }

    #[test]
    fn the_widest_group_is_chosen() {
        for (span, group) in [(512, None), (256, Some(256)), (128, Some(128)), (96, Some(32))] {
            let tensor = packed(&ternary(&mut Random(1), 3, 512, span), 512, Form::Q4_0).unwrap();
            assert_eq!(tensor.format(), Some(Format::Ternary { group }));
        }
    }

    #[test]
    fn the_last_value_of_a_long_matrix_counts() {
        let mut values = ternary(&mut Random(1), 1100, 512, 512);
        assert_eq!(coded_values_of(&packed(&values, 512, Form::Q4_0).unwrap()), values);
        *values.last_mut().unwrap() = 9.0;
        assert_eq!(packed(&values, 512, Form::Q4_0).unwrap().format(), Some(Format::Q4));
        *values.last_mut().unwrap() = f32::NAN;
        assert!(matches!(
            packed(&values, 512, Form::Q4_0),
            Err(Error::Checkpoint(BadValues { .. }))
        ));
    }
}
