//! Replaces one file of a tiny model, then loads the model and generates with it.
//!
//! `files.txt` in the working folder has a line for each file: the file, and what to load.
//! An input's first byte picks the line, its second the `weights` option, and the rest is the file.

#![no_main]

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use citric_checkpoint::Checkpoint;
use citric_engine::{Engine, Params, Settings};
use citric_model::{Isa, Options, Precision};

const CACHE: &str = "cache";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [line, weights, contents @ ..] = input else { return };
    let list = fs::read_to_string("files.txt").unwrap();
    let lines: Vec<_> = list.lines().map(|line| line.split_once(' ').unwrap()).collect();
    let (file, model) = lines[usize::from(*line) % lines.len()];
    let weights =
        [Precision::Q8, Precision::F32, Precision::Auto, Precision::Q4][usize::from(weights % 4)];

    let sound = fs::read(file).unwrap();
    fs::write(file, contents).unwrap();
    let result = generate(model.as_ref(), weights);
    fs::write(file, &sound).unwrap();
    let _ = fs::remove_dir_all(CACHE);
    if contents == sound {
        result.expect("the seeds are models");
    }
});

fn generate(model: &Path, weights: Precision) -> Result<(), Box<dyn std::error::Error>> {
    let options = Options { weights, ..Options::new(Isa::from_env()?, CACHE.into()) };
    let settings = Settings { threads: Some(1), ..Settings::default() };
    let checkpoint = Checkpoint::open(model)?;
    let (engine, _) =
        Engine::load(&checkpoint, None, &options, &settings, &|_, _, _| ControlFlow::Continue(()))?;
    let params = Params { max_tokens: 3, seed: Some(0), ..Params::default() };
    engine.submit(vec![0, 1], params)?.result()?;
    Ok(())
}
