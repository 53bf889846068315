//! One step: plan, draft, run the model, choose tokens, record.

use std::ops::Range;
use std::time::{Duration, Instant};

use citric_pool::{Phase, Team};

use super::evaluation::Chunk;
use super::scheduler::Scheduler;
use super::sequence::{Job, Sequence};
use crate::backend::{Backend, Shape, Span};
use crate::draft::{Advance, CostModel, Drafter};
use crate::head::{self, Row};
use crate::{Error, Speculate};

/// The phase of the profile for the part of a step that the model does not account for.
const OWN_PHASE: &str = "scheduling, drafting, sampling";

pub(crate) struct Stepper {
    pub backend: Box<dyn Backend>,
    pub scheduler: Scheduler,
    shape: Shape,
    drafter: Box<dyn Drafter>,
    costs: CostModel,
    /// How long the latest step took.
    latest: Duration,
    /// Time spent in steps, while profiling.
    profiled: Option<Duration>,
    /// The phases of each step, while they are being recorded.
    pub recorded: Option<Vec<Vec<Phase>>>,
}

impl Stepper {
    pub fn new(backend: Box<dyn Backend>, scheduler: Scheduler, drafter: Box<dyn Drafter>) -> Self {
        let shape = backend.shape();
        Self {
            costs: CostModel::new(shape.experts),
            shape,
            backend,
            scheduler,
            drafter,
            latest: Duration::ZERO,
            profiled: None,
            recorded: None,
        }
    }

    pub fn step(&mut self, team: &Team) {
        let Some(mut steps) = self.recorded.take() else { return self.run_step(team) };
        steps.push(team.record(|| self.run_step(team)));
        self.recorded = Some(steps);
    }

    fn run_step(&mut self, team: &Team) {
        self.retire();
        self.prepare_exact_head(team);
        let began = Instant::now();
        self.scheduler.plan(&mut *self.backend);
        self.draft(team);
        let drafting = began.elapsed();

        let mut batch: Vec<_> = self.scheduler.running.iter_mut().filter(|s| s.rows > 0).collect();
        if batch.is_empty() {
            return;
        }
        for sequence in &mut batch {
            if let Job::Generate(generation) = &mut sequence.job {
                generation.start(sequence.computed, began);
            }
        }
        let only_decodes = batch.iter().all(|sequence| sequence.is_decoding());
        let (streams, rows) = (batch.len(), batch.iter().map(|sequence| sequence.rows).sum());

        let spans: Vec<Span> = batch.iter().flat_map(|sequence| sequence.spans()).collect();
        let ranges = Vec::from_iter(batch.iter().map(|it| it.computed..it.computed + it.rows));
        if let Err(error) = self.backend.forward(team, &spans) {
            return self.abort(&error);
        }
        constrain(team, &mut batch);
        read_outputs(&mut *self.backend, team, &self.shape, &mut *self.drafter, &mut batch);
        self.drafter.follow(&mut *self.backend, team, &advances(&batch, ranges));
        self.scheduler.commit(&mut *self.backend);

        let elapsed = began.elapsed();
        self.latest = elapsed;
        if only_decodes {
            self.costs.observe(streams, rows, (elapsed - drafting).as_secs_f32());
        } else {
            self.costs.interrupt();
        }
        if let Some(total) = &mut self.profiled {
            *total += elapsed;
        }
    }

    pub fn retire(&mut self) {
        for ticket in self.scheduler.retire(&mut *self.backend) {
            self.drafter.forget(ticket);
        }
    }

    pub fn abort(&mut self, error: &Error) {
        for ticket in self.scheduler.abort(&mut *self.backend, error) {
            self.drafter.forget(ticket);
        }
    }

    pub fn set_profiling(&mut self, enabled: bool) {
        self.backend.set_profiling(enabled);
        self.profiled = enabled.then(|| self.profiled.unwrap_or_default());
    }

    pub fn take_profile(&mut self) -> Vec<(&'static str, Duration)> {
        let mut phases = self.backend.take_profile();
        if let Some(total) = self.profiled.as_mut().map(std::mem::take) {
            let in_model = phases.iter().map(|(_, time)| time).sum();
            phases.push((OWN_PHASE, total.saturating_sub(in_model)));
        }
        phases
    }

    /// While a sequence waits for the exact head, lays out a part of it before each step. That adds
    /// about a quarter to the other sequences' steps, where all at once it would stop them.
    fn prepare_exact_head(&mut self, team: &Team) {
        let (began, running) = (Instant::now(), &mut self.scheduler.running);
        while !self.backend.exact_head_is_ready() && running.iter().any(|it| it.needs_exact_head) {
            if let Err(error) = self.backend.prepare_exact_head(team) {
                let waiting = running.iter_mut().filter(|sequence| sequence.needs_exact_head);
                return waiting.for_each(|sequence| sequence.fail(error.clone()));
            }
            if began.elapsed() >= self.latest / 4 {
                return;
            }
        }
    }

