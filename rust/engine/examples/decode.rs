//! Times decoding with no Python in the way.
//!
//! ```sh
//! echo 1 | cargo run --release --example decode -- MODEL CACHE_DIR THREADS TOKENS
//! ```
//!
//! Each line of input is a prompt of token ids. It decodes TOKENS greedy tokens, with the sketch
//! head and no drafts, and prints the tokens a second. So a caller can interleave its own runs.

use std::error::Error;
use std::ops::ControlFlow;
use std::time::Instant;

use citric_checkpoint::Checkpoint;
use citric_engine::{Engine, Params, Settings, Speculate};
use citric_model::{HeadChoice, Isa, Options};

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [model, cache_dir, threads, tokens] = &args[..] else {
        return Err("usage: decode MODEL CACHE_DIR THREADS TOKENS".into());
    };
    let options =
        Options { head: HeadChoice::Sketch, ..Options::new(Isa::from_env()?, cache_dir.into()) };
    let settings =
        Settings { threads: Some(threads.parse()?), prefix_cache: false, ..Settings::default() };
    let params = Params {
        max_tokens: tokens.parse()?,
        temperature: 0.0,
        speculate: Speculate::Fixed(0),
        ..Params::default()
    };
    let checkpoint = Checkpoint::open(model.as_ref())?;
    let (engine, _) =
        Engine::load(&checkpoint, None, &options, &settings, &|_, _, _| ControlFlow::Continue(()))?;

    for line in std::io::stdin().lines() {
        let prompt = line?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        let began = Instant::now();
        let reply = engine.submit(prompt, params.clone())?.result()?;
        println!("{:.2}", reply.tokens.len() as f64 / began.elapsed().as_secs_f64());
    }
    Ok(())
}
