//! A model without tensors that still depends on its cache.
//!
//! Each position stores a hash of all the tokens up to it, and a row's logits mix the hashes of
//! every position that it can see. A stale, foreign or missing page changes the answer or panics.
//! A recurrent state holds that hash too, but only for the positions that a span may start at.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use citric_engine::backend::{
    Backend, CacheGroup, Candidate, Costs, Isa, MAX_PENDING, PAGE_TOKENS, PageId, Rescorer, Scan,
    Shape, Sketch, Span,
};
use citric_engine::{Engine, Error, Settings};
use citric_pool::Team;

pub const VOCAB: usize = 96;
pub const CONTEXT: usize = 1024;
pub const PAGE_BYTES: usize = 1000;

/// Tokens that the model never chooses, and that break it.
pub const PANIC: u32 = VOCAB as u32 - 1;
pub const NAN: u32 = VOCAB as u32 - 2;

/// Calls that it takes to lay out the exact head beside a sketch.
pub const SLICES: usize = 5;

/// What the model has been asked to do.
#[derive(Default)]
pub struct Log {
    /// For each step, the position and the length of each span.
    pub steps: Vec<Vec<(usize, usize)>>,
    pub exact_rows: usize,
    pub sketch_rows: usize,
    pub scans: usize,
    /// The outputs of the latest step that had a token rescored.
    pub rescored: BTreeSet<usize>,
    /// For each slice of the exact head, the steps that came before it.
    pub slices: Vec<usize>,
    /// How many tokens of each draft were accepted, where a state went on after one that was not.
    pub rollbacks: BTreeSet<usize>,
    pub pages: usize,
    pub peak_pages: usize,
}

pub struct Fake {
    windows: Vec<Option<usize>>,
    pub has_sketch: bool,
    state_bytes: usize,
    /// Added to the sketch's bounds. Below 0, some are wrong.
    pub margin: f32,
    /// Of one row. By default the sketch gives up on some positions, and not on most.
    pub rescoring_cost: f32,
    pub slice_time: Duration,
    pub page_bytes: usize,
    /// Allocations fail beyond this many pages.
    pub memory_pages: usize,
    pages: HashMap<(usize, PageId), [u64; PAGE_TOKENS]>,
    allocations: u32,
    /// The latest token and the hash of the cache, for each output.
    outputs: Vec<(u32, u64)>,
    hidden_states: Vec<[f32; 2]>,
    logits: Vec<f32>,
    log: Arc<Mutex<Log>>,
    gate: Option<(Sender<()>, Receiver<()>)>,
}

/// Holds each step at its start. Dropping it lets the model run free.
pub struct Gate {
    arrivals: Receiver<()>,
    permits: Sender<()>,
}

impl Gate {
    /// Waits until a step has been planned and is held.
    pub fn hold(&self) {
        self.arrivals.recv().unwrap();
    }

    /// Lets the held step run, and holds the next.
    pub fn step(&self) {
        self.permits.send(()).unwrap();
        self.hold();
    }
}

