//! The pool's protocol, under the schedules and the stale reads that loom can produce.
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test --target-dir target/loom -p citric-pool --lib loom_tests
//! ```
//!
//! Loom fails a test if threads deadlock, or if two touch a [`Cell`] with nothing to order them.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use loom::thread;

use crate::barrier::Barrier;
use crate::team::{Team, WorkQueue};

/// Plain memory, as a job's inputs and outputs are.
#[derive(Default)]
struct Cell(loom::cell::Cell<usize>);

// SAFETY: loom runs one thread at a time, and panics at an access that would have been a race.
unsafe impl Sync for Cell {}

/// Runs `test` under every schedule that interrupts a running thread at most `preemptions` times.
fn explore(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(test);
}

/// As `Pool::run`, on loom's threads. It returns only if dismissal reaches every follower.
fn run(threads: usize, lead: impl FnOnce(&Team)) {
    let queue = Arc::new(WorkQueue::new(&vec![1; threads]));
    let follow = |worker| {
        let queue = queue.clone();
        thread::spawn(move || queue.follow(worker))
    };
    let followers: Vec<_> = (1..threads).map(follow).collect();
    lead(&Team::new(&queue));
    followers.into_iter().for_each(|follower| follower.join().unwrap());
}

/// Runs a phase that adds `amount` to each cell, and returns which worker did each item.
fn add_to_each(team: &Team, cells: &[Cell], amount: usize) -> Vec<usize> {
    let before: Vec<_> = cells.iter().map(|cell| cell.0.get()).collect();
    let workers = Mutex::new(vec![0; cells.len()]);
    team.for_each(cells.len(), |item, worker| {
        cells[item].0.set(cells[item].0.get() + amount);
        workers.lock().unwrap()[item] = worker;
    });
    for (cell, before) in cells.iter().zip(before) {
        assert_eq!(cell.0.get(), before + amount, "each item runs once, with this phase's job");
    }
    workers.into_inner().unwrap()
}

#[test]
fn each_item_runs_once_whoever_claims_or_steals_it() {
    static SEEN: Mutex<BTreeSet<Vec<usize>>> = Mutex::new(BTreeSet::new());
    explore(4, || {
        run(2, |team| {
            let workers = add_to_each(team, &<[Cell; 4]>::default(), 1);
            SEEN.lock().unwrap().insert(workers);
        });
    });
    // The schedules included no stealing, some, and all of it by either worker.
    for workers in [[0, 0, 1, 1], [0, 0, 1, 0], [0, 1, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]] {
        assert!(SEEN.lock().unwrap().contains(&workers[..]), "{workers:?} never happened");
    }
}

#[test]
fn two_followers_share_a_phase() {
    explore(2, || run(3, |team| drop(add_to_each(team, &<[Cell; 3]>::default(), 1))));
}

#[test]
fn a_worker_that_is_late_for_one_phase_runs_the_job_of_the_next() {
    explore(3, || {
        run(2, |team| {
            let cells = <[Cell; 3]>::default();
            add_to_each(team, &cells[..2], 1);
            add_to_each(team, &cells, 10);
        });
    });
}

#[test]
fn every_worker_takes_its_turn() {
    explore(2, || {
        run(2, |team| {
            let cells = <[Cell; 2]>::default();
            team.on_each_worker(|worker| cells[worker].0.set(cells[worker].0.get() + 1));
            assert!(cells.iter().all(|cell| cell.0.get() == 1));
        });
    });
}

/// It takes four workers, since fewer look at every share. That many have too many schedules with
/// interruptions, so one begins where a late worker would: past its own share, at its neighbour's.
#[test]
fn a_worker_that_is_late_for_one_phase_steals_nobodys_turn() {
    explore(0, || {
        let (queue, cells) = (Arc::new(WorkQueue::new(&[1; 4])), <[Cell; 4]>::default());
        // Worker 2, whose share is robbed, comes last.
        for worker in [1, 3, 2] {
            let queue = queue.clone();
            thread::spawn(move || {
                if worker == 1 {
                    queue.drain(2, worker);
                }
                queue.follow(worker);
            });
        }
        Team::new(&queue).on_each_worker(|worker| cells[worker].0.set(cells[worker].0.get() + 1));
        assert!(cells.iter().all(|cell| cell.0.get() == 1));
    });
}

#[test]
fn followers_leave_when_no_phase_was_posted() {
    explore(4, || run(3, |_| ()));
}

#[test]
fn a_panic_reaches_the_leader_after_the_other_items_and_only_once() {
    explore(3, || {
        run(2, |team| {
            let cells = <[Cell; 2]>::default();
            let job = |item: usize, _| match item {
                0 => cells[0].0.set(1),
                _ => resume_unwind(Box::new("broken")),
            };
            let panic = catch_unwind(AssertUnwindSafe(|| team.for_each(2, job))).unwrap_err();
            assert_eq!((panic.downcast_ref(), cells[0].0.get()), (Some(&"broken"), 1));
            add_to_each(team, &cells, 1);
        });
    });
}

#[test]
fn a_sleeper_wakes_at_its_count_and_sees_what_came_before() {
    explore(4, || {
        let shared = Arc::new((Barrier::new(2), <[Cell; 2]>::default()));
        for index in 0..2 {
            let shared = shared.clone();
            thread::spawn(move || {
                shared.1[index].0.set(7);
                shared.0.arrive(index, 1);
            });
        }
        assert_eq!(shared.0.wait(2), 2);
        assert!(shared.1.iter().all(|cell| cell.0.get() == 7));
    });
}
