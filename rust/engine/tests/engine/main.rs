//! The engine, run on a fake model.

mod equivalence;
mod evaluation;
mod failures;
mod fake;
mod heads;
mod memory;
mod recurrent;
mod replies;
mod scheduling;

use citric_engine::{Engine, Params, Settings, Speculate, Stats, Usage};

const GLOBAL: &[Option<usize>] = &[None];
const MIXED: &[Option<usize>] = &[Some(8), None];

/// Greedy, without drafts.
fn plain(max_tokens: usize) -> Params {
    Params { max_tokens, temperature: 0.0, speculate: Speculate::Fixed(0), ..Params::default() }
}

fn with_pages(pages: usize) -> Settings {
    Settings { kv_budget: Some(pages * fake::PAGE_BYTES), ..Settings::default() }
}

fn generate(engine: &Engine, prompt: &[u32], params: Params) -> (Vec<u32>, Stats) {
    let request = engine.submit(prompt.to_vec(), params).unwrap();
    (request.result().unwrap().tokens, request.stats().unwrap())
}

fn usage(engine: &Engine) -> Usage {
    engine.usage().unwrap().get().unwrap()
}
