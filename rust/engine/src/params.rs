//! What a caller can set: for an engine, and for each request.

use std::collections::BTreeMap;

use crate::Grammar;
use crate::error::{Error, check_tokens, require};

/// The longest draft.
pub const MAX_DRAFT: usize = 31;

/// How an engine runs. None of it changes a request's tokens.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Workers; by default the physical cores that affinity and quota allow.
    pub threads: Option<usize>,
    /// Bytes for the KV cache; by default a share of the memory that is free after loading.
    pub kv_budget: Option<usize>,
    pub prefix_cache: bool,
    /// The most prompt tokens in one step.
    pub step_tokens: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { threads: None, kv_budget: None, prefix_cache: true, step_tokens: 256 }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<(), Error> {
        require(self.kv_budget != Some(0), "kv_budget", "at least 1 byte", 0)?;
        require(self.step_tokens > 0, "step_tokens", "at least 1", 0)
    }
}

/// How many tokens to draft at each step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speculate {
    /// As many as are likely to repay their measured cost.
    Auto,
    /// This many, where the drafter has any guess. 0 is off.
    Fixed(usize),
}

/// The parameters of one reply.
#[derive(Clone, Debug)]
pub struct Params {
    pub max_tokens: usize,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Divides positive logits and multiplies the others, once for each distinct token of prompt
    /// and output.
    pub repetition_penalty: f32,
    /// Applies the repetition penalty once per occurrence in this many latest tokens instead.
    pub repetition_window: Option<usize>,
    /// Subtracted from the logit of each token that the output holds.
    pub presence_penalty: f32,
    /// Subtracted once per occurrence in the output.
    pub frequency_penalty: f32,
    pub logit_bias: BTreeMap<u32, f32>,
    /// `None` draws a fresh one.
    pub seed: Option<u64>,
    pub stop_tokens: Vec<u32>,
    /// Report each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Report this many of the best logits after the prompt.
    pub first_logits: usize,
    pub speculate: Speculate,
    /// Whether this request reads and feeds the prefix cache.
    pub prefix_cache: bool,
    /// Uses the exact head even where the sketch could serve.
    pub exact_head: bool,
    /// What the reply must match.
    pub grammar: Option<Grammar>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            max_tokens: 128,
            temperature: 0.7,
            top_k: 40,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            repetition_window: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: BTreeMap::new(),
            seed: None,
            stop_tokens: Vec::new(),
            logprobs: None,
            first_logits: 0,
            speculate: Speculate::Auto,
            prefix_cache: true,
            exact_head: false,
            grammar: None,
        }
    }
}

impl Params {
    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    pub(crate) fn needs_all_logits(&self) -> bool {
        self.logprobs.is_some() || self.exact_head
    }

    pub(crate) fn check(&self, vocab_size: usize) -> Result<(), Error> {
        type Rule = (fn(f32) -> bool, &'static str);
        const FINITE: Rule = (f32::is_finite, "a finite number");
        const NOT_NEGATIVE: Rule = (|x| x.is_finite() && x >= 0.0, "finite and at least 0");
        const POSITIVE: Rule = (|x| x.is_finite() && x > 0.0, "finite and above 0");
        const MASS: Rule = (|x| x > 0.0 && x <= 1.0, "above 0 and at most 1");
        const SHARE: Rule = (|x| (0.0..=1.0).contains(&x), "from 0 to 1");
        const BIAS: Rule = (|x| x < f32::INFINITY, "finite, or -inf to ban a token");

        let numbers = [
            ("temperature", self.temperature, NOT_NEGATIVE),
            ("top_p", self.top_p, MASS),
            ("min_p", self.min_p, SHARE),
            ("repetition_penalty", self.repetition_penalty, POSITIVE),
            ("presence_penalty", self.presence_penalty, FINITE),
            ("frequency_penalty", self.frequency_penalty, FINITE),
        ];
        let biases = self.logit_bias.values().map(|&bias| ("logit_bias", bias, BIAS));
        for (name, value, (holds, expected)) in numbers.into_iter().chain(biases) {
            require(holds(value), name, expected, value)?;
        }
        if let Speculate::Fixed(length) = self.speculate {
            let expected = "\"auto\" or a draft length from 0 to 31";
            require(length <= MAX_DRAFT, "speculate", expected, length)?;
        }
        let alternatives = self.logprobs.unwrap_or(0);
        let expected = "at most the size of the vocabulary";
        require(alternatives <= vocab_size, "logprobs", expected, alternatives)?;
        check_tokens("logit_bias", self.logit_bias.keys(), vocab_size)?;
        check_tokens("stop_tokens", &self.stop_tokens, vocab_size)
    }
}
