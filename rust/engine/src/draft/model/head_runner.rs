//! Runs the target's draft head. It works in the streams' own pages, so prefix reuse and preemption
//! need nothing more.

use std::collections::{HashMap, HashSet};

use citric_pool::Team;

use super::runner::{DRAFT_SHORTLIST, Runner};
use crate::MAX_DRAFT;
use crate::backend::{Backend, DraftHeadShape, PAGE_TOKENS, PageId, Shape, Sketch, Span};
use crate::draft::drafter::{Advance, Wanted};
use crate::head::{self, Row};
use crate::sampling::Choice;

pub(crate) struct HeadRunner {
    head: DraftHeadShape,
    /// The target's, with a fixed shortlist.
    shape: Shape,
    /// By ticket.
    tracks: HashMap<u64, Track>,
}

/// Where a stream's next guess starts from.
struct Track {
    /// The last position that the target has computed.
    computed: usize,
    /// The target's state there, and then the head's at each position of the draft.
    state: Vec<f32>,
    position: usize,
}

impl HeadRunner {
    pub fn new(head: DraftHeadShape, mut shape: Shape) -> Self {
        shape.sketch = shape.sketch.map(|it| Sketch { shortlist: Some(DRAFT_SHORTLIST), ..it });
        Self { head, shape, tracks: HashMap::new() }
    }

    /// The span for a stream's next guess, unless lookup has drafted past the head or the stream's
    /// pages end. `written` has the pages of the run so far, which streams of one prefix can share.
    fn span<'a>(&self, wanted: &'a Wanted, written: &mut HashSet<Vec<PageId>>) -> Option<Span<'a>> {
        let track = self.tracks.get(&wanted.stream.ticket)?;
        let token = wanted.tokens.get(track.position + 1..).filter(|rest| rest.len() == 1)?;
        if !self.head.has_cache {
            return Some(span(token, track.computed, wanted.pages, 1));
        }
        let pages = wanted.pages.iter().map(|pages| *pages.get(track.position / PAGE_TOKENS)?);
        written
            .insert(pages.collect::<Option<_>>()?)
            .then(|| span(token, track.position, wanted.pages, 1))
    }

    fn choose(&self, target: &mut dyn Backend, team: &Team, rows: &[Row]) -> Vec<Option<Choice>> {
        if self.head.has_cache {
            let outcomes = head::choose(target, team, &self.shape, rows);
            return outcomes.into_iter().map(|outcome| outcome?.ok()).collect();
        }
        let Some(Ok(logits)) = target.with_draft_head().map(|model| model.draft_logits(team))
        else {
            return Vec::new();
        };
        let samplers = Vec::from_iter(rows.iter().map(|row| &row.sampler));
        head::map_rows(team, logits, self.shape.vocab_size, |row, scores| {
            samplers[row].choose(self.shape.isa, scores).ok()
        })
    }
}

impl Runner for HeadRunner {
    fn longest_draft(&self) -> usize {
        MAX_DRAFT
    }

    fn align(&mut self, _: &Wanted) -> usize {
        1
    }

    fn run(
        &mut self,
        target: &mut dyn Backend,
        team: &Team,
        streams: &[&Wanted],
    ) -> Vec<Option<Choice>> {
        let mut written = HashSet::new();
        let spans = Vec::from_iter(streams.iter().map(|wanted| self.span(wanted, &mut written)));
        let able =
            Vec::from_iter(streams.iter().zip(&spans).filter_map(|(it, span)| span.and(Some(it))));
        let Some(model) = target.with_draft_head().filter(|_| !able.is_empty()) else {
            return streams.iter().map(|_| None).collect();
        };
        let states =
            Vec::from_iter(able.iter().map(|it| &self.tracks[&it.stream.ticket].state[..]));
        let all_spans = Vec::from_iter(spans.iter().flatten().copied());
        let states = model.forward_draft(team, &all_spans, &states.concat());
        for (wanted, state) in able.iter().zip(states.chunks_exact(self.head.width)) {
            self.tracks.entry(wanted.stream.ticket).and_modify(|track| {
                track.state.copy_from_slice(state);
                track.position += 1;
            });
        }

        let params = Vec::from_iter(able.iter().map(|wanted| wanted.draft_params()));
        let rows = Vec::from_iter((0..able.len()).map(|output| {
            let sampler = able[output].sampler(&params[output], self.shape.vocab_size);
            Row { output, sampler, follows: None }
        }));
        let mut choices = self.choose(target, team, &rows).into_iter();
        spans.iter().map(|span| span.and_then(|_| choices.next()?)).collect()
    }

    /// Keeps each stream's last state, and has a head with a cache write the true keys and values.
    fn follow(&mut self, target: &mut dyn Backend, team: &Team, advances: &[Advance]) {
        let Some(model) = target.with_draft_head() else { return };
        let (width, mut spans, mut states) = (self.head.width, Vec::new(), Vec::new());
        for &Advance { ticket, pages, row, position, next_tokens } in advances {
            let own = &model.step_states()[row * width..][..next_tokens.len() * width];
            let (computed, state) = (position + next_tokens.len() - 1, &own[own.len() - width..]);
            self.tracks.insert(ticket, Track { computed, state: state.into(), position: computed });
            if self.head.has_cache {
                spans.push(span(next_tokens, position, pages, 0));
                states.extend_from_slice(own);
            }
        }
        if !spans.is_empty() {
            model.forward_draft(team, &spans, &states);
        }
    }

    fn forget(&mut self, ticket: u64) {
        self.tracks.remove(&ticket);
    }
}

fn span<'a>(
    tokens: &'a [u32],
    position: usize,
    pages: &'a [Vec<Option<PageId>>],
    outputs: usize,
) -> Span<'a> {
    Span { tokens, position, pages, state: None, outputs, drafted: 0, is_fork: false }
}
