//! Activations in the form that the matrix kernels read.

use citric_formats::InputMap;
use citric_kernels::{Floats, Inputs, Isa, Rounding};
use citric_pool::{PerWorker, Team};

use crate::rows::{Rows, Selection};

/// Rows that are ready to be multiplied by a matrix.
pub struct Rounded {
    isa: Isa,
    /// For inputs that pass through no map.
    usual: Rounding,
    rounding: Rounding,
    pub rows: Rows,
    cols: usize,
    spare: PerWorker<Floats>,
}

impl Rounded {
    pub fn new(isa: Isa, rounding: Rounding, threads: usize) -> Self {
        Self {
            isa,
            usual: rounding,
            rounding,
            rows: Rows::default(),
            cols: 1,
            spare: PerWorker::new(threads, Floats::default),
        }
    }

    /// Rounds what `map` makes of the rows of `x`. `prepare` first changes a copy of each.
    pub fn fill(
        &mut self,
        team: &Team,
        x: Selection,
        map: Option<&InputMap>,
        prepare: impl Fn(&mut [f32]) + Sync,
    ) -> Inputs<'_> {
        let (len, cols) = (x.len(), x.width());
        self.cols = map.map_or(cols, InputMap::coded_cols);
        self.rounding = map.map_or(self.usual, rounding_after);
        let mapped_cols = map.map_or(0, InputMap::width);
        self.rows.reshape(len, self.rounding.row_words(self.cols)).update(
            team,
            |index, words, worker| {
                let mut spare = self.spare.get(worker);
                let (row, mapped) = spare.resize(cols + mapped_cols).split_at_mut(cols);
                row.copy_from_slice(&x[index]);
                prepare(row);
                map.inspect(|map| map.apply(row, mapped));
                self.isa.round(self.rounding, if map.is_some() { mapped } else { row }, words);
            },
        );
        self.inputs()
    }

    pub fn inputs(&self) -> Inputs<'_> {
        Inputs::new(self.rows.as_slice(), self.cols, self.rounding)
    }
}

fn rounding_after(map: &InputMap) -> Rounding {
    match map {
        // Mixing leaves few outliers, and one trit errs far more than one scale for the token does.
        // That allows the quicker integer kernel.
        InputMap::Mixed { widths, .. } if widths.is_empty() => Rounding::Token { floor: 1e-20 },
        InputMap::Mixed { .. } => Rounding::Blocks,
        InputMap::Qtea { .. } => Rounding::BlocksAndFloats(map.float_cols()),
    }
}
