//! Constraints on a reply, by way of `llguidance`.
//!
//! What is allowed or forced at a position depends on the tokens before it alone, so neither
//! drafts nor batches change a constrained reply. The same goes for where a grammar proves too
//! costly: see [`Constraint`].

use std::fmt::{self, Debug, Display};
use std::sync::{Arc, Mutex};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use crate::error::{Error, check_tokens, panic_message};
use crate::sync::lock;

/// `llguidance` recurses through a schema, with some kilobytes of stack for each level. The
/// caller's own stack may be small. Only the pages that are used take memory.
const COMPILER_STACK_BYTES: usize = 64 << 20;

/// Longer forced text is spread over several steps, so that other requests get their turn.
const FORCED_TOKENS_PER_STEP: usize = 256;

/// The most work that one reply's lexer may do, in `llguidance`'s fuel. The lexer keeps all that it
/// builds, so this bounds its memory.
const FUEL_PER_REPLY: u64 = 50_000_000;

/// A refusal may quote the whole pattern.
const MESSAGE_CHARS: usize = 600;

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
        let compile = || {
            let grammar = TopLevelGrammar::from_tagged_str(kind, source).map_err(refusal)?;
            let mut matcher = Matcher::new(self.0.create_parser(grammar));
            matcher.compute_mask_or_eos().map_err(refusal)?;
            Ok(Grammar(Arc::new(Mutex::new(matcher))))
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new()
                .name("citric-grammar".into())
                .stack_size(COMPILER_STACK_BYTES)
                .spawn_scoped(scope, compile)
                .map_err(|error| Error::Threads(error.to_string()))?;
            compiler.join().unwrap_or_else(|panic| Err(Error::Panic(panic_message(&*panic).into())))
        })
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
    ///
    /// Each call is given all the forced text that is left, but yields one token to the reply. So
    /// only its start is spelled: the token before, the one wanted, and the two tokens' worth that
    /// `llguidance` may take off the end.
    fn tokenize_bytes(&self, text: &[u8]) -> Vec<u32> {
        let text = &text[..text.len().min(4 * self.trie.max_token_len())];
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
///
/// A matcher builds its lexer as it goes, and fails for good if one mask takes too much building.
/// Whether it does depends on all that it was asked before. So `matcher` is asked the same things
/// with and without drafts, and drafts are tried on a copy.
pub(crate) struct Constraint {
    matcher: Matcher,
    /// The copy, at the same place. It is made for the first draft, and again after it has failed.
    lookahead: Option<Matcher>,
    /// The part of the current step's draft that the reply may still follow, last token first.
    pending_draft: Vec<u32>,
    forced_in_step: usize,
    fuel_spent: u64,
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
        Ok(Self {
            matcher,
            lookahead: None,
            pending_draft: Vec::new(),
            forced_in_step: 0,
            fuel_spent: 0,
            shunned,
            masks: Vec::new(),
        })
    }

    /// How many leading tokens of a draft the grammar allows.
    pub fn allowed_length(&mut self, draft: &[u32]) -> usize {
        if draft.is_empty() {
            return 0;
        }
        let lookahead = self.lookahead.get_or_insert_with(|| self.matcher.deep_clone());
        lookahead.validate_tokens(draft).unwrap_or(0)
    }

    /// Works out the masks for the next token, and for the one after each token of the draft.
    pub fn prepare(&mut self, draft: &[u32]) -> Result<(), Error> {
        self.forced_in_step = 0;
        self.pending_draft = draft.iter().rev().copied().collect();
        self.masks = vec![self.next_mask()?];
        // A fresh copy fails only where `matcher` will, so the masks that it lacks are never read.
        if !draft.is_empty() && !self.look_ahead(draft) && !self.look_ahead(draft) {
            self.masks.resize(draft.len() + 1, Mask::alloc(self.masks[0].len()));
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
        if self.matcher.is_stopped() {
            return Ok(true);
        }
        self.lookahead.take_if(|lookahead| lookahead.consume_token(token).is_err());
        if self.pending_draft.pop() == Some(token) {
            // Without the draft, the next step would have asked for this.
            self.next_mask()?;
        } else {
            self.pending_draft.clear();
        }
        Ok(false)
    }

    /// The next token, if the grammar leaves no choice.
    pub fn forced(&mut self) -> Option<u32> {
        self.forced_in_step += 1;
        if self.forced_in_step > FORCED_TOKENS_PER_STEP {
            return None;
        }
        self.matcher.compute_ff_tokens().first().copied()
    }

    fn next_mask(&mut self) -> Result<Mask, Error> {
        let mask = self.matcher.compute_mask_or_eos().map_err(refusal)?;
        self.fuel_spent += self.matcher.last_step_stats().map_err(refusal)?.lexer_cost;
        if self.fuel_spent > FUEL_PER_REPLY {
            return Err(refusal("It can match this much text in too many ways."));
        }
        Ok(mask)
    }

    /// Puts the masks after the draft's tokens behind the first. Returns whether all went well;
    /// if not, the copy is dropped.
    fn look_ahead(&mut self, draft: &[u32]) -> bool {
        let mut lookahead = self.lookahead.take().unwrap_or_else(|| self.matcher.deep_clone());
        self.masks.truncate(1);
        for &token in draft {
            match lookahead.consume_token(token).and_then(|()| lookahead.compute_mask_or_eos()) {
                Ok(mask) => self.masks.push(mask),
                Err(_) => return false,
            }
        }
        // A lexer that fails within forced text says so only at the next token, so one is tried.
        let is_sound = lookahead.rollback(draft.len()).is_ok()
            && lookahead.consume_token(draft[0]).is_ok()
            && lookahead.rollback(1).is_ok();
        lookahead.invalidate_bias_cache();
        self.lookahead = is_sound.then_some(lookahead);
        is_sound
    }
}

fn refusal(cause: impl Display) -> Error {
    let cause = cause.to_string().replace("<non-verbose/>", "");
    let cause: Vec<char> = cause.split("<backtrace>").next().unwrap_or("").trim().chars().collect();
    if cause.len() <= MESSAGE_CHARS {
        return Error::Constraint(String::from_iter(cause));
    }
    let (start, end) = (&cause[..MESSAGE_CHARS / 2], &cause[cause.len() - MESSAGE_CHARS / 2..]);
    Error::Constraint(format!("{} ... {}", String::from_iter(start), String::from_iter(end)))
}
