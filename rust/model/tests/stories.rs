//! A real model through every instruction set. It needs no Python, so emulated CPUs run it too.

use std::ops::ControlFlow;
use std::path::Path;

use citric_checkpoint::Checkpoint;
use citric_model::{HeadChoice, Isa, KvChoice, Model, Options, PAGE_TOKENS, Precision, Span};
use citric_pool::{Pool, Team};

/// The best token after each of `tokens`, the first half as a prompt and the rest one by one.
fn predictions(model: &mut Model, team: &Team, tokens: &[u32]) -> Vec<u32> {
    let pages = [vec![Some(model.allocate_page(0).unwrap())]];
    let (vocab, mut best) = (model.config().vocab_size, Vec::new());
    let (prompt, rest) = tokens.split_at(tokens.len() / 2);
    for tokens in [prompt].into_iter().chain(rest.chunks(1)) {
        let (position, outputs) = (best.len(), tokens.len());
        model
            .forward(
                team,
                &[Span {
                    tokens,
                    position,
                    pages: &pages,
                    state: None,
                    outputs,
                    drafted: 0,
                    is_fork: false,
                }],
            )
            .unwrap();
        for logits in model.logits(team, &Vec::from_iter(0..outputs)).unwrap().chunks(vocab) {
            best.push((0..vocab).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32);
        }
    }
    best
}

#[test]
fn stories260k_gives_its_greedy_tokens() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(3).unwrap().join("shared");
    if !shared.is_dir() {
        return eprintln!("skipped: needs the test data in ../shared");
    }
    let folder = shared.join("data/stories260k");
    let ids = std::fs::read_to_string(folder.join("greedy200.ids")).unwrap();
    let ids = ids.split_whitespace().take(PAGE_TOKENS).map(|id| id.parse().unwrap());
    let text: Vec<u32> = [1].into_iter().chain(ids).collect();
    let checkpoint = Checkpoint::open(&folder.join("stories260k-f32.gguf")).unwrap();
    let cache = tempfile::tempdir().unwrap();
    for isa in Isa::available() {
        for weights in [Precision::F32, Precision::Q8] {
            let options = Options {
                weights,
                head: HeadChoice::Exact,
                kv: KvChoice::F16,
                ..Options::new(isa, cache.path().into())
            };
            let found = Pool::new(Some(2)).unwrap().run(|team| {
                let quiet = |_: &str, _, _| ControlFlow::Continue(());
                let mut model = Model::load(&checkpoint, &options, team, &quiet).unwrap();
                predictions(&mut model, team, &text[..PAGE_TOKENS])
            });
            assert_eq!(found, text[1..], "{} with {weights:?}", isa.name());
        }
        println!("stories260k ran on {}", isa.name());
    }
}
