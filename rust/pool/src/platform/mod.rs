//! All that differs between operating systems.
//!
//! | | Linux | Elsewhere |
//! |---|---|---|
//! | Workers | physical cores within the mask and the quota, pinned | physical cores, not pinned |
//! | Free memory | the system's and the cgroups' | unknown |
//! | Huge pages, and giving pages back | `madvise` | neither |
//! | Free disk, and whether files map on huge pages | asked | unknown, and no |

mod cores;
mod disk;
mod files;
mod memory;

pub use cores::default_threads;
pub(crate) use cores::{choose_cpus, pin_to};
pub use disk::{free_disk, maps_huge_pages};
pub use files::{file_times, read_at, release_mapped, write_at};
pub use memory::{ask_for_huge_file_pages, available_memory, hold_in_memory};
pub(crate) use memory::{ask_for_huge_pages, discard};
