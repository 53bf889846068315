//! Runs a draft model behind the streams, with a KV cache of its own.

use std::collections::HashMap;

use citric_pool::Team;

use super::runner::Runner;
use crate::backend::{Backend, MAX_PENDING, Shape, Span};
use crate::cache::{Budget, KvCache, PageTable};
use crate::draft::drafter::Wanted;
use crate::head::{self, Row};
use crate::sampling::Choice;
use crate::{MAX_DRAFT, Params, Settings};

pub(crate) struct ModelRunner {
    backend: Box<dyn Backend>,
    shape: Shape,
    cache: KvCache,
    prefix_cache: bool,
    /// The most rows in a run, beyond one for each stream. A long prompt is read over several steps.
    step_tokens: usize,
    /// By ticket.
    tracks: HashMap<u64, Track>,
}

/// How far the draft model has come in one stream.
struct Track {
    table: PageTable,
    /// The tokens that it has computed. They may end in a draft.
    read: Vec<u32>,
    /// How many of them are known to be the stream's.
    settled: usize,
    /// The stream's own tokens, as of this step.
    known: usize,
    params: Params,
}

impl ModelRunner {
    pub fn new(
        backend: Box<dyn Backend>,
        budget: Budget,
        &Settings { prefix_cache, step_tokens, .. }: &Settings,
    ) -> Self {
        let shape = backend.shape();
        // Snapshots of a recurrent state would cut runs short.
        let prefix_cache = prefix_cache && shape.state_bytes == 0;
        Self {
            backend,
            shape,
            cache: KvCache::new(budget),
            prefix_cache,
            step_tokens,
            tracks: HashMap::new(),
        }
    }

    /// The tokens that a stream's next span reads and their position, once they have their pages.
    fn next_input(&mut self, wanted: &Wanted, spare: &mut usize) -> Option<(usize, Vec<u32>)> {
        let track = self.tracks.get_mut(&wanted.stream.ticket)?;
        // A recurrent state can go back only within its last span, so each span holds the whole draft.
        let start = match self.shape.state_bytes {
            0 => track.read.len(),
            _ => track.read.len().min(track.known - 1),
        };
        let behind = (track.known - 1).saturating_sub(start);
        let end = if behind <= *spare { wanted.tokens.len() } else { start + *spare };
        *spare -= behind.min(*spare);
        let fits = wanted.tokens.len() <= self.shape.context
            && self
                .cache
                .reserve(&mut *self.backend, &mut track.table, end)
                .is_ok_and(|reached| reached == end);
        // Two sizes of a model may pad their vocabularies differently.
        let known = |&token: &u32| if (token as usize) < self.shape.vocab_size { token } else { 0 };
        (fits && start < end)
            .then(|| (start, wanted.tokens[start..end].iter().map(known).collect()))
    }
}

impl Runner for ModelRunner {
    fn longest_draft(&self) -> usize {
        if self.shape.state_bytes > 0 { MAX_PENDING - 1 } else { MAX_DRAFT }
    }

    fn align(&mut self, wanted @ Wanted { stream, tokens, params, .. }: &Wanted) -> usize {
        let Self { backend, shape, cache, tracks, .. } = self;
        let track = tracks.entry(stream.ticket).or_insert_with(|| {
            let shares = self.prefix_cache && params.prefix_cache;
            let mut table = PageTable::new(shape.cache_groups.len(), tokens, shares);
            let hit = cache.find(&table, tokens.len());
            cache.attach(&mut **backend, &mut table, &hit);
            let params = wanted.draft_params();
            Track { table, read: tokens[..hit.tokens()].to_vec(), settled: 0, known: 0, params }
        });
        // The last token is always read again, since it gives the first guess.
        let pairs = track.read.iter().zip(&tokens[..tokens.len() - 1]).skip(track.settled);
        track.settled += pairs.take_while(|(read, token)| read == token).count();
        track.read.truncate(track.settled);
        track.known = tokens.len();
        cache.advance(&mut **backend, &mut track.table, &track.read);
        track.known - track.settled
    }

    fn run(
        &mut self,
        _: &mut dyn Backend,
        team: &Team,
        streams: &[&Wanted],
    ) -> Vec<Option<Choice>> {
        let mut spare = self.step_tokens;
        let inputs: Vec<_> =
            streams.iter().map(|wanted| self.next_input(wanted, &mut spare)).collect();
        let (mut spans, mut rows) = (Vec::new(), Vec::new());
        for (wanted, input) in streams.iter().zip(&inputs) {
            let (Some((position, tokens)), track) = (input, &self.tracks[&wanted.stream.ticket])
            else {
                continue;
            };
            let (end, table) = (position + tokens.len(), &track.table);
            let outputs = usize::from(end == wanted.tokens.len());
            let (position, drafted) = (*position, end.saturating_sub(track.known));
            spans.push(Span {
                tokens,
                position,
                pages: table.pages(),
                state: table.states.own(),
                outputs,
                drafted,
                is_fork: false,
            });
            if outputs > 0 {
                rows.push(Row {
                    output: rows.len(),
                    sampler: wanted.sampler(&track.params, self.shape.vocab_size),
                    follows: None,
                });
            }
        }
        if spans.is_empty() || self.backend.forward(team, &spans).is_err() {
            return streams.iter().map(|_| None).collect();
        }
        let mut choices = head::choose(&mut *self.backend, team, &self.shape, &rows).into_iter();

        let choice = |(wanted, input): (&&Wanted, Option<(usize, Vec<u32>)>)| {
            let (end, track) = (
                input.map(|(position, tokens)| position + tokens.len())?,
                self.tracks.get_mut(&wanted.stream.ticket)?,
            );
            track.read.extend(&wanted.tokens[track.read.len()..end]);
            (end == wanted.tokens.len()).then(|| choices.next()??.ok())?
        };
        streams.iter().zip(inputs).map(choice).collect()
    }

    fn forget(&mut self, ticket: u64) {
        if let Some(mut track) = self.tracks.remove(&ticket) {
            self.cache.release(&mut *self.backend, &mut track.table);
        }
    }
}
