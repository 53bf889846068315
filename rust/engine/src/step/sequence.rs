//! A request as the scheduler sees it: tokens, how far they are computed, and their pages.

use super::evaluation::Evaluation;
use super::generation::Generation;
use crate::Error;
use crate::backend::Span;
use crate::cache::{Fork, PageTable};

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
    /// Other tokens to put after the first `trunk`, once the present ones are computed. Last first.
    branches: Vec<Vec<u32>>,
    trunk: usize,
    /// The branches that the current step computes beside the present one.
    pub forks: Vec<Fork>,
    /// Leading tokens that give no output, so that the prefix cache may supply them.
    skipped: usize,
    /// Whether it can go on only once the exact head is ready.
    pub needs_exact_head: bool,
    pub table: PageTable,
    pub job: Job,
}

impl Sequence {
    pub fn new(tokens: Vec<u32>, table: PageTable, job: Job) -> Self {
        let branches = Vec::new();
        Self {
            ticket: 0,
            tokens,
            computed: 0,
            furthest: 0,
            rows: 0,
            drafted: 0,
            branches,
            trunk: 0,
            forks: Vec::new(),
            skipped: 0,
            needs_exact_head: matches!(job, Job::Evaluate(_)),
            table,
            job,
        }
    }

    /// Has an evaluation pass over the outputs of its first `count` tokens.
    pub fn skip_outputs(&mut self, count: usize) {
        (self.skipped, self.furthest) = (count, count);
    }

    /// The prefix cache may supply all but the last of this many tokens.
    pub fn reusable_len(&self) -> usize {
        match self.job {
            Job::Generate(_) => self.tokens.len(),
            Job::Evaluate(_) => self.skipped + 1,
        }
    }

    /// Has the tokens go on in each of these ways, whose outputs come one branch after the other.
    pub fn branch(&mut self, branches: Vec<Vec<u32>>) {
        self.trunk = self.tokens.len();
        self.branches = branches.into_iter().rev().collect();
        self.tokens.extend(self.branches.pop().unwrap_or_default());
        if self.has_branches() {
            self.table.states.return_to(self.trunk);
        }
    }

    /// Has the current step also compute the next branches, for as long as `fork` finds room for
    /// them after the trunk.
    pub fn fork(&mut self, mut fork: impl FnMut(&PageTable, usize, &[u32]) -> Option<Fork>) {
        if !self.reaches_end() {
            return;
        }
        while let Some(branch) = self.branches.last()
            && let Some(fork) = fork(&self.table, self.trunk, branch)
        {
            self.branches.pop();
            self.forks.push(fork);
        }
    }

    pub fn has_branches(&self) -> bool {
        !self.branches.is_empty()
    }

    /// Goes back to the trunk. The next branch writes over the last one's keys and values.
    pub fn take_next_branch(&mut self) {
        if let Some(branch) = self.branches.pop() {
            self.tokens.splice(self.trunk.., branch);
            (self.computed, self.furthest) = (self.trunk, self.trunk);
        }
    }

    /// Leading tokens that are computed for good.
    pub fn settled(&self) -> usize {
        if self.has_branches() { self.computed.min(self.trunk) } else { self.computed }
    }

    /// The most tokens that can be computed but not settled. No window lets go of their pages.
    pub fn unsettled(&self) -> usize {
        if self.has_branches() { self.max_len() - self.trunk } else { 0 }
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
            Job::Evaluate(_) => {
                let lengths = self.branches.iter().map(|branch| self.trunk + branch.len());
                lengths.fold(self.tokens.len(), usize::max)
            }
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
        self.own_outputs() + self.forked_rows()
    }

    pub fn forked_rows(&self) -> usize {
        self.forks.iter().map(|fork| fork.tokens.len()).sum()
    }

    fn own_outputs(&self) -> usize {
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

    pub fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        let own = Span {
            tokens: &self.tokens[self.computed..][..self.rows],
            position: self.computed,
            pages: self.table.pages(),
            state: self.table.states.own(),
            outputs: self.own_outputs(),
            drafted: self.drafted,
            is_fork: false,
        };
        [own].into_iter().chain(self.forks.iter().map(Fork::span))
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
