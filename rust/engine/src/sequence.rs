//! A request as the scheduler sees it: tokens, how far they are computed, and their pages.

use crate::Error;
use crate::backend::Span;
use crate::cache::PageTable;
use crate::evaluation::Evaluation;
use crate::generation::Generation;

pub(crate) enum Job {
    Generate(Box<Generation>),
    Evaluate(Box<dyn Evaluation>),
}

pub(crate) struct Sequence {
    /// Rises with the time of arrival. The lower ticket has the right of way.
    pub ticket: u64,
    /// Prompt and output, and during a step the draft.
    pub tokens: Vec<u32>,
    /// Leading tokens whose keys and values are in the cache.
    pub computed: usize,
    /// How far it had come before it was preempted. Those outputs have been read already.
    pub furthest: usize,
    /// Tokens that the current step computes.
    pub rows: usize,
    /// How many of those rows are a draft.
    pub drafted: usize,
    pub table: PageTable,
    pub job: Job,
}

impl Sequence {
    pub fn new(tokens: Vec<u32>, table: PageTable, job: Job) -> Self {
        Self { ticket: 0, tokens, computed: 0, furthest: 0, rows: 0, drafted: 0, table, job }
    }

    /// Tokens that are known but not computed.
    pub fn backlog(&self) -> usize {
        self.tokens.len() - self.drafted - self.computed
    }

    pub fn is_decoding(&self) -> bool {
        matches!(self.job, Job::Generate(_)) && self.backlog() == 1
    }

    /// The most tokens that it can come to have.
    pub fn max_len(&self) -> usize {
        match &self.job {
            Job::Generate(generation) => generation.max_len,
            Job::Evaluate(_) => self.tokens.len(),
        }
    }

    /// Cuts the draft to `length` tokens.
    pub fn shorten_draft(&mut self, length: usize) {
        let cut = self.drafted.saturating_sub(length);
        self.tokens.truncate(self.tokens.len() - cut);
        self.drafted -= cut;
        self.rows -= cut;
    }

    /// The rows of the current step that go through the head.
    pub fn outputs(&self) -> usize {
        match self.job {
            Job::Evaluate(_) => {
                (self.computed + self.rows).saturating_sub(self.furthest).min(self.rows)
            }
            Job::Generate(_) if self.reaches_end() => 1 + self.drafted,
            Job::Generate(_) => 0,
        }
    }

    /// Whether the current step computes the last token.
    pub fn reaches_end(&self) -> bool {
        self.computed + self.rows == self.tokens.len()
    }

    pub fn span(&self) -> Span<'_> {
        Span {
            tokens: &self.tokens[self.computed..][..self.rows],
            position: self.computed,
            pages: self.table.pages(),
            outputs: self.outputs(),
        }
    }

    pub fn fail(&mut self, error: Error) {
        match &mut self.job {
            Job::Generate(generation) => generation.reply.fail(error),
            Job::Evaluate(evaluation) => evaluation.fail(error),
        }
    }

    /// Finished, failed or cancelled.
    pub fn has_ended(&self) -> bool {
        match &self.job {
            Job::Generate(generation) => generation.reply.has_ended(),
            Job::Evaluate(evaluation) => evaluation.has_ended(),
        }
    }
}
