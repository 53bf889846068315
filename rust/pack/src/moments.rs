//! What calibration learns of a matrix's inputs.

use citric_kernels::Isa;
use citric_pool::Team;

/// Floats that are summed side by side.
pub const LANES: usize = 64;

pub type Lanes = [f32; LANES];

/// Sums of the products of two inputs, for each pair within a span of columns.
pub struct Moments {
    cols: usize,
    span: usize,
    /// For each column, its products with those of its span, up to itself at least.
    sums: Vec<f32>,
}

impl Moments {
    /// A span of 1 keeps only the squares. Any other is a multiple of 64.
    pub fn new(cols: usize, span: usize) -> Self {
        assert!(span == 1 || span.is_multiple_of(LANES));
        let span = span.min(cols.next_multiple_of(LANES));
        Self { cols, span, sums: vec![0.0; cols * span] }
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn span(&self) -> usize {
        self.span
    }

    /// The width of the rows that [`Self::add`] takes, which end in zeros.
    pub fn padded_cols(&self) -> usize {
        self.cols.next_multiple_of(LANES)
    }

    /// Each column's sum of squares, if nothing else was kept.
    pub fn only_squares(&self) -> Option<&[f32]> {
        (self.span == 1).then_some(&self.sums)
    }

    /// The columns lie in one span.
    pub fn get(&self, a: usize, b: usize) -> f32 {
        self.sums[a.max(b) * self.span + a.min(b) % self.span]
    }

    /// Raises each square by `share` of itself, and off zero, so that the sums can be factored.
    pub fn damp(&mut self, share: f32) {
        for first in (0..self.cols).step_by(self.span) {
            let cols = first..self.cols.min(first + self.span);
            let mut squares = Vec::from_iter(cols.clone().map(|col| self.get(col, col)));
            squares.sort_by(|a, b| b.total_cmp(a));
            let floor = 0.01 * squares[squares.len() / 2] + 1e-6 * squares[0] + 1e-12;
            for col in cols {
                self.sums[col * self.span + col % self.span] += share * self.get(col, col) + floor;
            }
        }
    }

    /// Makes them the moments of other inputs. `map` turns the [`LANES`] old ones that start at some
    /// column into as many new ones, linearly.
    pub fn transform(&mut self, team: &Team, map: impl Fn(usize, &mut Lanes) + Sync) {
        assert!(self.span > 1 && self.cols.is_multiple_of(LANES));
        let span = self.span;
        team.for_each_chunk(&mut self.sums, LANES * span, |index, sums, _| {
            let own = index * LANES;
            for (part, other) in (own / span * span..=own).step_by(LANES).enumerate() {
                for row in sums.chunks_exact_mut(span) {
                    map(other, &mut row.as_chunks_mut().0[part]);
                }
                for place in part * LANES..(part + 1) * LANES {
                    let mut column = std::array::from_fn(|row| sums[row * span + place]);
                    map(own, &mut column);
                    sums[place..].iter_mut().step_by(span).zip(column).for_each(|(a, b)| *a = b);
                }
            }
        });
    }

    pub fn add(&mut self, isa: Isa, rows: &[f32], team: &Team) {
        /// Rows whose part stays in the L1 cache.
        const TOKENS: usize = 32;
        let width = self.padded_cols();
        if self.span > 1 {
            return rows.chunks(TOKENS * width).for_each(|rows| self.add_products(isa, rows, team));
        }
        let mut squares = vec![0.0; self.cols];
        for row in rows.chunks_exact(width) {
            squares.iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x);
        }
        isa.add(&mut self.sums, &squares);
    }

    fn add_products(&mut self, isa: Isa, rows: &[f32], team: &Team) {
        let (span, width) = (self.span, self.padded_cols());
        team.for_each_chunk(&mut self.sums, LANES * span, |index, sums, _| {
            let (own, first) = (index * LANES, index * LANES / span * span);
            isa.vectorized(
                #[inline(always)]
                || {
                    for part in 0..=(own - first) / LANES {
                        for (col, sums) in (own..).zip(sums.chunks_exact_mut(span)) {
                            let terms = rows
                                .chunks_exact(width)
                                .map(|row| (row[col], &row[first..].as_chunks().0[part]));
                            add_terms(&mut sums.as_chunks_mut().0[part], terms);
                        }
                    }
                },
            );
        });
    }
}

/// Adds multiples of some vectors, with the sums in registers.
#[inline(always)]
pub fn add_terms<'a>(sums: &mut Lanes, terms: impl Iterator<Item = (f32, &'a Lanes)>) {
    let mut held = *sums;
    for (factor, lanes) in terms {
        for lane in 0..LANES {
            held[lane] += factor * lanes[lane];
        }
    }
    *sums = held;
}
