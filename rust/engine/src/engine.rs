//! The public handle: checks requests on the caller's thread and passes them on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use citric_checkpoint::Checkpoint;
use citric_model::{Info, Model, Options, Progress};
use citric_pool::{Phase, Pool, Team};

use crate::backend::{Backend, Shape};
use crate::cache::{Budget, KvCache, PageTable};
use crate::channel::pending::promise;
use crate::draft::{
    DRAFT_SHORTLIST, Drafter, HeadRunner, LookupDrafter, ModelDrafter, ModelRunner,
};
use crate::driver::Driver;
use crate::error::{check_tokens, panic_message, require};
use crate::step::comparison::Comparison;
use crate::step::evaluation::{Logits, Measure, Pooled, Score};
use crate::step::generation::Generation;
use crate::step::scheduler::Scheduler;
use crate::step::sequence::{Job, Sequence};
use crate::step::stepper::Stepper;
use crate::{Error, HeadComparison, Logprobs, Params, Pending, Request, Settings, Usage};

/// A model and the threads that run it. Any thread may call it, and only `close` waits.
pub struct Engine {
    driver: Driver,
    shape: Shape,
    budget: Budget,
    threads: usize,
    prefix_cache: bool,
    has_head: bool,
}

impl Engine {
    /// Loads a model, and returns its engine and its facts. `draft` is a draft head, or a model of
    /// the same vocabulary.
    pub fn load(
        checkpoint: &Checkpoint,
        draft: Option<&Checkpoint>,
        options: &Options,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<(Self, Info), Error> {
        let mut info = None;
        let mut engine = Self::start_with_draft(settings, |team| {
            let mut model = Model::load(checkpoint, options, team, progress)?;
            info = Some(model.info().clone());
            if let Some(head) = draft.filter(|draft| draft.config().draft_head.is_some()) {
                model.add_draft_head(head, options, team, progress)?;
                return Ok((model, None));
            }
            let own = Options::new(options.isa, options.cache_dir.clone());
            let options = Options {
                sketch_candidates: Some(DRAFT_SHORTLIST),
                seed_prompts: options.seed_prompts,
                note: options.note,
                ..own
            };
            Ok((
                model,
                draft.map(|draft| Model::load(draft, &options, team, progress)).transpose()?,
            ))
        })?;
        engine.has_head = checkpoint.has_head();
        Ok((engine, info.expect("the model was loaded")))
    }

    /// Starts the workers, lets `load` build the model with them, and starts the engine thread.
    pub fn start<B: Backend + 'static>(
        settings: &Settings,
        load: impl FnOnce(&Team) -> Result<B, Error> + Send,
    ) -> Result<Self, Error> {
        Self::start_with_draft(settings, |team| Ok((load(team)?, None)))
    }

