//! Runs the draft model behind the streams, with a KV cache of its own.

use std::collections::HashMap;

use citric_pool::Team;

use crate::backend::{Backend, MAX_PENDING, Shape, Span};
use crate::cache::{Budget, KvCache, PageTable};
use crate::draft::drafter::Wanted;
use crate::head::{self, Row};
use crate::sampling::{Choice, Noise, Sampler};
use crate::{MAX_DRAFT, Params};

pub(crate) struct Runner {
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
    /// The request's, without what would need the exact head.
    params: Params,
}

impl Runner {
    pub fn new(
        backend: Box<dyn Backend>,
        budget: Budget,
        prefix_cache: bool,
        step_tokens: usize,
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

    pub fn longest_draft(&self) -> usize {
        if self.shape.state_bytes > 0 { MAX_PENDING - 1 } else { MAX_DRAFT }
    }

    /// Takes back what the stream rejected, before a new draft. Returns how many of its tokens the
    /// model has yet to read.
    pub fn align(&mut self, Wanted { stream, tokens, params, .. }: &Wanted) -> usize {
        let Self { backend, shape, cache, tracks, .. } = self;
        let track = tracks.entry(stream.ticket).or_insert_with(|| {
            let shares = self.prefix_cache && params.prefix_cache;
            let mut table = PageTable::new(shape.cache_groups.len(), tokens, shares);
            let hit = cache.find(&table, tokens.len());
            cache.attach(&mut **backend, &mut table, &hit);
            let params =
                Params { logprobs: None, exact_head: false, grammar: None, ..(*params).clone() };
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

    /// Reads on in each of the aligned streams, and chooses its next token as the request would.
    /// There is none for a stream that is still behind, or that does not fit.
    pub fn run(&mut self, team: &Team, streams: &[&Wanted]) -> Vec<Option<Choice>> {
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
            });
            if outputs > 0 {
                rows.push(Row {
                    output: rows.len(),
                    sampler: self.sampler(track, wanted),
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

    pub fn forget(&mut self, ticket: u64) {
        if let Some(mut track) = self.tracks.remove(&ticket) {
            self.cache.release(&mut *self.backend, &mut track.table);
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

    /// It has the request's noise, so the two models agree wherever their logits are close.
    fn sampler<'a>(&self, Track { params, .. }: &'a Track, wanted: &Wanted) -> Sampler<'a> {
        let mut adjustments = wanted.penalties.adjustments(params, wanted.tokens);
        adjustments.retain(|adjustment| (adjustment.token as usize) < self.shape.vocab_size);
        let noise = Noise::new(wanted.stream.seed, wanted.tokens.len());
        Sampler { params, noise, adjustments, mask: None, report: 0 }
    }
}
