//! Replays recorded greedy replies through the drafter, to tune it without running a model.
//!
//! ```sh
//! python benches/speculation.py record question.jsonl > replies.jsonl
//! cargo run --release --example replay -- replies.jsonl [DRAFT_LENGTH]
//! ```
//!
//! A recording has no rows for rejected drafts, so the engine has a little more to recycle.

use std::collections::BTreeMap;
use std::error::Error;

use citric_engine::backend::Candidate;
use citric_engine::draft::{Drafter, Writer};

#[derive(serde::Deserialize)]
struct Recording {
    category: String,
    prompt: Vec<u32>,
    /// For each token of the reply, the best tokens and their log-probabilities.
    leaders: Vec<Vec<(u32, f32)>>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let path = args.next().ok_or("usage: replay RECORDING [DRAFT_LENGTH]")?;
    let length = args.next().map_or(Ok(4), |length| length.parse())?;

    let mut drafter = Drafter::default();
    let mut totals = BTreeMap::<String, (usize, usize)>::new();
    for line in std::fs::read_to_string(path)?.lines() {
        let recording: Recording = serde_json::from_str(line)?;
        let steps = replay(&mut drafter, &recording, length);
        for name in [&recording.category, "overall"] {
            let total = totals.entry(name.into()).or_default();
            *total = (total.0 + recording.leaders.len(), total.1 + steps);
        }
    }
    for (category, (tokens, steps)) in totals {
        println!("{category:16}{:.3} tokens a step", tokens as f64 / steps as f64);
    }
    println!("weights: {:.2?}", Vec::from_iter(drafter.weights()));
    Ok(())
}

/// Returns the steps that the reply takes.
fn replay(drafter: &mut Drafter, recording: &Recording, length: usize) -> usize {
    let mut writer = Writer::new(recording.prompt.len(), 0.0, 0);
    let mut tokens = recording.prompt.clone();
    let (mut rest, mut steps) = (&recording.leaders[..], 0);
    while !rest.is_empty() {
        let known = tokens.len();
        let room = if steps == 0 { 0 } else { length.min(rest.len() - 1) };
        for leaders in &rest[..room] {
            match drafter.guess(&writer, &tokens) {
                Some(guess) if guess.token == leaders[0].0 => tokens.push(guess.token),
                _ => break,
            }
        }
        let rows;
        (rows, rest) = rest.split_at(tokens.len() - known + 1);
        tokens.truncate(known);
        for leaders in rows {
            let leaders =
                Vec::from_iter(leaders.iter().map(|&(token, logit)| Candidate { token, logit }));
            drafter.learn(&mut writer, &tokens, leaders[0].token);
            drafter.recycle(&tokens, &leaders);
            tokens.push(leaders[0].token);
        }
        steps += 1;
    }
    steps
}
