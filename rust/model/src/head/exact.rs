//! The exact head: every logit, or chosen ones with the same bits.

use citric_checkpoint::{Config, Tensor};
use citric_formats::CodedRow;
use citric_kernels::matrix::{Layout, STRIP};
use citric_kernels::{Inputs, Isa, Rounding};
use citric_pool::{HugeBuffer, PerWorker, Team};

use super::Candidate;
use crate::ops::{Workspace, fill_strips};
use crate::rows::{Rounded, Rows};
use crate::{Error, Options, matrix};

/// Candidates lie far apart, where the CPU cannot guess them.
const PREFETCHED_ROWS: usize = 3;

pub struct ExactHead {
    pub(super) isa: Isa,
    /// Row by row in the file, which suits rescoring.
    pub(super) tensor: Tensor,
    layout: Layout,
    /// The whole matrix, laid out. A model with a sketch may never need it.
    laid_out: Option<HugeBuffer>,
    softcap: Option<f32>,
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
            tensor,
            layout,
            laid_out: None,
            softcap: config.logit_softcap,
            rounded: Rounded::new(options.isa, rounding, team.threads()),
            logits: Rows::default(),
            workspaces: PerWorker::new(team.threads(), Workspace::default),
            gathered: PerWorker::new(team.threads(), || layout.format().map(gathered)),
        })
    }

    pub fn bytes(&self) -> usize {
        self.layout.bytes()
    }

    pub fn lay_out(&mut self, team: &Team) -> Result<(), Error> {
        if self.laid_out.is_none() {
            let mut bytes = HugeBuffer::resident(self.layout.bytes(), team)?;
            matrix::pack(&self.tensor, self.layout, &mut bytes, team)?;
            self.laid_out = Some(bytes);
        }
        Ok(())
    }

    /// Frees the memory that only [`Self::logits`] needs.
    pub fn put_away(&mut self) {
        (self.laid_out, self.logits) = (None, Rows::default());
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
        let (isa, layout, softcap) = (self.isa, self.layout, self.softcap);
        let bytes = self.laid_out.as_deref().expect("the head was just laid out");
        let inputs = self.rounded.fill(team, [outputs.len(), layout.cols()], |index, row| {
            row.copy_from_slice(&hidden[outputs[index]]);
        });
        self.logits.reshape(outputs.len(), layout.rows());
        fill_strips(team, &self.workspaces, &mut self.logits, |space, strip, tokens| {
            let logits = space.multiply(0, layout, bytes, strip, inputs.slice(tokens));
            softcap.inspect(|&cap| isa.soft_cap(logits.as_flattened_mut(), cap));
            logits
        });
        Ok(self.logits.values())
    }

    /// Sets the logits of up to a strip of candidates, for one token rounded in blocks.
    pub(super) fn rescore(&self, input: Inputs, candidates: &mut [Candidate], worker: usize) {
        let mut gathered = self.gathered.get(worker);
        let Gathered { layout, bytes, row } = gathered.as_mut().expect("a sketched head has codes");
        let prefetch = |candidate: &Candidate| {
            self.isa.prefetch(self.tensor.bytes_near(candidate.token as usize))
        };
        candidates.iter().take(PREFETCHED_ROWS).for_each(prefetch);
        layout.pack_with(bytes, row, |index, row| {
            candidates.get(index + PREFETCHED_ROWS).inspect(|&candidate| prefetch(candidate));
            if let Some(candidate) = candidates.get(index) {
                self.tensor.read_codes(candidate.token as usize, row);
            }
        });
        let mut workspace = self.workspaces.get(worker);
        let logits = &mut workspace.multiply(0, *layout, bytes, 0, input)[0];
        self.softcap.inspect(|&cap| self.isa.soft_cap(logits, cap));
        for (candidate, &logit) in candidates.iter_mut().zip(&*logits) {
            candidate.logit = logit;
        }
    }
}
