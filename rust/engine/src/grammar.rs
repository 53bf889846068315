//! Constraints on a reply, by way of `llguidance`.
//!
//! What is allowed or forced at a position depends on the tokens before it alone, so neither
//! drafts nor batches change a constrained reply.

use std::fmt::{self, Debug, Display};
use std::sync::{Arc, Mutex};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use crate::Error;
use crate::params::check_tokens;
use crate::sync::lock;

/// The tokens that may come next.
pub(crate) type Mask = SimpleVob;

/// A model's tokens, indexed for grammars.
pub struct Vocabulary(ParserFactory);

impl Vocabulary {
    /// `pieces` has each token's bytes, or `None` for a control token. A grammar can ask for one of
    /// those only by its id. `ends` may end a reply wherever its grammar is satisfied.
    pub fn new(pieces: Vec<Option<Vec<u8>>>, ends: &[u32]) -> Result<Self, Error> {
        check_tokens("the end tokens", ends, pieces.len())?;
        let first_end = *ends.first().ok_or_else(|| refusal("the model has no end token"))?;
        let mut bytes = [None; 256];
        let word = |(piece, token): (Option<Vec<u8>>, u32)| match piece {
            Some(piece) if !ends.contains(&token) => {
                if let [byte] = piece[..] {
                    bytes[usize::from(byte)] = Some(token);
                }
                // No text holds that byte.
                if piece.contains(&TokTrie::SPECIAL_TOKEN_MARKER) { Vec::new() } else { piece }
            }
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
        };
        let words: Vec<_> = pieces.into_iter().zip(0..).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words);
        let tokens: TokEnv = Arc::new(Tokens { trie: trie.with_eos_tokens(ends), bytes });
        let mut factory = ParserFactory::new_simple(&tokens).map_err(refusal)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// `kind` is `json_schema`, `regex` or `lark`.
    pub fn compile(&self, kind: &str, source: &str) -> Result<Grammar, Error> {
        let grammar = TopLevelGrammar::from_tagged_str(kind, source).map_err(refusal)?;
        let mut matcher = Matcher::new(self.0.create_parser(grammar));
        matcher.compute_mask_or_eos().map_err(refusal)?;
        Ok(Grammar(Arc::new(Mutex::new(matcher))))
    }
}

struct Tokens {
    trie: TokTrie,
    /// The last token that spells each byte. An earlier one is a fallback that models rarely use.
    bytes: [Option<u32>; 256],
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Forced text is spelled with the longest tokens, which needs no tokenizer and so no GIL.
    fn tokenize_bytes(&self, text: &[u8]) -> Vec<u32> {
        let usual = |token| match self.trie.token(token) {
            &[byte] => self.bytes[usize::from(byte)].unwrap_or(token),
            _ => token,
        };
        self.trie.greedy_tokenize(text).into_iter().map(usual).collect()
    }
}

/// A compiled constraint. Any number of requests may share it.
#[derive(Clone)]
pub struct Grammar(Arc<Mutex<Matcher>>);

impl Debug for Grammar {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Grammar")
    }
}

/// One reply's place in its grammar.
pub(crate) struct Constraint {
    matcher: Matcher,
    /// End tokens that the request ignores, and so takes only where nothing else is allowed.
    shunned: Vec<u32>,
    /// For each row of the current step.
    pub masks: Vec<Mask>,
}

impl Constraint {
    pub fn new(grammar: &Grammar, stop_tokens: &[u32], vocab_size: usize) -> Result<Self, Error> {
        let matcher = lock(&grammar.0).deep_clone();
        let tokens = matcher.tok_env().map_err(refusal)?;
        if tokens.tok_trie().vocab_size() != vocab_size {
            return Err(refusal("it was compiled for another vocabulary"));
        }
        let mut shunned = tokens.tok_trie().eos_tokens().to_vec();
        shunned.retain(|end| !stop_tokens.contains(end));
        Ok(Self { matcher, shunned, masks: Vec::new() })
    }

    /// How many leading tokens of a draft the grammar allows.
    pub fn allowed_length(&mut self, draft: &[u32]) -> usize {
        self.matcher.validate_tokens(draft).unwrap_or(0)
    }

    /// Works out the masks for the next token, and for the one after each token of the draft.
    pub fn prepare(&mut self, draft: &[u32]) -> Result<(), Error> {
        self.masks = vec![self.matcher.compute_mask_or_eos().map_err(refusal)?];
        if !draft.is_empty() {
            let mut ahead = self.matcher.clone();
            for &token in draft {
                // A failure here matters only if the reply gets this far, and then it fails again.
                let mask = ahead.consume_token(token).and_then(|()| ahead.compute_mask_or_eos());
                self.masks.push(mask.unwrap_or_else(|_| Mask::alloc(self.masks[0].len())));
            }
        }
        for mask in &mut self.masks {
            if mask.num_set() > self.shunned.iter().filter(|&&end| mask.is_allowed(end)).count() {
                self.shunned.iter().for_each(|&end| mask.disallow_token(end));
            }
        }
        Ok(())
    }

    /// Returns whether the reply is now complete.
    pub fn push(&mut self, token: u32) -> Result<bool, Error> {
        self.matcher.consume_token(token).map_err(refusal)?;
        Ok(self.matcher.is_stopped())
    }

    /// The next token, if the grammar leaves no choice.
    pub fn forced(&mut self) -> Option<u32> {
        self.matcher.compute_ff_tokens().first().copied()
    }
}

fn refusal(cause: impl Display) -> Error {
    Error::Constraint(cause.to_string().replace("<non-verbose/>", "").trim().into())
}
