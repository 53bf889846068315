//! How a step's attention is cut into tasks for the team.
//!
//! A task takes one tile of queries through one KV head, over all that the tile sees or over some
//! *splits* of it, which are segments. It leaves a running softmax, or *state*, for each query and split.

use std::ops::Range;

use citric_checkpoint::LayerConfig;
use citric_kernels::attention::{PAGE_TOKENS, SEGMENT_TOKENS, visible};

use crate::batch::{Batch, Span};

/// Queries that go through a KV head together. Their scores for a segment fit the L1 cache.
const TILE_QUERIES: usize = 48;

/// A step with fewer tiles than this for each worker splits their positions too.
const TILES_PER_WORKER: usize = 8;

/// Consecutive tokens of a span, whose queries go through each KV head together.
pub struct Tile<'a> {
    pub span: &'a Span<'a>,
    pub rows: Range<usize>,
    /// Of the first token.
    pub position: usize,
    /// Into how many parts `seen` is cut: one, or one for each segment.
    pub splits: usize,
    /// How many of them a task takes. A longer run of the cache is read faster.
    task_splits: usize,
    /// The positions that any of its tokens sees.
    seen: Range<usize>,
    /// Where its states start. They lie as `[kv head][split][token][head of the group]`.
    first_state: usize,
}

impl Tile<'_> {
    /// The splits of each task of a KV head.
    pub fn tasks(&self) -> impl Iterator<Item = Range<usize>> {
        let firsts = (0..self.splits).step_by(self.task_splits);
        firsts.map(|first| first..self.splits.min(first + self.task_splits))
    }

    pub fn positions(&self, splits: &Range<usize>) -> Range<usize> {
        if self.splits == 1 {
            return self.seen.clone();
        }
        let edge = |split: usize| (self.seen.start / SEGMENT_TOKENS + split) * SEGMENT_TOKENS;
        self.seen.start.max(edge(splits.start))..self.seen.end.min(edge(splits.end))
    }

    /// The index of a query's state over one split, where `group` heads share each KV head.
    pub fn state(&self, row: usize, head: usize, split: usize, group: usize) -> usize {
        let task = head / group * self.splits + split;
        let token = task * self.rows.len() + row - self.rows.start;
        self.first_state + token * group + head % group
    }
}

/// Cuts a batch into tiles, and counts their states.
pub fn cut<'a>(batch: &'a Batch, layer: &LayerConfig, threads: usize) -> (Vec<Tile<'a>>, usize) {
    let most = (TILE_QUERIES / (layer.heads / layer.kv_heads)).max(1);
    let count: usize = batch.spans.iter().map(|(_, span)| span.tokens.len().div_ceil(most)).sum();
    let tasks_wanted = (TILES_PER_WORKER * threads).div_ceil(count.max(1) * layer.kv_heads);
    let are_few = threads > 1 && tasks_wanted > 1;
    let (mut tiles, mut states) = (Vec::with_capacity(count), 0);
    for (first_row, span) in &batch.spans {
        for skipped in (0..span.tokens.len()).step_by(most) {
            let position = span.position + skipped;
            let tokens = most.min(span.tokens.len() - skipped);
            let seen = visible(position..position + tokens, layer.window);
            // Prompts are left whole: a state for each of their segments would take much memory.
            let splits = match are_few && span.tokens.len() <= PAGE_TOKENS {
                true => seen.end.div_ceil(SEGMENT_TOKENS) - seen.start / SEGMENT_TOKENS,
                false => 1,
            };
            let rows = first_row + skipped..first_row + skipped + tokens;
            let task_splits = splits.div_ceil(tasks_wanted);
            tiles.push(Tile {
                span,
                rows,
                position,
                splits,
                task_splits,
                seen,
                first_state: states,
            });
            states += splits * tokens * layer.heads;
        }
    }
    (tiles, states)
}
