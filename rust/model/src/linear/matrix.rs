//! Laying one of a checkpoint's tensors out for the kernels.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use citric_checkpoint::{Role, Tensor};
use citric_formats::CodedRow;
use citric_kernels::matrix::Layout;
use citric_pool::{PerWorker, Team};

use super::rounded::InputForm;
use super::storage::Storage;
use crate::{Error, Options};

/// A matrix that is laid out for the kernels.
pub struct Matrix {
    pub role: Role,
    pub layout: Layout,
    pub input_form: InputForm,
    pub storage: Storage,
}

pub fn layout_of(tensor: &Tensor, options: &Options) -> Result<Layout, Error> {
    let format = tensor.format().filter(|_| !options.is_reference());
    Ok(citric_pack::layout(tensor, format, options.isa)?)
}

/// The strip that a byte of a laid-out matrix belongs to.
pub fn strip_at(layout: Layout, offset: usize) -> usize {
    offset % layout.plane_bytes() / layout.panel_bytes()
}

/// The worker whose share has that strip, if the matrix has a phase to itself.
pub fn reader(layout: Layout, offset: usize, team: &Team) -> usize {
    team.owner(strip_at(layout, offset), layout.strips())
}

/// Writes `tensor` to `bytes` in `layout`.
pub fn pack(tensor: &Tensor, layout: Layout, bytes: &mut [u8], team: &Team) -> Result<(), Error> {
    let packer = Packer::new(tensor, layout, team);
    // Strip by strip, so that each worker reads its own part of the file.
    let strip = [layout.planes(), layout.panel_bytes()];
    team.for_each_tile(bytes, layout.plane_bytes(), strip, |mut strip, worker| {
        let index = strip.cols().start / layout.panel_bytes();
        for plane in strip.rows() {
            packer.pack(plane * layout.strips() + index, strip.row(plane), worker);
        }
    });
    packer.finish()
}

/// Writes the panels from the `first` on, as many as `bytes` holds.
pub fn pack_panels(
    tensor: &Tensor,
    layout: Layout,
    first: usize,
    bytes: &mut [u8],
    team: &Team,
) -> Result<(), Error> {
    let packer = Packer::new(tensor, layout, team);
    team.for_each_chunk(bytes, layout.panel_bytes(), |index, panel, worker| {
        packer.pack(first + index, panel, worker);
    });
    packer.finish()
}

struct Packer<'a> {
    tensor: &'a Tensor,
    layout: Layout,
    rows: PerWorker<(Option<CodedRow>, Vec<f32>)>,
    is_broken: AtomicBool,
}

impl<'a> Packer<'a> {
    fn new(tensor: &'a Tensor, layout: Layout, team: &Team) -> Self {
        let coded = || layout.format().map(|format| CodedRow::new(format, layout.cols()));
        let rows = PerWorker::new(team.threads(), || (coded(), vec![0.0; layout.cols()]));
        Self { tensor, layout, rows, is_broken: AtomicBool::new(false) }
    }

    fn pack(&self, index: usize, panel: &mut [u8], worker: usize) {
        let (coded, floats) = &mut *self.rows.get(worker);
        for row in self.layout.panel_rows(index) {
            if let Some(coded) = coded {
                self.tensor.read_codes(row, coded);
                self.check(&coded.scales);
                self.check(&coded.mins);
                self.check(&coded.offsets);
                self.layout.pack_codes(row, coded, panel);
            } else {
                self.tensor.read_floats(row, floats);
                self.check(floats);
                self.layout.pack_floats(row, floats, panel);
            }
        }
    }

    fn check(&self, values: &[f32]) {
        if values.iter().fold(false, |broken, value| broken | !value.is_finite()) {
            self.is_broken.store(true, Relaxed);
        }
    }

    fn finish(self) -> Result<(), Error> {
        match self.is_broken.into_inner() {
            true => Err(Error::NotFinite(self.tensor.name().to_owned())),
            false => Ok(()),
        }
    }
}
