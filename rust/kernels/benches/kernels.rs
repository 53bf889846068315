//! Each kernel's speed on all cores, beside this machine's limits.
//!
//! `one token` streams matrices far larger than the caches and reports bytes a second. `128 tokens`
//! and `attention` report multiply-adds a second, as elements. `CITRIC_ISA` picks the kernels.

use std::hint::black_box;
use std::time::{Duration, Instant};

use citric_formats::{Format, Levels, Trellis};
use citric_kernels::attention::{self, CacheType, HeadLayout, Queries};
use citric_kernels::check::random_row;
use citric_kernels::matrix::{Layout, STRIP, Scratch};
use citric_kernels::signs::{self, BAND, Tables};
use citric_kernels::{Floats, Inputs, Isa, Rounding};
use citric_pool::{HugeBuffer, PerWorker, Pool, Team};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const COLS: usize = 2048;
const STREAMED_BYTES: usize = 400 << 20;

const KERNELS: [(&str, Format, Rounding); 17] = [
    ("ternary", Format::Ternary { group: None }, Rounding::Token { floor: 1e-5 }),
    ("trellis2", Format::Trellis(Trellis::Bits2), Rounding::BoundedToken),
    ("trellis3", Format::Trellis(Trellis::Bits3), Rounding::BoundedToken),
    ("trellis4", Format::Trellis(Trellis::Bits4), Rounding::BoundedToken),
    ("trellis5", Format::Trellis(Trellis::Bits5), Rounding::BoundedToken),
    ("ternary groups", Format::Ternary128, Rounding::Groups),
    ("binary", Format::Binary, Rounding::Groups),
    ("q2 affine", Format::Q2Affine, Rounding::Blocks),
    ("q3", Format::Q3, Rounding::Blocks),
    ("q4", Format::Q4, Rounding::Blocks),
    ("table", Format::Table4(Levels::Iq4), Rounding::Blocks),
    ("fp4", Format::Fp4, Rounding::Blocks),
    ("q4 affine", Format::Q4Affine, Rounding::Blocks),
    ("q5", Format::Q5, Rounding::Blocks),
    ("q5 affine", Format::Q5Affine, Rounding::Blocks),
    ("q6", Format::Q6, Rounding::Blocks),
    ("q8", Format::Q8, Rounding::Blocks),
];

