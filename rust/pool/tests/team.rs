use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::time::Duration;

use citric_pool::{HugeBuffer, PerWorker, Pool, PoolError};

#[test]
fn every_item_runs_once_even_with_more_threads_than_cores() {
    for threads in [1, 2, 3, 16] {
        Pool::new(Some(threads)).unwrap().run(|team| {
            for phase in 0..3000 {
                let mut values = vec![0; phase % 37];
                team.for_each_mut(&mut values, |item, value, _| *value += phase + item);
                assert!(values.into_iter().eq(phase..phase + phase % 37));
            }
        });
    }
}

#[test]
fn tiles_cover_the_grid_once() {
    let mut grid = vec![0; 7 * 11];
    Pool::new(Some(3)).unwrap().run(|team| {
        team.for_each_tile(&mut grid, 11, [3, 4], |mut tile, _| {
            for row in tile.rows() {
                for (col, cell) in tile.cols().zip(tile.row(row)) {
                    *cell += row * 11 + col;
                }
            }
        });
    });
    assert!(grid.into_iter().eq(0..77));
}

#[test]
fn sleeping_workers_wake_for_a_phase_and_wake_the_leader() {
    let meeting = Barrier::new(4);
    let mut workers = [0; 4];
    Pool::new(Some(4)).unwrap().run(|team| {
        std::thread::sleep(Duration::from_millis(20));
        team.for_each_mut(&mut workers, |_, seen, worker| {
            meeting.wait();
            std::thread::sleep(Duration::from_millis(10 * worker as u64));
            *seen = worker;
        });
    });
    workers.sort();
    assert_eq!(workers, [0, 1, 2, 3]);
}

#[test]
fn every_worker_takes_one_turn() {
    for threads in [1, 2, 7] {
        let turns = PerWorker::new(threads, || 0);
        Pool::new(Some(threads)).unwrap().run(|team| {
            (0..20).for_each(|_| team.on_each_worker(|worker| *turns.get(worker) += 1));
        });
        assert!((0..threads).all(|worker| *turns.get(worker) == 20));
    }
}

#[test]
fn a_recording_has_each_item_and_the_work_between_phases() {
    let pause = Duration::from_millis(5);
    let phases = Pool::new(Some(3)).unwrap().run(|team| {
        team.record(|| {
            team.for_each(4, |item, _| std::thread::sleep(pause * u32::from(item == 2)));
            team.for_each(1, |_, _| std::thread::sleep(pause));
        })
    });
    assert_eq!(Vec::from_iter(phases.iter().map(|phase| phase.items.len())), [4, 0]);
    assert!(phases[0].items[2] >= pause && phases[1].serial >= pause);
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
    let pool = Pool::new(Some(3)).unwrap();
    for bad in [0, 8] {
        let run = || pool.run(|team| team.for_each(9, |item, _| assert_ne!(item, bad)));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
    }
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(|_| panic!("in the leader")))).is_err());
    assert_eq!(pool.run(|team| team.map(3, |item| item * 2)), [0, 2, 4]);
}

#[test]
#[cfg(target_os = "linux")]
fn workers_stay_inside_the_affinity_mask() {
    let last = *core_affinity::get_core_ids().unwrap().last().unwrap();
    let confined = std::thread::spawn(move || {
        core_affinity::set_for_current(last);
        let pool = Pool::new(None).unwrap();
        (pool.threads(), pool.run(|_| core_affinity::get_core_ids().unwrap()))
    });
    assert_eq!(confined.join().unwrap(), (1, vec![last]));
}

#[test]
#[cfg(target_os = "linux")]
fn each_worker_is_pinned_to_a_cpu_of_its_own() {
    let pool = Pool::new(None).unwrap();
    let meeting = Barrier::new(pool.threads());
    let mut masks = pool.run(|team| {
        team.map(team.threads(), |_| {
            meeting.wait();
            core_affinity::get_core_ids().unwrap()
        })
    });
    assert!(masks.iter().all(|mask| mask.len() == 1));
    masks.sort();
    masks.dedup();
    assert_eq!(masks.len(), pool.threads());
}

#[test]
fn no_threads_is_an_error() {
    assert!(matches!(Pool::new(Some(0)), Err(PoolError::ThreadCount(0))));
}

#[test]
fn discarding_leaves_the_neighbours_alone() {
    let mut buffer = HugeBuffer::new(1 << 20).unwrap();
    buffer.fill(7);
    buffer.discard(100..300_000);
    assert!(buffer[..100].iter().chain(&buffer[300_000..]).all(|&byte| byte == 7));
}
