//! A model's own packed matrices, through their kernels and through dense maths.

use citric_checkpoint::{Checkpoint, Tensor};
use citric_formats::{CodedRow, Format};
use citric_kernels::Rounding;
use citric_kernels::check::Outcome;
use citric_kernels::matrix::STRIP;
use citric_pack::{Progress, report};
use citric_pool::{HugeBuffer, Team};
use fastrand::Rng;
use serde::Serialize;

use crate::linear::{InputForm, Rounded, Workspace, matrix};
use crate::rows::Rows;
use crate::{Error, Options};

/// Relative L2 distances between a kernel's results and dense maths, for one random input.
#[derive(Serialize)]
pub struct MatrixCheck {
    pub name: String,
    /// When both get the same rounded activations.
    pub error: f32,
    /// When dense maths gets them unrounded.
    pub rounding_error: f32,
}

/// Checks each decoder matrix that the files store in a kernel's format.
pub fn check_matrices(
    checkpoint: &Checkpoint,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<Vec<MatrixCheck>, Error> {
    let stored = citric_pack::unrounded_weights(checkpoint, team)?;
    let (matrices, rounding) = (stored.matrices(), options.rounding(checkpoint.config()));
    let mut checks = Vec::new();
    for (done, (_, tensor)) in matrices.iter().enumerate() {
        report(progress, "Checking", done, matrices.len())?;
        if let Some(format) = tensor.format() {
            checks.push(check(tensor, format, rounding, options, team)?);
        }
    }
    Ok(checks)
}

fn check(
    tensor: &Tensor,
    format: Format,
    rounding: Rounding,
    options: &Options,
    team: &Team,
) -> Result<MatrixCheck, Error> {
    let layout = matrix::layout_of(tensor, options)?;
    let mut bytes = HugeBuffer::new(layout.bytes())?;
    matrix::pack(tensor, layout, &mut bytes, team)?;

    let rng = &mut Rng::with_seed(0);
    let x: Vec<f32> = (0..tensor.cols()).map(|_| rng.f32() + rng.f32() + rng.f32() - 1.5).collect();
    let mut rounded = Rounded::new(options.isa, team.threads());
    let form = InputForm::new(Some(format), tensor.input_map(), rounding);
    let mut rows = Rows::default();
    rows.reshape(1, x.len()).values().copy_from_slice(&x);
    let inputs = rounded.fill(team, rows.all(), &form, None);
    let (exact, rounded): (Vec<f64>, _) =
        (x.into_iter().map(f64::from).collect(), inputs.values(0));

    let mut space = Workspace::default();
    let strips =
        (0..layout.strips()).map(|strip| space.multiply(0, layout, &bytes, strip, inputs)[0]);
    let got: Vec<f32> =
        strips.collect::<Vec<[f32; STRIP]>>().as_flattened()[..tensor.rows()].into();
    let error = |x: &[f64], read: &(dyn Fn(usize, &mut [f32]) + Sync)| {
        let expected = team.map(tensor.rows(), |row| {
            let mut weights = vec![0.0; x.len()];
            read(row, &mut weights);
            weights.into_iter().zip(x).map(|(weight, x)| f64::from(weight) * x).sum()
        });
        Outcome { got: got.clone(), expected }.error()
    };
    let check = MatrixCheck {
        name: tensor.name().into(),
        error: error(&rounded, &|row, weights| {
            let mut coded = CodedRow::new(format, tensor.coded_cols());
            tensor.read_codes(row, &mut coded);
            coded.dequantize(format, weights);
        }),
        rounding_error: error(&exact, &|row, weights| tensor.read_floats(row, weights)),
    };
    tensor.release();
    Ok(check)
}