    /// Extends the streams by their drafts. The automatic ones compete for the rows that pay.
    fn draft(&mut self, team: &Team) {
        let running = &mut self.scheduler.running;
        let is_stream = |sequence: &Sequence| sequence.rows == 1 && sequence.is_decoding();
        let streams = running.iter().filter(|sequence| is_stream(sequence)).count();
        let mut rows = running.iter().map(|sequence| sequence.rows).sum();
        let floor = self.costs.floor(streams, rows);

        let (mut indices, mut wanted) = (Vec::new(), Vec::new());
        for (index, sequence) in running.iter_mut().enumerate().filter(|(_, s)| is_stream(s)) {
            if let Job::Generate(generation) = &sequence.job
                && let Some(draft) = generation.wanted_draft(
                    sequence.ticket,
                    &mut sequence.tokens,
                    sequence.table.pages(),
                    floor,
                )
            {
                indices.push(index);
                wanted.push(draft);
            }
        }
        let seconds = self.costs.seconds(streams);
        let drafts = self.drafter.propose(&mut *self.backend, team, &mut wanted, seconds);

        // The chance of each automatically drafted token, and the index of its sequence.
        let mut bids = Vec::new();
        for (index, mut chances) in indices.into_iter().zip(drafts) {
            let sequence = &mut running[index];
            let Job::Generate(generation) = &mut sequence.job else { continue };
            let known = sequence.tokens.len() - chances.len();
            chances.truncate(generation.allowed_length(&sequence.tokens[known..]));
            sequence.tokens.truncate(known + chances.len());
            sequence.drafted = chances.len();
            sequence.rows += chances.len();
            match generation.params.speculate {
                Speculate::Auto => bids.extend(chances.into_iter().map(|chance| (chance, index))),
                Speculate::Fixed(_) => rows += chances.len(),
            }
        }
        // Chances fall along a draft, so the losing bids are the tails.
        bids.sort_by(|a, b| b.0.total_cmp(&a.0));
        let winners = self.costs.worthwhile(streams, rows, bids.iter().map(|bid| bid.0));
        for &(_, index) in &bids[winners..] {
            let sequence = &mut running[index];
            sequence.shorten_draft(sequence.drafted - 1);
        }
        self.scheduler.reserve_rows(&mut *self.backend);
    }
}

/// What stands of a step, in which each sequence of `batch` had one of the `ranges` of positions.
fn advances<'a>(batch: &'a [&mut Sequence], ranges: Vec<Range<usize>>) -> Vec<Advance<'a>> {
    let (mut advances, mut row) = (Vec::new(), 0);
    for (sequence, range) in batch.iter().zip(ranges) {
        let end = range.end.min(sequence.computed).min(sequence.tokens.len() - 1);
        if end > range.start {
            advances.push(Advance {
                ticket: sequence.ticket,
                pages: sequence.table.pages(),
                row,
                position: range.start,
                next_tokens: &sequence.tokens[range.start + 1..=end],
            });
        }
        row += range.len() + sequence.forked_rows();
    }
    advances
}

/// Works out which tokens each constrained row may choose.
fn constrain(team: &Team, batch: &mut [&mut Sequence]) {
    let mut work = Vec::new();
    for sequence in batch.iter_mut().filter(|sequence| sequence.reaches_end()) {
        if let Job::Generate(generation) = &mut sequence.job
            && generation.is_constrained()
        {
            work.push((generation, &sequence.tokens[sequence.tokens.len() - sequence.drafted..]));
        }
    }
    team.for_each_mut(&mut work, |_, (generation, draft), _| generation.constrain(draft));
}

/// Hands each sequence of a step its outputs, and moves it on.
fn read_outputs(
    backend: &mut dyn Backend,
    team: &Team,
    shape: &Shape,
    drafter: &mut dyn Drafter,
    batch: &mut [&mut Sequence],
) {
    // All the rows go through the head together, since its weights are read once for all.
    let (mut rows, mut first) = (Vec::new(), 0);
    for sequence in &*batch {
        if let Job::Generate(generation) = &sequence.job {
            let known = sequence.tokens.len() - sequence.drafted;
            rows.extend((0..sequence.outputs()).map(|row| Row {
                output: first + row,
                sampler: generation.sampler(&sequence.tokens[..known + row], row),
                follows: (row > 0).then(|| sequence.tokens[known + row - 1]),
            }));
        }
        first += sequence.outputs();
    }
    let mut choices = head::choose(backend, team, shape, &rows).into_iter();

    let mut first = 0;
    for sequence in batch {
        let (outputs, reaches_end) = (sequence.outputs(), sequence.reaches_end());
        let is_last = reaches_end && !sequence.has_branches();
        let mut gained = sequence.rows - sequence.drafted;
        match &mut sequence.job {
            Job::Generate(generation) if reaches_end => {
                let own = choices.by_ref().take(outputs).collect();
                let accepted =
                    generation.accept(drafter, sequence.ticket, &mut sequence.tokens, own);
                // The row of a postponed token is computed again.
                gained = gained + accepted.drafted - usize::from(accepted.is_postponed);
                sequence.needs_exact_head = accepted.is_postponed;
            }
            Job::Generate(_) => {}
            Job::Evaluate(evaluation) => {
                let chunk = Chunk {
                    shape,
                    outputs: first..first + outputs,
                    position: sequence.computed.max(sequence.furthest),
                };
                evaluation.read(backend, team, chunk, is_last);
            }
        }
        sequence.computed += gained;
        if reaches_end {
            sequence.take_next_branch();
        }
        first += outputs;
    }
}
