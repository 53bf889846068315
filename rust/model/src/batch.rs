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
    /// Whether it branches off the nearest earlier span that is no fork. Its first page then
    /// starts as a copy of that span's, as this step leaves it.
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

/// Consecutive rows that are cached in one page.
pub struct PageWrite {
    pub page: PageId,
    pub first_row: usize,
    pub positions: Range<usize>,
    /// For a fork, the page that has the earlier positions.
    pub source: Option<PageId>,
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

    /// What the forks, or else the other spans, write to the pages of one cache group, in the order
    /// of the pages' ids.
    pub fn page_writes(&self, cache_group: usize, of_forks: bool) -> Vec<PageWrite> {
        let (mut writes, mut trunk) = (Vec::new(), None);
        for (first_row, span) in &self.spans {
            if !span.is_fork {
                trunk = Some(span);
            }
            if span.is_fork != of_forks {
                continue;
            }
            writes.extend(span.page_runs().map(|positions| {
                let index = positions.start / PAGE_TOKENS;
                let inherits = span.is_fork && !positions.start.is_multiple_of(PAGE_TOKENS);
                PageWrite {
                    page: span.page(cache_group, index),
                    first_row: first_row + positions.start - span.position,
                    source: trunk.filter(|_| inherits).map(|trunk| trunk.page(cache_group, index)),
                    positions,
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
