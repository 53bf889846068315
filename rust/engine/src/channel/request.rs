//! A reply on its way from the engine thread to its reader.
//!
//! The engine appends and the reader takes everything at once, so a slow reader holds up no one.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use serde::Serialize;

use crate::backend::Candidate;
use crate::fork::Owner;
use crate::sync::{lock, lock_when};
use crate::{Doorbell, Error, Logprobs, Work};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model chose this stop token.
    Stop(u32),
    /// The grammar allows nothing more.
    Complete,
    /// `max_tokens` or the end of the context was reached.
    Length,
    Cancelled,
}

/// The part of a reply that its reader has not seen.
#[derive(Clone, Debug, Default)]
pub struct Update {
    /// Never the stop token.
    pub tokens: Vec<u32>,
    /// One for each token and then the stop token, if the request asked for them.
    pub logprobs: Vec<Logprobs>,
    pub first_logits: Vec<Candidate>,
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Stats {
    pub prompt_tokens: usize,
    /// Prompt tokens found in the prefix cache.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// Steps that yielded tokens, the prompt's last among them.
    pub steps: usize,
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    #[serde(flatten)]
    pub sketch: Work,
    /// From the prompt's first step to the first token.
    pub prefill_seconds: f64,
    /// From the first token to the latest.
    pub decode_seconds: f64,
}

#[derive(Default)]
struct State {
    unread: Update,
    failure: Option<Error>,
    stats: Stats,
    doorbell: Option<(Arc<Doorbell>, u64)>,
}

impl State {
    fn has_ended(&self) -> bool {
        self.unread.finish.is_some() || self.failure.is_some()
    }

    fn has_news(&self) -> bool {
        self.has_ended() || !self.unread.tokens.is_empty()
    }

    fn take(&mut self) -> Update {
        let update = std::mem::take(&mut self.unread);
        self.unread.finish = update.finish;
        update
    }

    fn ring(&self) {
        if let Some((doorbell, key)) = &self.doorbell {
            doorbell.ring(*key);
        }
    }
}

#[derive(Default)]
struct Channel {
    state: Mutex<State>,
    news: Condvar,
    /// Apart from `news`, so that a reader who wants only the end sleeps through the tokens.
    ended: Condvar,
}

impl Channel {
    /// Changes a reply that has not ended, and wakes its readers.
    fn write(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        if state.has_ended() {
            return;
        }
        change(&mut state);
        if state.has_news() {
            state.ring();
            self.news.notify_all();
        }
        if state.has_ended() {
            self.ended.notify_all();
        }
    }
}

/// The reader's end of a reply. Dropping it cancels the request.
pub struct Request {
    channel: Arc<Channel>,
    owner: Owner,
}

/// The engine's end. Dropped before the reply has ended, it reports [`Error::Closed`].
pub(crate) struct Reply(Arc<Channel>);

pub(crate) fn channel(stats: Stats) -> (Reply, Request) {
    let channel = Arc::new(Channel::default());
    lock(&channel.state).stats = stats;
    let owner = Owner::current();
    (Reply(channel.clone()), Request { channel, owner })
}

impl Request {
    /// Takes what is new; `None` if nothing comes within `timeout`. A failed request gives its
    /// tokens first, then the error.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Update>, Error> {
        self.owner.check()?;
        let mut state =
            lock_when(&self.channel.state, &self.channel.news, timeout, State::has_news);
        if let Some(error) = &state.failure {
            if state.unread.tokens.is_empty() {
                return Err(error.clone());
            }
            // The error is still news.
            state.ring();
        }
        Ok(state.has_news().then(|| state.take()))
    }

    /// Takes all that is unread once the reply has ended; `None` if it does not within `timeout`.
    pub fn wait_for_end(&self, timeout: Duration) -> Result<Option<Update>, Error> {
        self.owner.check()?;
        let mut state =
            lock_when(&self.channel.state, &self.channel.ended, timeout, State::has_ended);
        match &state.failure {
            Some(error) => Err(error.clone()),
            None => Ok(state.has_ended().then(|| state.take())),
        }
    }

    /// Waits for the end, however long it takes.
    pub fn result(&self) -> Result<Update, Error> {
        loop {
            if let Some(update) = self.wait_for_end(Duration::MAX)? {
                return Ok(update);
            }
        }
    }

    pub fn stats(&self) -> Result<Stats, Error> {
        self.owner.check()?;
        Ok(lock(&self.channel.state).stats)
    }

    /// Ends the reply now. The engine frees the request before its next step.
    pub fn cancel(&self) {
        if self.owner.check().is_ok() {
            self.channel.write(|state| state.unread.finish = Some(Finish::Cancelled));
        }
    }

    /// Rings `doorbell` with `key` whenever there is news, including news that is already there.
    pub fn notify(&self, doorbell: Arc<Doorbell>, key: u64) -> Result<(), Error> {
        self.owner.check()?;
        let mut state = lock(&self.channel.state);
        state.doorbell = Some((doorbell, key));
        if state.has_news() {
            state.ring();
        }
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Reply {
    pub fn send(&self, update: Update, stats: Stats) {
        self.0.write(|state| {
            state.unread.tokens.extend(update.tokens);
            state.unread.logprobs.extend(update.logprobs);
            state.unread.first_logits.extend(update.first_logits);
            state.unread.finish = update.finish;
            state.stats = stats;
        });
    }

    pub fn fail(&self, error: Error) {
        self.0.write(|state| state.failure = Some(error));
    }

    /// Finished, failed or cancelled.
    pub fn has_ended(&self) -> bool {
        lock(&self.0.state).has_ended()
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.fail(Error::Closed);
    }
}
