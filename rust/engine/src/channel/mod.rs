//! How results get from the engine thread to the threads that wait for them.

pub(crate) mod doorbell;
pub(crate) mod pending;
pub(crate) mod request;
