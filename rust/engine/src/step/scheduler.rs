//! Decides which rows each step computes. It deals in counts and page ids, never in tensors.
//!
//! Memory goes by age. A request starts when its known tokens fit, and nothing younger takes
//! memory while it waits for some. When a running request cannot grow, the youngest gives its
//! pages up and queues again. The oldest fits alone, or it would have been refused, so it always
//! advances: there is no deadlock and no starvation.

use std::collections::VecDeque;

use serde::Serialize;

use super::sequence::Sequence;
use crate::Error;
use crate::backend::{Backend, PAGE_TOKENS};
use crate::cache::{Hit, KvCache};

/// A step with this many streams is bound by arithmetic; more would only slow each of them.
const MAX_RUNNING: usize = 64;

/// While streams are decoding, prompts get this fraction of a step, so the streams keep flowing.
const BUSY_SHARE: usize = 4;

/// The queues and the KV cache between two steps.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Usage {
    pub running: usize,
    pub waiting: usize,
    /// Held by running requests and by the prefix cache.
    pub kv_bytes: usize,
    /// The part that only the prefix cache holds.
    pub kv_cached_bytes: usize,
    pub kv_peak_bytes: usize,
    pub steps: u64,
    pub preemptions: u64,
}

pub(crate) struct Scheduler {
    /// Both queues are in the order of their tickets.
    pub running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    pub cache: KvCache,
    step_tokens: usize,
    tickets: u64,
    steps: u64,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(cache: KvCache, step_tokens: usize) -> Self {
        Self {
            running: Vec::new(),
            waiting: VecDeque::new(),
            cache,
            step_tokens,
            tickets: 0,
            steps: 0,
            preemptions: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn usage(&self) -> Usage {
        Usage {
            running: self.running.len(),
            waiting: self.waiting.len(),
            kv_bytes: self.cache.bytes(),
            kv_cached_bytes: self.cache.idle_bytes(),
            kv_peak_bytes: self.cache.peak_bytes(),
            steps: self.steps,
            preemptions: self.preemptions,
        }
    }

    pub fn enqueue(&mut self, mut sequence: Sequence) {
        self.tickets += 1;
        sequence.ticket = self.tickets;
        self.waiting.push_back(sequence);
    }

    /// Frees the sequences that have finished, failed or been cancelled, and returns their tickets.
    pub fn retire(&mut self, backend: &mut dyn Backend) -> Vec<u64> {
        let mut tickets = Vec::new();
        self.waiting.retain(|sequence| {
            let has_ended = sequence.has_ended();
            tickets.extend(has_ended.then_some(sequence.ticket));
            !has_ended
        });
        for mut sequence in self.running.extract_if(.., |sequence| sequence.has_ended()) {
            self.cache.release(backend, &mut sequence.table);
            tickets.push(sequence.ticket);
        }
        tickets
    }

    /// Sets the `rows` of each running sequence, and gives it the pages for them.
    pub fn plan(&mut self, backend: &mut dyn Backend) {
        self.admit(backend);
        self.reserve_next_tokens(backend);
        self.allot_rows(backend.exact_head_is_ready());
        self.reserve_rows(backend);
        self.fork_branches(backend);
    }

    /// Lets branches run side by side, in up to `step_tokens` further rows.
    fn fork_branches(&mut self, backend: &mut dyn Backend) {
        let mut left = self.step_tokens;
        for sequence in self.running.iter_mut().filter(|sequence| sequence.has_branches()) {
            sequence.fork(|table, position, tokens| {
                left = left.checked_sub(tokens.len())?;
                self.cache.fork(backend, table, position, tokens)
            });
        }
    }

    /// Gives pages to the planned rows, and drops the rows for which there are none, and those
    /// past a position at which a recurrent state is to be copied.
    pub fn reserve_rows(&mut self, backend: &mut dyn Backend) {
        for sequence in self.running.iter_mut().filter(|sequence| sequence.rows > 0) {
            let stop = sequence.table.states.next_stop(sequence.computed);
            let end = stop.min(sequence.computed + sequence.rows);
            let reached = self.cache.reserve(backend, &mut sequence.table, end);
            let rows = reached.map(|end| end - sequence.computed).unwrap_or_else(|error| {
                sequence.fail(error);
                0
            });
            sequence.shorten_draft(rows.saturating_sub(1));
            sequence.rows = rows;
        }
    }

    /// Closes a step, after each sequence's `computed` has moved on.
    pub fn commit(&mut self, backend: &mut dyn Backend) {
        self.steps += 1;
        for sequence in &mut self.running {
            sequence.forks.drain(..).for_each(|fork| self.cache.release_fork(backend, fork));
            let settled = &sequence.tokens[..sequence.settled()];
            self.cache.advance(backend, &mut sequence.table, settled);
            if sequence.rows > 0 {
                self.cache.keep_state(backend, &mut sequence.table, sequence.computed);
            }
            (sequence.rows, sequence.drafted) = (0, 0);
        }
    }

    /// Fails every request, empties the cache, and returns the requests' tickets.
    pub fn abort(&mut self, backend: &mut dyn Backend, error: &Error) -> Vec<u64> {
        let mut tickets = Vec::new();
        for mut sequence in self.running.drain(..).chain(self.waiting.drain(..)) {
            sequence.fail(error.clone());
            tickets.push(sequence.ticket);
        }
        self.cache.reset(backend);
        tickets
    }

    fn admit(&mut self, backend: &mut dyn Backend) {
        // Requests that let others pass, because a running one is computing their prefix.
        let mut deferred = 0;
        while self.running.len() < MAX_RUNNING
            && deferred < MAX_RUNNING
            && let Some(next) = self.waiting.get(deferred)
        {
            let hit = self.cache.find(&next.table, next.reusable_len());
            if await_prefix(&mut self.running, next, &hit) {
                deferred += 1;
                continue;
            }
            let claims: usize = self.running.iter().map(|sequence| self.claim(sequence)).sum();
            if claims + self.claim(next) > self.cache.available_bytes() + hit.shared_bytes {
                break;
            }
            let Some(mut sequence) = self.waiting.remove(deferred) else {
                break;
            };
            self.cache.attach(backend, &mut sequence.table, &hit);
            sequence.computed = hit.tokens();
            let place = self.running.partition_point(|other| other.ticket < sequence.ticket);
            self.running.insert(place, sequence);
        }
    }

    /// The further bytes that a sequence needs for its known tokens and a page of new ones. The
    /// margin keeps a request from starting only to be preempted a few steps later.
    fn claim(&self, sequence: &Sequence) -> usize {
        let soon = sequence.max_len().min(sequence.tokens.len() + PAGE_TOKENS);
        let needed = self.cache.budget().needed_for(soon);
        needed.saturating_sub(self.cache.held_bytes(&sequence.table))
    }

    /// Gives every sequence a page for its next token, at the cost of the youngest.
    fn reserve_next_tokens(&mut self, backend: &mut dyn Backend) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let end = sequence.computed + 1;
            match self.cache.reserve(backend, &mut sequence.table, end) {
                Ok(reached) if reached == end => index += 1,
                Ok(_) => self.preempt_youngest(backend),
                Err(error) => {
                    sequence.fail(error);
                    let mut failed = self.running.remove(index);
                    self.cache.release(backend, &mut failed.table);
                    // It waits only to be retired, before the next step.
                    self.requeue(failed);
                }
            }
        }
    }

