//! The state of one reply: drafting for it, and accepting what a step chose.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use crate::backend::{MAX_PENDING, PageId, Shape};
use crate::channel::request::{self, Reply};
use crate::draft::{Drafter, Stream, Verified, Wanted};
use crate::grammar::Constraint;
use crate::head::Outcome;
use crate::sampling::{Choice, Noise, Penalties, Sampler};
use crate::{Error, Finish, MAX_DRAFT, Params, Request, Speculate, Stats, Update};

pub(crate) struct Generation {
    pub params: Params,
    pub reply: Reply,
    /// The reply ends when prompt and output have this many tokens.
    pub max_len: usize,
    longest_draft: usize,
    seed: u64,
    penalties: Penalties,
    constraint: Option<Constraint>,
    stats: Stats,
    started: Option<Instant>,
}

/// What came of a step.
pub(crate) struct Accepted {
    /// Tokens of the draft that were right.
    pub drafted: usize,
    /// Whether the token after those must wait for the exact head.
    pub is_postponed: bool,
}

impl Generation {
    pub fn new(prompt: &[u32], params: Params, shape: &Shape) -> Result<(Self, Request), Error> {
        let constrain = |grammar| Constraint::new(grammar, &params.stop_tokens, shape.vocab_size);
        let constraint = params.grammar.as_ref().map(constrain).transpose()?;
        // `RandomState` comes from the system's entropy, but a forked child inherits it.
        let fresh_seed = || RandomState::new().hash_one((std::process::id(), Instant::now()));
        let seed = params.seed.unwrap_or_else(fresh_seed);
        let stats = Stats { prompt_tokens: prompt.len(), ..Stats::default() };
        let (reply, request) = request::channel(stats);
        let generation = Self {
            reply,
            max_len: prompt.len().saturating_add(params.max_tokens).min(shape.context),
            longest_draft: if shape.state_bytes > 0 { MAX_PENDING - 1 } else { MAX_DRAFT },
            seed,
            penalties: Penalties::new(&params, prompt),
            constraint,
            stats,
            started: None,
            params,
        };
        if generation.max_len == prompt.len() {
            let finish = Some(Finish::Length);
            generation.reply.send(Update { finish, ..Update::default() }, stats);
        }
        Ok((generation, request))
    }

    /// Notes that a step is about to run, with `cached` tokens found if it is the first.
    pub fn start(&mut self, cached: usize, now: Instant) {
        if self.started.is_none() {
            self.started = Some(now);
            self.stats.cached_tokens = cached;
        }
    }

    fn stream(&self, ticket: u64) -> Stream {
        let (prompt_len, temperature) = (self.stats.prompt_tokens, self.params.temperature);
        Stream { ticket, prompt_len, temperature, seed: self.seed }
    }

