//! Activations in the form that the matrix kernels read.

use std::sync::Arc;

use citric_formats::{Format, InputMap};
use citric_kernels::{Floats, Inputs, Isa, Rounding};
use citric_pool::{PerWorker, Team};

use crate::rows::{Rows, Selection};

/// What a matrix needs done to its inputs.
#[derive(Clone)]
pub struct InputForm {
    map: Option<Arc<InputMap>>,
    rounding: Rounding,
}

impl InputForm {
    /// For a matrix with codes of `format`, or else of floats, in a model that rounds as `usual`.
    pub fn new(format: Option<Format>, map: Option<&Arc<InputMap>>, usual: Rounding) -> Self {
        let Some(format) = format else {
            let token_floor =
                if let Rounding::Float { token_floor } = usual { token_floor } else { None };
            return Self { map: None, rounding: Rounding::Float { token_floor } };
        };
        let rounding = match (map.map(|map| &**map), format) {
            // Mixing leaves few outliers, and one trit errs far more than one scale for the token
            // does. That allows the quicker integer kernel.
            (Some(InputMap::Mixed { widths, .. }), _) if widths.is_empty() => {
                Rounding::Token { floor: 1e-20 }
            }
            (Some(InputMap::Mixed { .. }), _) => Rounding::Blocks,
            (_, Format::Trellis(_)) => Rounding::BoundedToken,
            (Some(map @ InputMap::Qtea { .. }), _) => Rounding::BlocksAndFloats(map.float_cols()),
            (_, Format::Ternary128 | Format::Binary) => Rounding::Groups,
            _ if usual == Rounding::Blocks && format.has_whole_groups() => Rounding::Groups,
            _ => usual,
        };
        Self { map: map.cloned(), rounding }
    }

    /// Whether each block of an input can be rounded without the others.
    pub fn is_blockwise(&self) -> bool {
        self.rounding == Rounding::Blocks && self.map.is_none()
    }

    /// Whether one rounding of an input serves both.
    pub fn is_same(&self, other: &Self) -> bool {
        self.rounding == other.rounding
            && self.map.as_ref().map(Arc::as_ptr) == other.map.as_ref().map(Arc::as_ptr)
    }
}

/// Changes a copy of a row before it is rounded.
type Prepare<'a> = &'a (dyn Fn(&mut [f32]) + Sync);

/// Rows that are ready to be multiplied by a matrix.
pub struct Rounded {
    isa: Isa,
    rounding: Rounding,
    pub rows: Rows,
    cols: usize,
    spare: PerWorker<Floats>,
}

impl Rounded {
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self {
            isa,
            rounding: Rounding::Blocks,
            rows: Rows::default(),
            cols: 1,
            spare: PerWorker::new(threads, Floats::default),
        }
    }

    /// Brings the rows of `x` into `form`.
    pub fn fill(
        &mut self,
        team: &Team,
        x: Selection,
        form: &InputForm,
        prepare: Option<Prepare>,
    ) -> Inputs<'_> {
        let (len, cols, map) = (x.len(), x.width(), form.map.as_deref());
        self.cols = map.map_or(cols, InputMap::coded_cols);
        self.rounding = form.rounding;
        let mapped_cols = map.map_or(0, InputMap::width);
        self.rows.reshape(len, self.rounding.row_words(self.cols)).update(
            team,
            |index, words, worker| {
                let mut spare = self.spare.get(worker);
                let (copy, mapped) = spare.resize(cols + mapped_cols).split_at_mut(cols);
                let mut row = &x[index];
                if let Some(prepare) = prepare {
                    copy.copy_from_slice(row);
                    prepare(copy);
                    row = copy;
                }
                map.inspect(|map| self.isa.map_inputs(map, row, mapped));
                self.isa.round(self.rounding, if map.is_some() { mapped } else { row }, words);
            },
        );
        self.inputs()
    }

    /// The words for `len` rows of `cols` values, for the caller to write in [`Rounding::Blocks`].
    pub fn blocks_mut(&mut self, len: usize, cols: usize) -> &mut Rows {
        (self.cols, self.rounding) = (cols, Rounding::Blocks);
        self.rows.reshape(len, self.rounding.row_words(cols))
    }

    pub fn inputs(&self) -> Inputs<'_> {
        self.as_inputs(self.rows.as_slice())
    }

    /// Copies some rows into `words`, for [`Self::as_inputs`].
    pub fn gather(&self, rows: &[usize], words: &mut Floats) {
        let width = self.rows.width();
        for (words, &row) in words.resize(rows.len() * width).chunks_exact_mut(width).zip(rows) {
            words.copy_from_slice(&self.rows[row]);
        }
    }

    pub fn as_inputs<'a>(&self, words: &'a [f32]) -> Inputs<'a> {
        Inputs::new(words, self.cols, self.rounding)
    }
}