    /// Its full pages go to the prefix cache, so it often resumes without much recomputing.
    fn preempt_youngest(&mut self, backend: &mut dyn Backend) {
        let Some(mut sequence) = self.running.pop() else {
            return;
        };
        self.cache.release(backend, &mut sequence.table);
        sequence.furthest = sequence.furthest.max(sequence.computed);
        sequence.computed = 0;
        self.preemptions += 1;
        self.requeue(sequence);
    }

    fn requeue(&mut self, sequence: Sequence) {
        let place = self.waiting.partition_point(|other| other.ticket < sequence.ticket);
        self.waiting.insert(place, sequence);
    }

    /// One row for each stream. Of the rows for prompts, the oldest is sure of half and the rest
    /// go to the shortest, so a question does not wait for a book, nor a book for ever.
    fn allot_rows(&mut self, has_exact_head: bool) {
        let able = self.running.iter_mut().filter(|it| has_exact_head || !it.needs_exact_head);
        let (streams, mut prompts): (Vec<_>, Vec<_>) =
            able.partition(|sequence| sequence.is_decoding());
        let share = if streams.is_empty() { 1 } else { BUSY_SHARE };
        let mut left = self.step_tokens.div_ceil(share);
        streams.into_iter().for_each(|stream| stream.rows = 1);

        if let Some(oldest) = prompts.first_mut() {
            oldest.rows = oldest.backlog().min(left.div_ceil(2));
            left -= oldest.rows;
        }
        prompts.sort_by_key(|prompt| prompt.backlog() - prompt.rows);
        for prompt in prompts {
            let more = left.min(prompt.backlog() - prompt.rows);
            prompt.rows += more;
            left -= more;
        }
    }
}

/// Whether a running sequence is about to compute more of `next` than the cache has. That one is
/// then told where they part.
fn await_prefix(running: &mut [Sequence], next: &Sequence, hit: &Hit) -> bool {
    running.iter_mut().any(|other| {
        let overlap = next.table.overlap(next.reusable_len(), &other.table);
        let is_coming = overlap > hit.tokens().max(other.computed);
        if is_coming {
            other.table.states.fork_at(overlap);
        }
        is_coming
    })
}