    /// The draft that this reply could use, if any. An automatic one must keep `min_chance`.
    pub fn wanted_draft<'a>(
        &'a self,
        ticket: u64,
        tokens: &'a mut Vec<u32>,
        pages: &'a [Vec<Option<PageId>>],
        min_chance: f32,
    ) -> Option<Wanted<'a>> {
        let (length, min_chance) = match self.params.speculate {
            Speculate::Auto => (MAX_DRAFT, min_chance),
            Speculate::Fixed(length) => (length, 0.0),
        };
        // The row after a draft yields a token too, and must not pass the end.
        let remaining = self.max_len - tokens.len();
        let max_len = length.min(self.longest_draft).min(remaining - 1);
        let (stream, Self { params, penalties, .. }) = (self.stream(ticket), self);
        (max_len > 0).then_some(Wanted {
            stream,
            tokens,
            pages,
            params,
            penalties,
            remaining,
            max_len,
            min_chance,
        })
    }

    /// How many leading tokens of a draft the constraint allows.
    pub fn allowed_length(&mut self, draft: &[u32]) -> usize {
        self.constraint.as_mut().map_or(draft.len(), |constraint| constraint.allowed_length(draft))
    }

    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    /// Readies the samplers of a step that verifies `draft`.
    pub fn constrain(&mut self, draft: &[u32]) {
        if let Some(Err(error)) = self.constraint.as_mut().map(|it| it.prepare(draft)) {
            self.reply.fail(error);
            self.constraint = None;
        }
    }

    /// The sampler for the token after `history`, which ends in `drafted` tokens of a draft.
    pub fn sampler(&self, history: &[u32], drafted: usize) -> Sampler<'_> {
        let is_first = history.len() == self.stats.prompt_tokens;
        Sampler {
            params: &self.params,
            noise: Noise::new(self.seed, history.len()),
            adjustments: self.penalties.adjustments(&self.params, history),
            mask: self.constraint.as_ref().map(|constraint| &constraint.masks[drafted]),
            report: if is_first { self.params.first_logits } else { 0 },
        }
    }

    /// Takes a step's outcomes: one after the last accepted token, and one after each token of the
    /// draft that `tokens` ends in. Keeps them for as long as the draft foresaw them, and sends
    /// them to the reader.
    pub fn accept(
        &mut self,
        drafter: &mut dyn Drafter,
        ticket: u64,
        tokens: &mut Vec<u32>,
        choices: Vec<Outcome>,
    ) -> Accepted {
        let drafted = choices.len() - 1;
        let known = tokens.len() - drafted;
        let foreseen = choices.iter().zip(&tokens[known..]);
        let accepted = foreseen
            .take_while(|&(choice, &token)| matches!(choice, Some(Ok(it)) if it.token == token))
            .count();
        let is_postponed = choices[accepted].is_none();

        if self.params.speculate != Speculate::Fixed(0) {
            let choices = choices.iter().map(|choice| choice.as_ref()?.as_ref().ok()).collect();
            drafter.learn(self.stream(ticket), Verified { tokens, choices, accepted });
        }

        tokens.truncate(known);
        let mut update = Update::default();
        let mut kept = choices.into_iter().take(accepted + 1).flatten();
        let mut outcome = kept.try_for_each(|choice| self.push(tokens, choice?, &mut update));
        if !is_postponed {
            outcome = outcome.and_then(|()| self.push_forced(tokens, &mut update));
        }
        if !is_postponed || accepted > 0 {
            self.count_step(drafted, accepted, update.tokens.len());
        }
        self.reply.send(update, self.stats);
        if let Err(error) = outcome {
            self.reply.fail(error);
        }
        Accepted { drafted: accepted.min(tokens.len() - known), is_postponed }
    }

    fn push(
        &mut self,
        tokens: &mut Vec<u32>,
        choice: Choice,
        update: &mut Update,
    ) -> Result<(), Error> {
        // A drafted token may have completed the grammar.
        if update.finish.is_some() {
            return Ok(());
        }
        self.stats.sketch += choice.work;
        update.first_logits.extend(choice.reported);
        update.logprobs.extend(choice.logprobs);
        if self.params.stop_tokens.contains(&choice.token) {
            update.finish = Some(Finish::Stop(choice.token));
            return Ok(());
        }
        self.append(tokens, choice.token, update)
    }

    /// Appends what the grammar dictates. The next step reads it all at once, like a prompt.
    fn push_forced(&mut self, tokens: &mut Vec<u32>, update: &mut Update) -> Result<(), Error> {
        // Log-probabilities need the head at every token, and a bias may ban a forced one.
        while update.finish.is_none()
            && self.params.logprobs.is_none()
            && let Some(token) = self.constraint.as_mut().and_then(Constraint::forced)
            && !self.params.logit_bias.contains_key(&token)
            && !self.params.stop_tokens.contains(&token)
        {
            self.append(tokens, token, update)?;
        }
        Ok(())
    }

    fn append(
        &mut self,
        tokens: &mut Vec<u32>,
        token: u32,
        update: &mut Update,
    ) -> Result<(), Error> {
        tokens.push(token);
        self.penalties.push(&self.params, token);
        update.tokens.push(token);
        if self.constraint.as_mut().map_or(Ok(false), |constraint| constraint.push(token))? {
            update.finish = Some(Finish::Complete);
        } else if tokens.len() == self.max_len {
            update.finish = Some(Finish::Length);
        }
        Ok(())
    }

    fn count_step(&mut self, drafted: usize, accepted: usize, generated: usize) {
        let stats = &mut self.stats;
        let seconds = self.started.map_or(0.0, |started| started.elapsed().as_secs_f64());
        if stats.steps == 0 {
            stats.prefill_seconds = seconds;
        }
        stats.decode_seconds = seconds - stats.prefill_seconds;
        stats.steps += 1;
        stats.drafted_tokens += drafted;
        stats.accepted_tokens += accepted;
        stats.generated_tokens += generated;
    }
}
