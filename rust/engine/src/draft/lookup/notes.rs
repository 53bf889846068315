//! What the lookup drafter keeps for each request.

use std::collections::HashMap;

use super::suffix::SuffixIndex;

/// A row's best tokens in falling order, each with its share of their probability.
pub(super) type Forecast = Vec<(u32, f32)>;

/// What the drafter knows about one request besides its tokens.
pub(super) struct Notes {
    pub prompt_len: usize,
    pub temperature: f32,
    pub seed: u64,
    pub index: SuffixIndex,
    /// The probability that each token has had so far without being chosen. What the model nearly
    /// said, it often says later.
    pub passed_over: HashMap<u32, f32>,
    /// The forecast after the latest rejected token, and the position it is for. The true token is
    /// often a near synonym, followed by the same thing.
    pub near_miss: Option<(usize, Forecast)>,
}

impl Notes {
    pub fn new(prompt_len: usize, temperature: f32, seed: u64) -> Self {
        Self {
            prompt_len,
            temperature,
            seed,
            index: SuffixIndex::default(),
            passed_over: HashMap::new(),
            near_miss: None,
        }
    }

    pub fn samples(&self) -> bool {
        self.temperature > 0.0
    }
}
