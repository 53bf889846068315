//! The exact head: every logit, or chosen ones with the same bits.

use citric_checkpoint::{Config, Tensor};
use citric_formats::CodedRow;
use citric_kernels::matrix::{Layout, STRIP};
use citric_kernels::{Isa, Rounding};
use citric_pool::{HugeBuffer, PerWorker, Team};

use super::Candidate;
use crate::linear::{InputForm, Rounded, Storage, Workspace, fill_strips, matrix};
use crate::rows::Rows;
use crate::{Error, Options};

/// Candidates lie far apart, where the CPU cannot guess them.
const PREFETCHED_ROWS: usize = 3;

/// Bytes that each worker lays out at a time: about a millisecond's work.
const SLICE_BYTES: usize = 1 << 20;

pub struct ExactHead {
    pub(super) isa: Isa,
    /// Row by row in the file, which suits rescoring.
    tensor: Tensor,
    layout: Layout,
    /// The whole matrix, laid out. A model with a sketch may never need it.
    laid_out: Option<Storage>,
    /// The same while it is under way, and how many of its bytes are written.
    partial: Option<(HugeBuffer, usize)>,
    logit_scale: f32,
    softcap: Option<f32>,
    input_form: InputForm,
    rounded: Rounded,
    logits: Rows,
    workspaces: PerWorker<Workspace>,
    gathered: PerWorker<Option<Gathered>>,
}

/// A strip of candidates' rows.
struct Gathered {
    layout: Layout,
    bytes: Vec<u8>,
    row: CodedRow,
}

impl ExactHead {
    pub fn new(
        tensor: Tensor,
        config: &Config,
        options: &Options,
        team: &Team,
    ) -> Result<Self, Error> {
        let layout = matrix::layout_of(&tensor, options)?;
        let rounding =
            layout.format().map_or(Rounding::Float { token_floor: None }, |_| Rounding::Blocks);
        let gathered = |format| {
            let strip = Layout::new(options.isa, Some(format), STRIP, layout.cols());
            Gathered {
                layout: strip,
                bytes: vec![0; strip.bytes()],
                row: CodedRow::new(format, layout.cols()),
            }
        };
        Ok(Self {
            isa: options.isa,
            input_form: InputForm::new(layout.format(), tensor.input_map(), rounding),
            tensor,
            layout,
            laid_out: None,
            partial: None,
            logit_scale: config.logit_scale,
            softcap: config.logit_softcap,
            rounded: Rounded::new(options.isa, team.threads()),
            logits: Rows::default(),
            workspaces: PerWorker::new(team.threads(), Workspace::default),
            gathered: PerWorker::new(team.threads(), || layout.format().map(gathered)),
        })
    }

    pub fn bytes(&self) -> usize {
        self.layout.bytes()
    }

    pub fn vocab_size(&self) -> usize {
        self.tensor.rows()
    }

    /// The columns that the kernels see: those of the input map's results, if there is one.
    pub fn width(&self) -> usize {
        self.tensor.input_map().map_or(self.tensor.cols(), |map| map.width())
    }

    pub fn is_laid_out(&self) -> bool {
        self.laid_out.is_some()
    }

    /// `bytes` hold the matrix in its layout.
    pub fn use_laid_out(&mut self, bytes: Storage) {
        (self.laid_out, self.partial) = (Some(bytes), None);
        self.release_file();
    }

    pub fn lay_out(&mut self, team: &Team) -> Result<(), Error> {
        if !self.is_laid_out() {
            let mut bytes = HugeBuffer::resident(self.bytes(), team, |at| {
                matrix::reader(self.layout, at, team)
            })?;
            matrix::pack(&self.tensor, self.layout, &mut bytes, team)?;
            self.use_laid_out(Storage::anonymous(bytes));
        }
        Ok(())
    }

    /// Does a small part of [`Self::lay_out`].
    pub fn lay_out_slice(&mut self, team: &Team) -> Result<(), Error> {
        let (total, panel) = (self.bytes(), self.layout.panel_bytes());
        let (mut bytes, done) = match self.partial.take() {
            Some(partial) => partial,
            None => (HugeBuffer::new(total)?, 0),
        };
        let end = total.min(done + (team.threads() * SLICE_BYTES).next_multiple_of(panel));
        matrix::pack_panels(&self.tensor, self.layout, done / panel, &mut bytes[done..end], team)?;
        match end == total {
            true => self.use_laid_out(Storage::anonymous(bytes)),
            false => self.partial = Some((bytes, end)),
        }
        Ok(())
    }

