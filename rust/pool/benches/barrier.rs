//! The fixed costs of parallelism: one phase, and waking the pool.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use citric_pool::Pool;
use criterion::{Criterion, criterion_group, criterion_main};

fn latency(criterion: &mut Criterion) {
    let pool = Pool::new(None).expect("the pool starts");
    let threads = pool.threads();
    criterion.bench_function(&format!("barrier, {threads} threads"), |bencher| {
        bencher.iter_custom(|phases| {
            pool.run(|team| {
                let arrived = AtomicUsize::new(0);
                let start = Instant::now();
                for phase in 1..=phases as usize {
                    // The items wait for each other, or the leader would do them all itself.
                    team.for_each(threads, |_, _| {
                        arrived.fetch_add(1, Relaxed);
                        while arrived.load(Relaxed) < phase * threads {
                            std::hint::spin_loop();
                        }
                    });
                }
                start.elapsed()
            })
        });
    });
    criterion.bench_function("broadcast", |bencher| bencher.iter(|| pool.run(|_| ())));
}

criterion_group!(benches, latency);
criterion_main!(benches);
