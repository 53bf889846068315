//! Buffers with a row for each token of a step. They grow to the largest step and stay.

use std::ops::{Index, IndexMut, Range};

use citric_kernels::Floats;
use citric_pool::Team;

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

    pub fn as_slice(&self) -> &[f32] {
        &self.values
    }

    pub fn values(&mut self) -> &mut [f32] {
        &mut self.values
    }

    pub fn all(&self) -> Selection<'_> {
        Selection { rows: self, indices: None }
    }

    /// The rows at `indices`, in that order. Nothing is copied.
    pub fn gather<'a>(&'a self, indices: &'a [usize]) -> Selection<'a> {
        Selection { rows: self, indices: Some(indices) }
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

/// All of some [`Rows`], or chosen ones.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    rows: &'a Rows,
    indices: Option<&'a [usize]>,
}

impl<'a> Selection<'a> {
    /// Some of all rows.
    pub fn gather(self, indices: &'a [usize]) -> Self {
        assert!(self.indices.is_none());
        self.rows.gather(indices)
    }

    pub fn len(&self) -> usize {
        self.indices.map_or(self.rows.len(), <[_]>::len)
    }

    pub fn width(&self) -> usize {
        self.rows.width
    }
}

impl Index<usize> for Selection<'_> {
    type Output = [f32];

    fn index(&self, row: usize) -> &[f32] {
        &self.rows[self.indices.map_or(row, |indices| indices[row])]
    }
}
