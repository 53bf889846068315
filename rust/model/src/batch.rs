//! The rows of a step, and where each sits in its sequence.

use std::ops::Range;

use crate::PAGE_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageId(pub u32);

/// Consecutive tokens of one sequence: a chunk of a prompt, or a next token and its drafts.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub tokens: &'a [u32],
    /// Of the first token.
    pub position: usize,
    /// `[group][position / PAGE_TOKENS]`. `None` only where no token of the span can see. No other
    /// span of the step may use the pages that this one writes.
    pub pages: &'a [Vec<Option<PageId>>],
    /// The sequence's recurrent state, if the model has any. Unless `position` is 0, it is as the
    /// sequence's last span left it.
    pub state: Option<PageId>,
    /// How many of the last tokens need logits.
    pub outputs: usize,
    /// How many of them are a draft. The sequence's next span may start at any of those, at the
    /// token before them, or after them. A recurrent state allows fewer than
    /// [`MAX_PENDING`](crate::MAX_PENDING).
    pub drafted: usize,
    /// Whether it branches off the nearest earlier span that is no fork. That span must have the
    /// positions that come before this one's in its first page, and writes them there too.
    pub is_fork: bool,
}

impl Span<'_> {
    pub(crate) fn page(&self, group: usize, index: usize) -> PageId {
        self.pages[group][index].expect("a page that the span can see is present")
    }

    /// The span's positions, cut where pages end.
    fn page_runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (start, end) = (self.position, self.position + self.tokens.len());
        let pages = start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS);
        pages.map(move |page| start.max(page * PAGE_TOKENS)..end.min((page + 1) * PAGE_TOKENS))
    }
}

/// The memory for a sequence that runs outside an engine.
pub struct Pages {
    pub by_group: Vec<Vec<Option<PageId>>>,
    pub state: Option<PageId>,
}

impl Pages {
    pub fn span<'a>(&'a self, tokens: &'a [u32], position: usize, outputs: usize) -> Span<'a> {
        let (pages, state) = (&self.by_group, self.state);
        Span { tokens, position, pages, state, outputs, drafted: 0, is_fork: false }
    }
}

/// Spans, laid end to end as rows.
pub struct Batch<'a> {
    /// Each with its first row.
    pub spans: Vec<(usize, Span<'a>)>,
    /// One for each row.
    pub tokens: Vec<Token>,
}

/// Rows that are cached at consecutive positions of one page.
pub struct PageWrite {
    pub page: PageId,
    pub first_position: usize,
    /// The rows of the span that a fork branches off.
    inherited: Range<usize>,
    own: Range<usize>,
}

impl PageWrite {
    pub fn rows(&self) -> impl Iterator<Item = usize> + use<> {
        self.inherited.clone().chain(self.own.clone())
    }
}

pub struct Token {
    pub id: u32,
    pub position: usize,
}

impl<'a> Batch<'a> {
    pub fn new(spans: impl IntoIterator<Item = Span<'a>>) -> Self {
        let mut batch = Self { spans: Vec::new(), tokens: Vec::new() };
        for span in spans.into_iter().filter(|span| !span.tokens.is_empty()) {
            batch.spans.push((batch.len(), span));
            let tokens = span.tokens.iter().zip(span.position..);
            batch.tokens.extend(tokens.map(|(&id, position)| Token { id, position }));
        }
        batch
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// The span that a row belongs to, and that span's first row.
    pub fn span_of(&self, row: usize) -> &(usize, Span<'a>) {
        &self.spans[self.spans.partition_point(|&(first, _)| first <= row) - 1]
    }

    /// What the rows write to the pages of one cache group, in the order of the pages' ids.
    pub fn page_writes(&self, cache_group: usize) -> Vec<PageWrite> {
        let mut writes = Vec::new();
        // The first row and the first position of the latest span that is no fork.
        let mut trunk = (0, 0);
        for (first_row, span) in &self.spans {
            let own = (*first_row, span.position);
            if !span.is_fork {
                trunk = own;
            }
            let rows = |(row, position): (usize, usize), positions: Range<usize>| {
                row + positions.start - position..row + positions.end - position
            };
            writes.extend(span.page_runs().map(|positions| {
                let inherited = if span.is_fork { positions.start % PAGE_TOKENS } else { 0 };
                let first_position = positions.start - inherited;
                PageWrite {
                    page: span.page(cache_group, first_position / PAGE_TOKENS),
                    first_position,
                    inherited: rows(trunk, first_position..positions.start),
                    own: rows(own, positions),
                }
            }));
        }
        writes.sort_unstable_by_key(|write| write.page);
        writes
    }

    /// Drops the rows that need no logits, and returns where the others were.
    pub fn keep_outputs(&mut self) -> Vec<Range<usize>> {
        let mut kept = Vec::new();
        *self = Self::new(self.spans.iter().map(|&(first, span)| {
            let skipped = span.tokens.len() - span.outputs;
            kept.push(first + skipped..first + span.tokens.len());
            Span { tokens: &span.tokens[skipped..], position: span.position + skipped, ..span }
        }));
        kept
    }
}
