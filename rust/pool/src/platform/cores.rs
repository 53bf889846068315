//! How many workers to start, and where.

use std::fs::read_to_string;

/// The physical cores that the affinity mask and the CPU quota allow.
pub fn default_threads() -> usize {
    // The standard library reads the cgroup quota, but counts hardware threads.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    match allowed_cores().len() {
        0 => num_cpus::get_physical().min(allowed),
        cores => cores.min(allowed),
    }
}

/// The allowed CPUs: one of each physical core first, then their siblings.
pub(crate) fn cpus_by_preference() -> Vec<usize> {
    spread(allowed_cores(), current_cpu())
}

/// Starts at the core of `current`, so that small pools in several processes do not pile up.
fn spread(mut cores: Vec<Vec<usize>>, current: usize) -> Vec<usize> {
    let first = cores.iter().position(|cpus| cpus.contains(&current)).unwrap_or(0);
    cores.rotate_left(first);
    let siblings = cores.iter().map(Vec::len).max().unwrap_or(0);
    let nth_of_each = |nth: usize| cores.iter().filter_map(move |cpus| cpus.get(nth).copied());
    (0..siblings).flat_map(nth_of_each).collect()
}

/// The CPUs of the affinity mask, grouped by physical core. Only Linux tells which are siblings,
/// and without that, pinning could put two workers on one core.
fn allowed_cores() -> Vec<Vec<usize>> {
    let cpus = core_affinity::get_core_ids().filter(|_| cfg!(target_os = "linux"));
    let cpus = cpus.unwrap_or_default();
    group_by_core(cpus.iter().map(|cpu| cpu.id), |cpu| {
        read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    })
}

fn group_by_core(
    cpus: impl Iterator<Item = usize>,
    core_of: impl Fn(usize) -> Option<String>,
) -> Vec<Vec<usize>> {
    let mut cores: Vec<(Option<String>, Vec<usize>)> = Vec::new();
    for cpu in cpus {
        let core = core_of(cpu);
        match cores.iter_mut().find(|(known, _)| core.is_some() && *known == core) {
            Some((_, cpus)) => cpus.push(cpu),
            None => cores.push((core, vec![cpu])),
        }
    }
    cores.into_iter().map(|(_, cpus)| cpus).collect()
}

/// Keeps this thread on `cpu`, if the system allows.
pub(crate) fn pin_to(cpu: usize) {
    core_affinity::set_for_current(core_affinity::CoreId { id: cpu });
}

#[cfg(target_os = "linux")]
fn current_cpu() -> usize {
    // SAFETY: the call takes no arguments and touches no memory of ours.
    usize::try_from(unsafe { libc::sched_getcpu() }).unwrap_or(0)
}

#[cfg(not(target_os = "linux"))]
fn current_cpu() -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siblings_come_after_every_physical_core() {
        let cores = group_by_core([0, 1, 2, 4, 5].into_iter(), |cpu| Some((cpu / 2).to_string()));
        assert_eq!(cores, [vec![0, 1], vec![2], vec![4, 5]]);
        assert_eq!(spread(cores, 2), [2, 4, 0, 5, 1]);
    }

    #[test]
    fn cpus_of_unknown_topology_count_as_cores() {
        assert_eq!(group_by_core(4..6, |_| None), [[4], [5]]);
    }
}
