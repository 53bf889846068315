//! QTEA's ternary product in two forms, for one token on one core.
//!
//! `look-up` is QTEA's own: a table of all 243 signed sums for every five activations, indexed by
//! the stored bytes. `multiply` is the kernel in use, which also does the offsets and residuals.

use std::hint::black_box;

use citric_formats::{Format, QTEA_GROUP};
use citric_kernels::check::random_row;
use citric_kernels::matrix::{Layout, STRIP, Scratch};
use citric_kernels::{Inputs, Isa, Rounding};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const ROWS: usize = 4096;
const COLS: usize = 4096;
const GROUPS: usize = COLS / QTEA_GROUP;
const GROUP_BYTES: usize = QTEA_GROUP.div_ceil(5);
const FORMAT: Format = Format::Qtea { salient: 256 };

/// `trits` and `alphas` go group by group, so that a group's tables stay in the L1 cache.
fn look_up(trits: &[[u8; GROUP_BYTES]], alphas: &[f32], x: &[f32], sums: &mut [f32]) {
    sums.fill(0.0);
    let mut tables = [[0.0_f32; 256]; GROUP_BYTES];
    for ((trits, alphas), x) in
        trits.chunks(ROWS).zip(alphas.chunks(ROWS)).zip(x.chunks(QTEA_GROUP))
    {
        for (table, five) in tables.iter_mut().zip(x.chunks(5)) {
            table[0] = -five.iter().sum::<f32>();
            for (x, known) in five.iter().zip([1, 3, 9, 27, 81]) {
                (known..3 * known).for_each(|byte| table[byte] = table[byte - known] + x);
            }
        }
        for ((sum, bytes), alpha) in sums.iter_mut().zip(trits).zip(alphas) {
            let mut chains = [0.0; 4];
            for (index, (table, &byte)) in tables.iter().zip(bytes).enumerate() {
                chains[index % 4] += table[usize::from(byte)];
            }
            *sum += alpha * ((chains[0] + chains[1]) + (chains[2] + chains[3]));
        }
    }
}

fn forms(criterion: &mut Criterion) {
    let (isa, rng) =
        (Isa::from_env().expect("CITRIC_ISA is valid"), &mut fastrand::Rng::with_seed(1));
    let layout = Layout::new(isa, Some(FORMAT), ROWS, COLS);
    let mut bytes = vec![0; layout.bytes()];
    let (mut trits, mut alphas) = (vec![[0; GROUP_BYTES]; GROUPS * ROWS], vec![0.0; GROUPS * ROWS]);
    layout.pack_with(&mut bytes, &mut random_row(FORMAT, COLS, false, rng), |row, coded| {
        *coded = random_row(FORMAT, COLS, false, rng);
        for (group, codes) in coded.codes.chunks(QTEA_GROUP).enumerate() {
            alphas[group * ROWS + row] = coded.scales[group];
            for (byte, five) in trits[group * ROWS + row].iter_mut().zip(codes.chunks(5)) {
                *byte = five.iter().rev().fold(0, |byte, code| 3 * byte + code);
            }
        }
    });

    // With zeros for the offsets and residuals, the two forms must agree.
    let rounding = Rounding::BlocksAndFloats(FORMAT.float_cols(COLS).iter().sum());
    let mut x: Vec<f32> = (0..COLS).map(|_| rng.f32() - 0.5).collect();
    x.resize(COLS + rounding.floats(), 0.0);
    let (mut words, mut scratch) = (vec![0.0; rounding.row_words(COLS)], Scratch::default());
    let (mut looked_up, mut multiplied) = (vec![0.0; ROWS], vec![[0.0; STRIP]; ROWS / STRIP]);
    let mut multiply = |sums: &mut [[f32; STRIP]]| {
        isa.round(rounding, black_box(&x), &mut words);
        for (strip, sums) in sums.chunks_mut(1).enumerate() {
            layout.multiply(&bytes, strip, Inputs::new(&words, COLS, rounding), sums, &mut scratch);
        }
    };
    multiply(&mut multiplied);
    look_up(&trits, &alphas, &x[..COLS], &mut looked_up);
    assert!(looked_up.iter().zip(multiplied.as_flattened()).all(|(a, b)| (a - b).abs() < 0.2));

    let mut group = criterion.benchmark_group("qtea");
    group.throughput(Throughput::Elements((ROWS * COLS) as u64));
    group.bench_function("multiply", |bencher| bencher.iter(|| multiply(&mut multiplied)));
    group.bench_function("look-up", |bencher| {
        bencher.iter(|| look_up(&trits, &alphas, black_box(&x[..COLS]), &mut looked_up))
    });
}

criterion_group!(benches, forms);
criterion_main!(benches);
