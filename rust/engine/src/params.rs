//! What a caller can set: for an engine, and for each request.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Speculate {
    /// As many as are likely to repay their measured cost.
    Auto,
    /// This many, where the drafter has any guess. 0 is off.
    Fixed(usize),
}

/// The parameters of one reply.
///
/// The Python package sends them as one dict and takes their defaults from here, so it needs no
/// Rust code beyond this file to set a new field.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    #[serde(deserialize_with = "count")]
    pub max_tokens: usize,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    #[serde(deserialize_with = "count")]
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Divides positive logits and multiplies the others, once for each distinct token of prompt
    /// and output.
    pub repetition_penalty: f32,
    /// Applies the repetition penalty once per occurrence in this many latest tokens instead.
    #[serde(deserialize_with = "some_count")]
    pub repetition_window: Option<usize>,
    /// Subtracted from the logit of each token that the output holds.
    pub presence_penalty: f32,
    /// Subtracted once per occurrence in the output.
    pub frequency_penalty: f32,
    #[serde(deserialize_with = "biases")]
    pub logit_bias: BTreeMap<u32, f32>,
    /// `None` draws a fresh one.
    #[serde(deserialize_with = "seed")]
    pub seed: Option<u64>,
    #[serde(deserialize_with = "tokens")]
    pub stop_tokens: Vec<u32>,
    /// Report each token's log-probability, with this many alternatives.
    #[serde(deserialize_with = "some_count")]
    pub logprobs: Option<usize>,
    /// Report this many of the best logits after the prompt.
    #[serde(deserialize_with = "count")]
    pub first_logits: usize,
    #[serde(deserialize_with = "draft_length")]
    pub speculate: Speculate,
    /// Whether this request reads and feeds the prefix cache.
    pub prefix_cache: bool,
    /// Uses the exact head even where the sketch could serve.
    pub exact_head: bool,
    /// What the reply must match.
    #[serde(skip)]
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

// Integers are read as `i128`, so that one out of range gets a message that says what is allowed.
// Each message follows the name of its parameter.

/// A count too large for `usize` is as good as unlimited.
fn count<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    match i128::deserialize(input)? {
        value @ ..0 => Err(D::Error::custom(format!("must be at least 0, not {value}"))),
        value => Ok(value.try_into().unwrap_or(usize::MAX)),
    }
}

fn some_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    count(input).map(Some)
}

fn draft_length<'de, D: Deserializer<'de>>(input: D) -> Result<Speculate, D::Error> {
    count(input).map(Speculate::Fixed)
}

fn seed<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let value = i128::deserialize(input)?;
    let refusal = |_| D::Error::custom(format!("must be from 0 to 2**64 - 1, not {value}"));
    value.try_into().map(Some).map_err(refusal)
}

fn tokens<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u32>, D::Error> {
    Vec::deserialize(input)?.into_iter().map(token).collect()
}

fn biases<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<u32, f32>, D::Error> {
    BTreeMap::deserialize(input)?.into_iter().map(|(id, bias)| Ok((token(id)?, bias))).collect()
}

fn token<E: serde::de::Error>(id: i128) -> Result<u32, E> {
    id.try_into().map_err(|_| {
        E::custom(format!("has token id {id}, which is out of range: no vocabulary has that id"))
    })
}
