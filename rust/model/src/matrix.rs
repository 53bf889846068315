//! Laying a checkpoint's tensors out for the kernels, side by side on huge pages.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use citric_checkpoint::{Progress, Tensor, Weights};
use citric_formats::CodedRow;
use citric_kernels::matrix::{Layout, MAX_COLS};
use citric_pool::{HugeBuffer, PerWorker, Team};

use crate::load::report;
use crate::{Error, Options};

/// A matrix in an arena.
pub struct Matrix {
    pub layout: Layout,
    offset: usize,
}

impl Matrix {
    pub fn bytes<'a>(&self, arena: &'a [u8]) -> &'a [u8] {
        &arena[self.offset..][..self.layout.bytes()]
    }
}

pub fn layout_of(tensor: &Tensor, options: &Options) -> Result<Layout, Error> {
    if tensor.cols() > MAX_COLS {
        return Err(Error::TooWide { name: tensor.name().to_owned(), cols: tensor.cols() });
    }
    let format = tensor.format().filter(|_| !options.is_reference());
    Ok(Layout::new(options.isa, format, tensor.rows(), tensor.cols()))
}

/// Packs the decoder's matrices into one arena.
pub fn lay_out(
    weights: Weights<Tensor>,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<(Weights<Matrix>, HugeBuffer), Error> {
    let (mut places, mut total) = (Vec::new(), 0);
    let weights = weights.try_map(|_, tensor| {
        let (layout, offset) = (layout_of(&tensor, options)?, total);
        total += layout.bytes().next_multiple_of(64);
        places.push((tensor, layout, offset));
        Ok::<_, Error>(Matrix { layout, offset })
    })?;
    let mut arena = HugeBuffer::resident(total, team)?;
    for (tensor, layout, offset) in places {
        report(progress, "Loading", offset, total)?;
        pack(&tensor, layout, &mut arena[offset..][..layout.bytes()], team)?;
    }
    report(progress, "Loading", total, total)?;
    Ok((weights, arena))
}

/// Writes `tensor` to `bytes` in `layout`, and lets go of the file's pages.
pub fn pack(tensor: &Tensor, layout: Layout, bytes: &mut [u8], team: &Team) -> Result<(), Error> {
    let broken = AtomicBool::new(false);
    let check = |values: &[f32]| {
        if values.iter().fold(false, |broken, value| broken | !value.is_finite()) {
            broken.store(true, Relaxed);
        }
    };
    let rows = PerWorker::new(team.threads(), || {
        (
            layout.format().map(|format| CodedRow::new(format, layout.cols())),
            vec![0.0; layout.cols()],
        )
    });
    team.for_each_tile(
        bytes,
        layout.plane_bytes(),
        [layout.planes(), layout.panel_bytes()],
        |mut strip, worker| {
            let (coded, floats) = &mut *rows.get(worker);
            let index = strip.cols().start / layout.panel_bytes();
            for plane in strip.rows() {
                for row in layout.panel_rows(plane * layout.strips() + index) {
                    if let Some(coded) = coded {
                        tensor.read_codes(row, coded);
                        check(&coded.scales);
                        check(&coded.mins);
                        layout.pack_codes(row, coded, strip.row(plane));
                    } else {
                        tensor.read_floats(row, floats);
                        check(floats);
                        layout.pack_floats(row, floats, strip.row(plane));
                    }
                }
            }
        },
    );
    tensor.release();
    if broken.into_inner() { Err(Error::NotFinite(tensor.name().to_owned())) } else { Ok(()) }
}
