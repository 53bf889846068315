//! The parts of a layer: a file for each mixer and each feed-forward network.

pub mod attention;