fn noise(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// A matrix and some inputs for it.
struct Product {
    layout: Layout,
    bytes: HugeBuffer,
    words: Vec<f32>,
    rounding: Rounding,
    spaces: PerWorker<(Scratch, Floats)>,
}

impl Product {
    fn new(
        isa: Isa,
        format: Format,
        rounding: Rounding,
        bytes: usize,
        tokens: usize,
        threads: usize,
    ) -> Self {
        let strip = Layout::new(isa, Some(format), STRIP, COLS);
        let mut panels = vec![0; strip.bytes()];
        let rng = &mut fastrand::Rng::with_seed(1);
        strip.pack_with(&mut panels, &mut random_row(format, COLS, false, rng), |_, row| {
            *row = random_row(format, COLS, false, rng);
        });
        let layout = Layout::new(isa, Some(format), bytes / strip.bytes() * STRIP, COLS);
        let mut bytes = HugeBuffer::new(layout.bytes()).expect("there is memory");
        bytes.chunks_exact_mut(panels.len()).for_each(|chunk| chunk.copy_from_slice(&panels));
        let mut row = vec![0.0; rounding.row_words(COLS)];
        isa.round(rounding, &noise(COLS), &mut row);
        Self {
            layout,
            bytes,
            words: row.repeat(tokens),
            rounding,
            spaces: PerWorker::new(threads, Default::default),
        }
    }

    fn run(&self, team: &Team) {
        let inputs = Inputs::new(&self.words, COLS, self.rounding);
        team.for_each(self.layout.strips(), |strip, worker| {
            let (scratch, sums) = &mut *self.spaces.get(worker);
            let sums = sums.resize(inputs.tokens() * STRIP).as_chunks_mut().0;
            self.layout.multiply(&self.bytes, strip, inputs, sums, scratch);
        });
    }
}

fn read(isa: Isa, bytes: &[u8], team: &Team) {
    let share = bytes.len() / team.threads() / 64 * 64;
    team.for_each(team.threads(), |part, _| _ = isa.read_memory(&bytes[part * share..][..share]));
}

fn time(run: impl Fn()) -> Duration {
    let start = Instant::now();
    run();
    start.elapsed()
}

/// Measures what `prepare` returns. It is called only if the benchmark is chosen.
fn measure<R: Fn(&Team) + Sync>(
    criterion: &mut Criterion,
    pool: &Pool,
    [group, name]: [&str; 2],
    work: Throughput,
    prepare: impl Fn() -> R,
) {
    let mut run = None;
    criterion.benchmark_group(group).throughput(work).bench_function(name, |bencher| {
        let run = &*run.get_or_insert_with(&prepare);
        bencher.iter_custom(|rounds| pool.run(|team| time(|| (0..rounds).for_each(|_| run(team)))));
    });
}

fn kernels(criterion: &mut Criterion) {
    let (isa, pool) =
        (Isa::from_env().expect("CITRIC_ISA is valid"), &Pool::new(None).expect("the pool starts"));
    let threads = pool.threads();
    println!("{} on {threads} threads", isa.name());
    let streamed = || Throughput::BytesDecimal(STREAMED_BYTES as u64);
    let filled = || {
        let mut bytes = HugeBuffer::new(STREAMED_BYTES).expect("there is memory");
        bytes.fill(0x3c);
        bytes
    };

    measure(criterion, pool, ["limits", "read"], streamed(), || {
        let bytes = filled();
        move |team: &Team| read(isa, &bytes, team)
    });
    let peak = Throughput::Elements((threads * isa.multiply_add_peak(1 << 18)) as u64);
    measure(criterion, pool, ["limits", "multiply-adds"], peak, || {
        |team: &Team| team.for_each(threads, |_, _| _ = isa.multiply_add_peak(1 << 18))
    });

    for (name, format, rounding) in KERNELS {
        measure(criterion, pool, ["one token", name], streamed(), || {
            let product = Product::new(isa, format, rounding, STREAMED_BYTES, 1, threads);
            // A shared machine's read rate drifts, so the share comes from alternating runs.
            let mut shares: Vec<f64> = pool.run(|team| {
                let share = |_| {
                    time(|| read(isa, &product.bytes, team))
                        .div_duration_f64(time(|| product.run(team)))
                };
                (0..15).map(share).collect()
            });
            shares.sort_by(f64::total_cmp);
            println!("{name}: {:.0}% of the read rate", 100.0 * shares[shares.len() / 2]);
            move |team: &Team| product.run(team)
        });
    }
    for tokens in [4, 128] {
        for (name, format, rounding) in KERNELS {
            let bytes = STREAMED_BYTES / 4;
            let rows = bytes / Layout::new(isa, Some(format), STRIP, COLS).bytes() * STRIP;
            let work = Throughput::Elements((rows * COLS * tokens) as u64);
            measure(criterion, pool, [&format!("{tokens} tokens"), name], work, || {
                let product = Product::new(isa, format, rounding, bytes, tokens, threads);
                move |team: &Team| product.run(team)
            });
        }
    }

    measure(criterion, pool, ["one token", "signs"], streamed(), || {
        let (bytes, mut tables, chunk) =
            (filled(), [Tables::default()], 8 * signs::band_bytes(COLS));
        tables[0].set(&noise(COLS));
        move |team: &Team| {
            team.for_each(bytes.len() / chunk, |item, _| {
                isa.add_sign_products(
                    &bytes[item * chunk..][..chunk],
                    &tables,
                    black_box(&mut [0.0; 8 * BAND]),
                );
            });
        }
    });

    let (head_dim, positions, kv_heads, heads) = (64, 4096, 128, 3);
    for (cache_type, tokens) in
        [CacheType::F16, CacheType::Int8].into_iter().flat_map(|t| [(t, 1), (t, 16)])
    {
        let work =
            Throughput::Elements((2 * head_dim * positions * kv_heads * heads * tokens) as u64);
        measure(
            criterion,
            pool,
            ["attention", &format!("{cache_type:?}, {tokens} tokens")],
            work,
            || {
                let layout = HeadLayout { isa, cache_type, head_dim };
                let (bytes, values) = (filled(), noise(tokens * heads * head_dim));
                let spaces: PerWorker<(attention::Scratch, Floats)> =
                    PerWorker::new(threads, Default::default);
                move |team: &Team| {
                    team.for_each(kv_heads, |head, worker| {
                        let page = |page: usize| {
                            &bytes[(page * kv_heads + head) * layout.page_bytes()..]
                                [..layout.page_bytes()]
                        };
                        let (scratch, states) = &mut *spaces.get(worker);
                        let queries = Queries {
                            values: &values,
                            heads,
                            position: positions - tokens,
                            window: None,
                        };
                        layout.attend(
                            queries,
                            0..positions,
                            &page,
                            states.resize(tokens * heads * layout.state_len()),
                            scratch,
                        );
                    });
                }
            },
        );
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(600))
        .nresamples(2000);
    targets = kernels
}
criterion_main!(benches);