    /// Lets go of the file's pages, all of which building a sketch has read.
    pub fn release_file(&self) {
        self.tensor.release();
    }

    /// All logits of the `outputs` rows of `hidden`.
    pub fn logits(
        &mut self,
        team: &Team,
        hidden: &Rows,
        outputs: &[usize],
    ) -> Result<&mut [f32], Error> {
        self.lay_out(team)?;
        self.round(team, hidden, outputs);
        let (isa, layout, softcap) = (self.isa, self.layout, self.softcap);
        let bytes = self.laid_out.as_deref().expect("the head was just laid out");
        let inputs = self.rounded.inputs();
        self.logits.reshape(outputs.len(), layout.rows());
        fill_strips(team, &self.workspaces, &mut self.logits, |space, strip, tokens| {
            let logits = space.multiply(0, layout, bytes, strip, inputs.slice(tokens));
            softcap.inspect(|&cap| isa.soft_cap(logits.as_flattened_mut(), cap));
            logits
        });
        Ok(self.logits.values())
    }

    /// Makes the `outputs` rows of `hidden` the current inputs.
    pub(super) fn round(&mut self, team: &Team, hidden: &Rows, outputs: &[usize]) {
        // Scaling the input scales the sketch's bounds along with the logits.
        let scale = |row: &mut [f32]| self.isa.scale(row, self.logit_scale);
        self.rounded.fill(team, hidden.gather(outputs), &self.input_form, Some(&scale));
    }

    /// A current input, as the kernels see it.
    pub(super) fn input(&self, row: usize) -> Vec<f32> {
        self.rounded.inputs().values(row).into_iter().map(|x| x as f32).collect()
    }

    /// A token's weights, as the kernels see them.
    pub(super) fn row(&self, token: usize) -> Result<Vec<f32>, Error> {
        let format = self.layout.format().expect("a sketched head has codes");
        let (mut coded, mut weights) =
            (CodedRow::new(format, self.layout.cols()), vec![0.0; self.width()]);
        self.tensor.read_codes(token, &mut coded);
        coded.dequantize(format, &mut weights);
        let is_finite = self.isa.dot(&weights, &weights).is_finite();
        is_finite.then_some(weights).ok_or_else(|| Error::NotFinite(self.tensor.name().to_owned()))
    }

    /// Turns bounds on products into bounds on logits.
    pub(super) fn cap_bounds(&self, bounds: &mut [f32]) {
        if let Some(cap) = self.softcap {
            self.isa.soft_cap(bounds, cap);
            // The kernel's rounding could put two close values out of order.
            bounds.iter_mut().for_each(|bound| *bound += 1e-5 * cap);
        }
    }

    /// Sets the logits of up to a strip of candidates, for one of the current inputs.
    pub(super) fn rescore(&self, row: usize, candidates: &mut [Candidate], worker: usize) {
        let input = self.rounded.inputs().slice(row..row + 1);
        let mut gathered = self.gathered.get(worker);
        let Gathered { layout, bytes, row } = gathered.as_mut().expect("a sketched head has codes");
        let prefetch = |candidate: &Candidate| {
            self.isa.prefetch(self.tensor.bytes_near(candidate.token as usize))
        };
        candidates.iter().take(PREFETCHED_ROWS).for_each(prefetch);
        for (panel, bytes) in bytes.chunks_exact_mut(layout.panel_bytes()).enumerate() {
            for index in layout.panel_rows(panel).take_while(|&index| index < candidates.len()) {
                candidates.get(index + PREFETCHED_ROWS).inspect(|&candidate| prefetch(candidate));
                self.tensor.read_codes(candidates[index].token as usize, row);
                layout.pack_codes(index, row, bytes);
            }
        }
        let mut workspace = self.workspaces.get(worker);
        let logits = &mut workspace.multiply(0, *layout, bytes, 0, input)[0];
        self.softcap.inspect(|&cap| self.isa.soft_cap(logits, cap));
        for (candidate, &logit) in candidates.iter_mut().zip(&*logits) {
            candidate.logit = logit;
        }
    }
}
