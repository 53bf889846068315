//! Buffers with a row for each token of a step. They grow to the largest step and stay.

use std::ops::{Index, IndexMut, Range};

use citric_formats::InputMap;
use citric_kernels::{Floats, Inputs, Isa, Rounding};
use citric_pool::{PerWorker, Team};

#[derive(Default)]
pub struct Rows {
    values: Floats,
    width: usize,
}

impl Rows {
    /// The contents become arbitrary.
    pub fn reshape(&mut self, len: usize, width: usize) -> &mut Self {
        self.width = width;
        self.values.resize(len * width);
        self
    }

    pub fn len(&self) -> usize {
        self.values.len().checked_div(self.width).unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn values(&mut self) -> &mut [f32] {
        &mut self.values
    }

    /// Calls `job(index, row, worker)` for each row, in parallel.
    pub fn update(&mut self, team: &Team, job: impl Fn(usize, &mut [f32], usize) + Sync) {
        team.for_each_chunk(&mut self.values, self.width.max(1), job);
    }

    /// Keeps only the rows in `ranges`, which rise.
    pub fn keep(&mut self, ranges: &[Range<usize>]) {
        let mut len = 0;
        for rows in ranges {
            self.values
                .copy_within(rows.start * self.width..rows.end * self.width, len * self.width);
            len += rows.len();
        }
        self.values.resize(len * self.width);
    }
}

impl Index<usize> for Rows {
    type Output = [f32];

    fn index(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }
}

impl IndexMut<usize> for Rows {
    fn index_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }
}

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

    /// Rounds what `map` makes of `len` rows of `cols` values, which `make(index, row)` writes.
    pub fn fill_through(
        &mut self,
        team: &Team,
        map: Option<&InputMap>,
        [len, cols]: [usize; 2],
        make: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Inputs<'_> {
        self.cols = map.map_or(cols, InputMap::coded_cols);
        self.rounding = map.map_or(self.usual, rounding_after);
        let mapped_cols = map.map_or(0, InputMap::width);
        self.rows.reshape(len, self.rounding.row_words(self.cols)).update(
            team,
            |index, words, worker| {
                let mut spare = self.spare.get(worker);
                let (row, mapped) = spare.resize(cols + mapped_cols).split_at_mut(cols);
                make(index, row);
                map.inspect(|map| map.apply(row, mapped));
                self.isa.round(self.rounding, if map.is_some() { mapped } else { row }, words);
            },
        );
        self.inputs()
    }

    pub fn inputs(&self) -> Inputs<'_> {
        Inputs::new(&self.rows.values, self.cols, self.rounding)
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