    /// The same, where `load` may also build a draft model.
    pub fn start_with_draft<B: Backend + 'static>(
        settings: &Settings,
        load: impl FnOnce(&Team) -> Result<(B, Option<B>), Error> + Send,
    ) -> Result<Self, Error> {
        settings.check()?;
        let pool = Pool::new(settings.threads)?;
        let (backend, draft) = catch_unwind(AssertUnwindSafe(|| pool.run(load)))
            .unwrap_or_else(|panic| Err(Error::Panic(panic_message(&*panic).into())))?;
        let shape = backend.shape();
        let mut budget = Budget::new(&shape, settings.kv_budget);
        let cost = |bytes_per_token: u64| bytes_per_token as f32 / shape.bytes_per_token as f32;
        let drafter: Box<dyn Drafter> = match (draft, shape.draft_head) {
            (None, None) => Box::new(LookupDrafter::default()),
            (None, Some(head)) => {
                let runner = HeadRunner::new(head, shape.clone());
                Box::new(ModelDrafter::new(runner, shape.vocab_size, cost(head.bytes_per_token)))
            }
            (Some(draft), _) => {
                let own = draft.shape();
                let runner = ModelRunner::new(Box::new(draft), budget.split_off(&own), settings);
                Box::new(ModelDrafter::new(runner, shape.vocab_size, cost(own.bytes_per_token)))
            }
        };
        let scheduler = Scheduler::new(KvCache::new(budget.clone()), settings.step_tokens);
        Ok(Self {
            threads: pool.threads(),
            driver: Driver::spawn(pool, Stepper::new(Box::new(backend), scheduler, drafter))?,
            shape,
            budget,
            prefix_cache: settings.prefix_cache,
            has_head: true,
        })
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn kv_budget(&self) -> usize {
        self.budget.bytes
    }

    /// The most tokens of prompt and reply that both the context and the budget allow.
    pub fn capacity(&self) -> usize {
        match self.budget.check(self.shape.context, 0) {
            Err(Error::OverBudget { capacity, .. }) => capacity,
            _ => self.shape.context,
        }
    }

    /// Queues a reply to `prompt`.
    pub fn submit(&self, prompt: Vec<u32>, mut params: Params) -> Result<Request, Error> {
        self.check_prompt(&prompt)?;
        params.check(self.shape.vocab_size)?;
        let bans = self.shape.suppressed_tokens.iter().map(|&token| (token, f32::NEG_INFINITY));
        params.logit_bias.extend(bans);
        let shares = self.prefix_cache && params.prefix_cache;
        let (generation, request) = Generation::new(&prompt, params, &self.shape)?;
        self.enqueue(self.sequence(prompt, shares, Job::Generate(Box::new(generation))))?;
        Ok(request)
    }

    /// The exact head's logits after each token, `[tokens.len(), vocab_size]`.
    pub fn logits(&self, tokens: Vec<u32>) -> Result<Pending<Vec<f32>>, Error> {
        self.check_prompt(&tokens)?;
        let logits = Logits::new(tokens.len(), self.shape.vocab_size)?;
        self.evaluate(tokens, logits)
    }

    /// The log-probability of each token but the first, given those before it.
    pub fn score(&self, mut tokens: Vec<u32>) -> Result<Pending<Vec<f32>>, Error> {
        self.check_prompt(&tokens)?;
        let score = Score::new(&[tokens[1..].to_vec()], 0, |logprobs| logprobs.chosen);
        tokens.pop();
        if tokens.is_empty() {
            return self.ask(|_| Vec::new());
        }
        self.evaluate(tokens, score)
    }

    /// The log-probabilities of each ending's tokens after `context`, one ending after the other.
    /// The context is computed once, or found in the prefix cache.
    pub fn score_endings(
        &self,
        context: Vec<u32>,
        endings: &[Vec<u32>],
        alternatives: usize,
    ) -> Result<Pending<Vec<Logprobs>>, Error> {
        self.check_prompt(&context)?;
        Params { logprobs: Some(alternatives), ..Params::default() }
            .check(self.shape.vocab_size)?;
        check_tokens("an ending", endings.iter().flatten(), self.shape.vocab_size)?;
        // An ending's last token is only predicted, so it takes no place in the context.
        let read = endings.iter().filter_map(|ending| Some(ending.split_last()?.1));
        let Some(longest) = read.clone().max_by_key(|branch| branch.len()) else {
            return self.ask(|_| Vec::new());
        };
        self.check_prompt(&[&context, longest].concat())?;

        let score = Score::new(endings, alternatives, |logprobs| logprobs);
        let (mut sequence, pending) = self.evaluation(context, 1, score);
        sequence.branch(read.filter(|branch| !branch.is_empty()).map(Vec::from).collect());
        self.enqueue(sequence)?;
        Ok(pending)
    }

    /// The final norm's outputs for the last `weights.len()` tokens, weighted and added up.
    pub fn embed(&self, tokens: Vec<u32>, weights: Vec<f64>) -> Result<Pending<Vec<f32>>, Error> {
        self.check_prompt(&tokens)?;
        let count = weights.len();
        let fits = (1..=tokens.len()).contains(&count);
        require(fits, "the number of weights", "from 1 to the number of tokens", count)?;
        let (mut sequence, pending) = self.evaluation(tokens, count, Pooled::new(weights));
        sequence.needs_exact_head = false;
        self.enqueue(sequence)?;
        Ok(pending)
    }

    /// Chooses a token after each of `tokens` with both heads, and counts the differences.
    pub fn compare_heads(&self, tokens: Vec<u32>) -> Result<Pending<HeadComparison>, Error> {
        self.check_prompt(&tokens)?;
        if self.shape.sketch.is_none() {
            return Err(Error::NoSketch);
        }
        let comparison = Comparison::new(&tokens);
        self.evaluate(tokens, comparison)
    }

    pub fn usage(&self) -> Result<Pending<Usage>, Error> {
        self.ask(|stepper| stepper.scheduler.usage())
    }

    /// Forgets the cached prefixes that no running request uses.
    pub fn clear_cache(&self) -> Result<Pending<()>, Error> {
        self.ask(|stepper| stepper.scheduler.cache.clear_idle(&mut *stepper.backend))
    }

    pub fn set_profiling(&self, enabled: bool) -> Result<(), Error> {
        self.driver.send(move |stepper| stepper.set_profiling(enabled))
    }

    /// Time by phase since profiling began or the last call.
    pub fn take_profile(&self) -> Result<Pending<Vec<(&'static str, Duration)>>, Error> {
        self.ask(Stepper::take_profile)
    }

    /// From now on one worker does all the items of each step, and times them.
    pub fn start_recording(&self) -> Result<(), Error> {
        self.driver.send(|stepper| stepper.recorded = Some(Vec::new()))
    }

    /// The phases of each step since [`Self::start_recording`].
    pub fn finish_recording(&self) -> Result<Pending<Vec<Vec<Phase>>>, Error> {
        self.ask(|stepper| stepper.recorded.take().unwrap_or_default())
    }

    /// Waits for the current step, fails the unfinished requests, and frees model and threads.
    pub fn close(&self) {
        self.driver.close();
    }

    fn check_prompt(&self, prompt: &[u32]) -> Result<(), Error> {
        let (tokens, context) = (prompt.len(), self.shape.context);
        if tokens == 0 {
            return Err(Error::EmptyPrompt);
        }
        if tokens > context {
            return Err(Error::ContextOverflow { tokens, context });
        }
        check_tokens("the prompt", prompt, self.shape.vocab_size)
    }

    /// Queues a measure of every token's output.
    fn evaluate<M: Measure + 'static>(
        &self,
        tokens: Vec<u32>,
        measure: M,
    ) -> Result<Pending<M::Answer>, Error> {
        let outputs = tokens.len();
        let (sequence, pending) = self.evaluation(tokens, outputs, measure);
        self.enqueue(sequence)?;
        Ok(pending)
    }

    /// A measure of the last `outputs` tokens. The prefix cache can serve only those before them.
    fn evaluation<M: Measure + 'static>(
        &self,
        tokens: Vec<u32>,
        outputs: usize,
        measure: M,
    ) -> (Sequence, Pending<M::Answer>) {
        let ((promise, pending), skipped) = (promise(), tokens.len() - outputs);
        let job = Job::Evaluate(Box::new((measure, promise)));
        let mut sequence = self.sequence(tokens, self.prefix_cache && skipped > 0, job);
        sequence.skip_outputs(skipped);
        (sequence, pending)
    }

    fn sequence(&self, tokens: Vec<u32>, shares: bool, job: Job) -> Sequence {
        let table = PageTable::new(self.shape.cache_groups.len(), &tokens, shares);
        Sequence::new(tokens, table, job)
    }

    fn enqueue(&self, sequence: Sequence) -> Result<(), Error> {
        if !self.has_head && (sequence.needs_exact_head || matches!(sequence.job, Job::Generate(_)))
        {
            return Err(Error::NoHead);
        }
        self.budget.check(sequence.max_len(), sequence.unsettled())?;
        self.driver.send(|stepper| stepper.scheduler.enqueue(sequence))
    }

    /// Runs `question` between two steps, once the requests that have ended are gone.
    fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Stepper) -> T + Send + 'static,
    ) -> Result<Pending<T>, Error> {
        let (mut promise, pending) = promise();
        self.driver.send(move |stepper| {
            stepper.retire();
            promise.keep(Ok(question(stepper)));
        })?;
        Ok(pending)
    }
}
