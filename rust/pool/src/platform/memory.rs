//! How much memory is free, and the pages under our own.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// Bytes that this process could still use, under both the system's and its cgroups' limits.
pub fn available_memory() -> Option<u64> {
    let system = field(&read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(cgroup_room(Path::new("/sys/fs/cgroup"), &groups).map_or(system, |room| room.min(system)))
}

/// The least room under any memory limit of the process's cgroups and their ancestors.
fn cgroup_room(root: &Path, groups: &str) -> Option<u64> {
    let room = |folder: PathBuf, limit: &str, used: &str| {
        let limit: u64 = read_to_string(folder.join(limit)).ok()?.trim().parse().ok()?;
        // File pages count toward the limit too, but the kernel gives them up on demand.
        let used = field(&read_to_string(folder.join("memory.stat")).ok()?, used)?;
        Some(limit.saturating_sub(used))
    };
    let rooms = groups.lines().filter_map(|line| {
        let (mount, limit, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("", "memory.max", "anon", group),
            [_, "memory", group] => ("memory", "memory.limit_in_bytes", "total_rss", group),
            _ => return None,
        };
        let ancestors = Path::new(group.trim_start_matches('/')).ancestors();
        ancestors.filter_map(|group| room(root.join(mount).join(group), limit, used)).min()
    });
    rooms.min()
}

/// The number after `key` in a table with a key and a number on each line.
pub(super) fn field(table: &str, key: &str) -> Option<u64> {
    let mut lines = table.lines().map(str::split_whitespace);
    lines.find_map(|mut words| if words.next()? == key { words.next()?.parse().ok() } else { None })
}

pub use pages::*;

#[cfg(target_os = "linux")]
mod pages {
    pub fn ask_for_huge_pages(map: &memmap2::MmapMut) {
        // A kernel without them refuses, and small pages work too.
        let _ = map.advise(memmap2::Advice::HugePage);
    }

    /// Has pages that are not in memory read in as huge ones, where the file system can.
    pub fn ask_for_huge_file_pages(map: &memmap2::Mmap) {
        let _ = map.advise(memmap2::Advice::HugePage);
    }

    pub fn hold_in_memory(map: &memmap2::Mmap) {
        // Few users may lock this much. Theirs stays until the system wants the memory.
        let _ = map.lock().or_else(|_| map.advise(memmap2::Advice::PopulateRead));
    }

    pub fn discard(bytes: &mut [u8]) {
        // SAFETY: the call only reads a system constant.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let skipped = bytes.as_ptr().align_offset(page).min(bytes.len());
        let whole = &mut bytes[skipped..];
        // SAFETY: we alone hold these whole pages, and zeros are as valid as what they held.
        unsafe {
            libc::madvise(whole.as_mut_ptr().cast(), whole.len() / page * page, libc::MADV_DONTNEED)
        };
    }
}

#[cfg(not(target_os = "linux"))]
mod pages {
    pub fn ask_for_huge_pages(_: &memmap2::MmapMut) {}

    pub fn ask_for_huge_file_pages(_: &memmap2::Mmap) {}

    pub fn hold_in_memory(_: &memmap2::Mmap) {}

    pub fn discard(_: &mut [u8]) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_limit_wins() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit, used) in
            [("a", "1000\n", 700), ("a/b", "max\n", 5), ("a/b/c", "900", 100)]
        {
            let folder = root.path().join(group);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("memory.max"), limit).unwrap();
            std::fs::write(folder.join("memory.stat"), format!("anon_thp 1\nanon {used}\n"))
                .unwrap();
        }
        assert_eq!(cgroup_room(root.path(), "0::/a/b/c\n"), Some(300));
        assert_eq!(cgroup_room(root.path(), "0::/elsewhere\n"), None);
    }
}