pub fn hash(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0x2545_f491_4f6c_dd1d);
    (x ^ (x >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 7
}

/// Ordinary tokens, the same for the same `seed`.
pub fn text(seed: u64, len: usize) -> Vec<u32> {
    (0..len as u64).map(|position| (hash(seed, position) % 24) as u32).collect()
}

impl Fake {
    pub fn new(windows: &[Option<usize>]) -> Self {
        Self {
            windows: windows.to_vec(),
            has_sketch: false,
            state_bytes: 0,
            margin: 0.0,
            rescoring_cost: 0.04,
            slice_time: Duration::ZERO,
            page_bytes: PAGE_BYTES,
            memory_pages: usize::MAX,
            pages: HashMap::new(),
            allocations: 0,
            outputs: Vec::new(),
            hidden_states: Vec::new(),
            logits: Vec::new(),
            log: Arc::default(),
            gate: None,
        }
    }

    /// Makes it recurrent, with a state as large as this many pages, unless that is 0.
    pub fn with_state(self, pages: usize) -> Self {
        Self { state_bytes: pages * PAGE_BYTES, ..self }
    }

    pub fn gate(&mut self) -> Gate {
        let ((arrive, arrivals), (permits, permit)) = (channel(), channel());
        self.gate = Some((arrive, permit));
        Gate { arrivals, permits }
    }

    pub fn log(&self) -> Arc<Mutex<Log>> {
        self.log.clone()
    }

    pub fn start(self, settings: Settings) -> Engine {
        let threads = settings.threads.or(Some(1));
        Engine::start(&Settings { threads, ..settings }, |_| Ok(self)).unwrap()
    }

    fn cell(&mut self, span: &Span, group: usize, position: usize) -> &mut u64 {
        let id = span.pages[group][position / PAGE_TOKENS].expect("a visible page is missing");
        &mut self.pages.get_mut(&(group, id)).expect("the page was released")
            [position % PAGE_TOKENS]
    }

    /// Takes a span's state through it, and returns the hash after each token.
    fn recur(&mut self, span: &Span) -> Vec<u64> {
        let Some(id) = span.state else {
            assert_eq!(self.state_bytes, 0, "a span lacks its state");
            return vec![0; span.tokens.len()];
        };
        assert!(span.drafted < MAX_PENDING);
        let state = self.pages.get_mut(&(self.windows.len(), id)).expect("the state was released");
        let [first, count, known @ ..] = state;
        let mut hashes = vec![0];
        if span.position > 0 {
            let accepted = span.position - *first as usize;
            hashes[0] = known[..*count as usize][accepted];
            if (1..*count as usize - 1).contains(&accepted) {
                self.log.lock().unwrap().rollbacks.insert(accepted - 1);
            }
        }
        for (row, &token) in span.tokens.iter().enumerate() {
            hashes.push(hash(hashes[row], token.into()));
        }
        let settled = span.tokens.len() - 1 - span.drafted;
        (*first, *count) = ((span.position + settled) as u64, (hashes.len() - settled) as u64);
        known[..*count as usize].copy_from_slice(&hashes[settled..]);
        hashes.split_off(1)
    }

    /// Fills the start of a fork's first page.
    fn inherit(&mut self, trunk: &Span, fork: &Span) {
        for position in fork.position / PAGE_TOKENS * PAGE_TOKENS..fork.position {
            for group in 0..self.windows.len() {
                *self.cell(fork, group, position) = *self.cell(trunk, group, position);
            }
        }
    }

    fn all_logits(&self, outputs: &[usize]) -> Vec<f32> {
        let row = |&output| (0..VOCAB as u32).map(move |token| self.logit(output, token));
        outputs.iter().flat_map(row).collect()
    }

    /// Mostly a function of the latest token, so that drafts are often right, but not always.
    fn logit(&self, output: usize, token: u32) -> f32 {
        let (latest, state) = self.outputs[output];
        let habit = f32::from(u64::from(token) == hash(7, latest.into()) % 24);
        let whim = (hash(state, token.into()) % 4096) as f32 / 1024.0;
        match (latest, token) {
            (NAN, _) => f32::NAN,
            (_, NAN | PANIC) => -1e4,
            _ => 3.0 * habit + whim,
        }
    }
}

impl Backend for Fake {
    fn shape(&self) -> Shape {
        let group = |&window| CacheGroup { window, page_bytes: self.page_bytes };
        Shape {
            vocab_size: VOCAB,
            context: CONTEXT,
            draft_head: None,
            cache_groups: self.windows.iter().map(group).collect(),
            state_bytes: self.state_bytes,
            bytes_per_token: 1,
            experts: Default::default(),
            suppressed_tokens: Vec::new(),
            sketch: self.has_sketch.then_some(Sketch {
                costs: Costs { scan: 0.2, refine: 0.001, rescore: self.rescoring_cost },
                shortlist: None,
            }),
            isa: Isa::from_env().unwrap(),
        }
    }

    fn allocate_page(&mut self, group: usize) -> Result<PageId, Error> {
        if self.pages.len() == self.memory_pages {
            return Err(Error::Model("out of memory".into()));
        }
        self.allocations += 1;
        let id = PageId(self.allocations);
        self.pages.insert((group, id), [id.0.into(); PAGE_TOKENS]);
        let mut log = self.log.lock().unwrap();
        log.pages = self.pages.len();
        log.peak_pages = log.peak_pages.max(log.pages);
        Ok(id)
    }

    fn release_page(&mut self, group: usize, page: PageId) {
        self.pages.remove(&(group, page)).expect("the page was released twice");
        self.log.lock().unwrap().pages = self.pages.len();
    }

    fn copy_state(&mut self, from: PageId, to: PageId) {
        let state = self.pages[&(self.windows.len(), from)];
        *self.pages.get_mut(&(self.windows.len(), to)).expect("the state was released") = state;
    }

    fn forward(&mut self, team: &Team, spans: &[Span]) -> Result<(), Error> {
        let step = spans.iter().map(|span| (span.position, span.tokens.len())).collect();
        self.log.lock().unwrap().steps.push(step);
        if let Some((arrive, permit)) = &self.gate {
            let _ = arrive.send(());
            let _ = permit.recv();
        }
        let cursed = spans.iter().any(|span| span.tokens.contains(&PANIC));
        team.for_each(8, |item, _| assert!(!cursed || item < 7, "the cursed token"));

        self.outputs.clear();
        self.log.lock().unwrap().rescored.clear();
        let mut trunk = &spans[0];
        for span in spans {
            if span.is_fork {
                self.inherit(trunk, span);
            } else {
                trunk = span;
            }
            let recurrent = self.recur(span);
            for (row, &token) in span.tokens.iter().enumerate() {
                let position = span.position + row;
                let mut state = recurrent[row];
                for (group, window) in self.windows.clone().into_iter().enumerate() {
                    let before = position.checked_sub(1).map_or(0, |p| *self.cell(span, group, p));
                    *self.cell(span, group, position) = hash(before, token.into());
                    if row + span.outputs >= span.tokens.len() {
                        let first =
                            window.map_or(0, |window| (position + 1).saturating_sub(window));
                        state = (first..=position)
                            .fold(state, |state, p| hash(state, *self.cell(span, group, p)));
                    }
                }
                if row + span.outputs >= span.tokens.len() {
                    self.outputs.push((token, state));
                }
            }
        }
        let hidden = |&(token, state): &(u32, u64)| [token as f32, (state % 1024) as f32];
        self.hidden_states = self.outputs.iter().map(hidden).collect();
        Ok(())
    }

    fn hidden_state(&self, output: usize) -> &[f32] {
        &self.hidden_states[output]
    }

    fn logits(&mut self, _: &Team, outputs: &[usize]) -> Result<&mut [f32], Error> {
        assert!(outputs.len() <= 32, "too many rows of logits at once");
        assert!(self.exact_head_is_ready(), "this would stop every stream");
        self.log.lock().unwrap().exact_rows += outputs.len();
        self.logits = self.all_logits(outputs);
        Ok(&mut self.logits)
    }

    fn exact_head_is_ready(&self) -> bool {
        !self.has_sketch || self.log.lock().unwrap().slices.len() == SLICES
    }

    fn prepare_exact_head(&mut self, _: &Team) -> Result<(), Error> {
        std::thread::sleep(self.slice_time);
        let mut log = self.log.lock().unwrap();
        let steps = log.steps.len();
        log.slices.push(steps);
        Ok(())
    }

    fn scan(&mut self, _: &Team, outputs: &[usize]) -> Scan<'_> {
        let mut log = self.log.lock().unwrap();
        (log.sketch_rows, log.scans) = (log.sketch_rows + outputs.len(), log.scans + 1);
        drop(log);
        let logits = self.all_logits(outputs);
        self.logits = logits.iter().map(|&logit| bound(logit, 3.0) + self.margin).collect();
        let rescorer =
            Known { logits, outputs: outputs.into(), margin: self.margin, log: self.log() };
        (self.logits.chunks_mut(VOCAB).collect(), Box::new(rescorer))
    }
}

/// Up to `reach` above the logit.
fn bound(logit: f32, reach: f32) -> f32 {
    logit + reach * (hash(3, logit.to_bits().into()) % 100) as f32 / 100.0
}

struct Known {
    logits: Vec<f32>,
    outputs: Vec<usize>,
    margin: f32,
    log: Arc<Mutex<Log>>,
}

impl Rescorer for Known {
    fn refine(&self, row: usize, candidates: &mut [Candidate]) {
        for Candidate { token, logit } in candidates {
            *logit = bound(self.logits[row * VOCAB + *token as usize], 1.0) + self.margin;
        }
    }

    fn rescore(&self, row: usize, candidates: &mut [Candidate], _: usize) {
        self.log.lock().unwrap().rescored.insert(self.outputs[row]);
        for Candidate { token, logit } in candidates {
            *logit = self.logits[row * VOCAB + *token as usize];
        }
    }
}
