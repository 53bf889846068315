//! What the file system under a folder offers. The folder need not exist yet.

use std::path::Path;

pub use system::*;

#[cfg(target_os = "linux")]
mod system {
    use std::ffi::CString;
    use std::fs::{self, read_to_string};
    use std::io::Write;
    use std::mem::MaybeUninit;
    use std::os::unix::ffi::OsStrExt;

    use super::*;
    use crate::memory::HUGE_PAGE;
    use crate::platform::memory::field;

    /// The bytes that can still be written.
    pub fn free_disk(folder: &Path) -> Option<u64> {
        let folder = std::path::absolute(folder).ok()?;
        let existing = folder.ancestors().find(|folder| folder.exists())?;
        let name = CString::new(existing.as_os_str().as_bytes()).ok()?;
        let mut stat = MaybeUninit::uninit();
        // SAFETY: the name ends in a zero, and a call that succeeds has filled `stat`.
        let stat = unsafe {
            (libc::statvfs(name.as_ptr(), stat.as_mut_ptr()) == 0).then(|| stat.assume_init())
        }?;
        Some(stat.f_bavail * stat.f_frsize)
    }

    /// Tries it on a small file. It takes a recent kernel, and a file system such as ext4 or XFS.
    pub fn maps_huge_pages(folder: &Path) -> bool {
        let huge_kilobytes = || {
            fs::create_dir_all(folder).ok()?;
            let mut file = tempfile::tempfile_in(folder).ok()?;
            file.write_all(&vec![1; 2 * HUGE_PAGE]).ok()?;
            // SAFETY: the file has no name, so nothing else can change it.
            let map = unsafe { memmap2::Mmap::map(&file) }.ok()?;
            std::hint::black_box(map[HUGE_PAGE]);
            let mappings = read_to_string("/proc/self/smaps").ok()?;
            let (_, own) = mappings.split_once(&format!("{:x}-", map.as_ptr().addr()))?;
            field(own, "FilePmdMapped:")
        };
        huge_kilobytes().is_some_and(|kilobytes| kilobytes > 0)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    pub fn free_disk(_: &Path) -> Option<u64> {
        None
    }

    pub fn maps_huge_pages(_: &Path) -> bool {
        false
    }
}
