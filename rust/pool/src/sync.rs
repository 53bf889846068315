//! The primitives of the pool's protocol. Under `--cfg loom` they are loom's, which let the tests in
//! `loom_tests.rs` try the orders in which threads can meet.

#[cfg(loom)]
pub use loom::sync::{Condvar, Mutex, atomic};
#[cfg(not(loom))]
pub use std::sync::{Condvar, Mutex, atomic};

/// Stands between a `SeqCst` write and a `SeqCst` read of another atomic. The language keeps the two
/// in order, but loom treats such accesses as only `AcqRel`, and has to be told with a fence.
#[inline(always)]
pub fn order_for_loom() {
    #[cfg(loom)]
    atomic::fence(atomic::Ordering::SeqCst);
}

/// Keeps a value on cache lines of its own. Some CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);
