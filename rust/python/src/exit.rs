//! Leaving the interpreter while daemon threads are inside this module.
//!
//! Once Python finalises, it ends each thread that asks for the GIL by unwinding its stack. Where
//! Rust has called Python code, that aborts the process. So an exit waits for such calls to return,
//! and other threads begin no more of them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use pyo3::prelude::*;

use crate::waiting::wait_for_ever;

// The GIL orders all access to these.
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();
static CALLS: AtomicUsize = AtomicUsize::new(0);
/// The process that made those calls. A forked child has none of their threads to wait for.
static CALLER_PID: AtomicU32 = AtomicU32::new(0);

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    let atexit = module.py().import("atexit")?;
    atexit.call_method1("register", (wrap_pyfunction!(wait_for_calls, module)?,)).map(drop)
}

/// Runs `call`, which runs Python code, such as a callback or an import.
pub fn call_python<T>(py: Python, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    while EXITING_THREAD.get().is_some_and(|&exiting| exiting != thread::current().id()) {
        py.detach(thread::park);
    }
    let _call = Call::begin();
    call()
}

struct Call;

impl Call {
    fn begin() -> Self {
        if CALLER_PID.swap(std::process::id(), Relaxed) != std::process::id() {
            CALLS.store(0, Relaxed);
        }
        CALLS.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        CALLS.store(CALLS.load(Relaxed).saturating_sub(1), Relaxed);
    }
}

#[pyfunction]
fn wait_for_calls(py: Python) -> PyResult<()> {
    EXITING_THREAD.get_or_init(|| thread::current().id());
    wait_for_ever(py, |timeout| {
        if CALLS.load(Relaxed) == 0 || CALLER_PID.load(Relaxed) != std::process::id() {
            return Ok(Some(()));
        }
        thread::sleep(timeout);
        Ok(None)
    })
}
