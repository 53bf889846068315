//! Handing each item of a phase its own part of an output, so that callers need no `unsafe`.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use crate::Team;
use crate::sync::Padded;

/// The start of a slice whose parts go to different threads.
struct Base<T>(*mut T);

// SAFETY: threads reach only disjoint parts through it, which amounts to sending them `&mut T`.
unsafe impl<T: Send> Sync for Base<T> {}

impl<T> Base<T> {
    /// # Safety
    /// `range` lies within the slice, the slice outlives `'a`, and nothing else reads or writes
    /// that range during `'a`.
    unsafe fn part<'a>(&self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: the caller's duty.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(range.start), range.len()) }
    }
}

/// Sole access to a rectangle of a row-major grid.
pub struct Tile<'a, T> {
    base: &'a Base<T>,
    width: usize,
    rows: Range<usize>,
    cols: Range<usize>,
    owns: PhantomData<&'a mut T>,
}

impl<T> Tile<'_, T> {
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn cols(&self) -> Range<usize> {
        self.cols.clone()
    }

    /// This tile's columns of a row of the grid.
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        let start = row * self.width;
        // SAFETY: the range lies in this tile, tiles are disjoint, and `self` stays borrowed.
        unsafe { self.base.part(start + self.cols.start..start + self.cols.end) }
    }
}

impl Team<'_> {
    /// Calls `job(index, chunk, worker)` for each chunk of `len` values. The last may be shorter.
    pub fn for_each_chunk<T: Send>(
        &self,
        values: &mut [T],
        len: usize,
        job: impl Fn(usize, &mut [T], usize) + Sync,
    ) {
        let (total, base) = (values.len(), Base(values.as_mut_ptr()));
        self.for_each(total.div_ceil(len), |item, worker| {
            // SAFETY: each item runs once, and chunks are disjoint parts of `values`.
            job(item, unsafe { base.part(item * len..total.min((item + 1) * len)) }, worker);
        });
    }

    /// Calls `job(index, value, worker)` for each value.
    pub fn for_each_mut<T: Send>(
        &self,
        values: &mut [T],
        job: impl Fn(usize, &mut T, usize) + Sync,
    ) {
        self.for_each_chunk(values, 1, |item, value, worker| job(item, &mut value[0], worker));
    }

    /// Collects `job(item)` for each item below `items`, in order.
    pub fn map<T: Send>(&self, items: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let mut results: Vec<Option<T>> = (0..items).map(|_| None).collect();
        self.for_each_mut(&mut results, |item, result, _| *result = Some(job(item)));
        results.into_iter().flatten().collect()
    }

    /// Cuts a grid, `width` wide, into tiles of `[rows, cols]`, and calls `job(tile, worker)` for
    /// each. A worker moves along the rows of the grid.
    pub fn for_each_tile<T: Send>(
        &self,
        grid: &mut [T],
        width: usize,
        [rows, cols]: [usize; 2],
        job: impl Fn(Tile<T>, usize) + Sync,
    ) {
        let (height, across) = (grid.len() / width, width.div_ceil(cols));
        let base = Base(grid.as_mut_ptr());
        self.for_each(height.div_ceil(rows) * across, |item, worker| {
            let (top, left) = (item / across * rows, item % across * cols);
            let (rows, cols) = (top..height.min(top + rows), left..width.min(left + cols));
            job(Tile { base: &base, width, rows, cols, owns: PhantomData }, worker);
        });
    }

    /// As [`Self::for_each_tile`], for bands of rows of any heights, which must rise and not
    /// overlap. It calls `job(band, tile, worker)`.
    pub fn for_each_band_tile<T: Send>(
        &self,
        grid: &mut [T],
        width: usize,
        (bands, cols): (&[Range<usize>], usize),
        job: impl Fn(usize, Tile<T>, usize) + Sync,
    ) {
        let edges = bands.iter().flat_map(|band| [band.start, band.end]);
        assert!(edges.chain([grid.len() / width]).is_sorted());
        let (across, base) = (width.div_ceil(cols), Base(grid.as_mut_ptr()));
        self.for_each(bands.len() * across, |item, worker| {
            let (band, left) = (item / across, item % across * cols);
            let (rows, cols) = (bands[band].clone(), left..width.min(left + cols));
            job(band, Tile { base: &base, width, rows, cols, owns: PhantomData }, worker);
        });
    }
}

/// Scratch space, one for each worker.
pub struct PerWorker<T>(Vec<Padded<Mutex<T>>>);

impl<T> PerWorker<T> {
    pub fn new(threads: usize, make: impl Fn() -> T) -> Self {
        Self((0..threads).map(|_| Padded(Mutex::new(make()))).collect())
    }

    /// The lock is never contended. What a panic left behind is only stale scratch.
    pub fn get(&self, worker: usize) -> MutexGuard<'_, T> {
        self.0[worker].0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}
