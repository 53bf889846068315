//! How many workers to start, and where.

use std::cmp::Reverse;
use std::fs;
use std::path::Path;

/// The speed of the fastest core, on Linux's scale.
const FULL_SPEED: usize = 1024;

/// Intel's efficiency cores have vector units of half the width, and often report no capacity.
const ATOM_SPEED: usize = FULL_SPEED / 2;

/// A core this many times slower than the best holds a phase up for longer than it saves.
const TOO_SLOW: usize = 3;

#[derive(Clone, Debug)]
pub(crate) struct Cpu {
    pub id: usize,
    pub speed: usize,
    /// The memory node that it is nearest to.
    node: usize,
    /// How many allowed CPUs of the same physical core come before it.
    sibling: usize,
    /// The lowest CPU of that core.
    core: usize,
}

/// The physical cores that the affinity mask and the CPU quota allow, but for very slow ones.
pub fn default_threads() -> usize {
    // The standard library reads the cgroup quota, but counts hardware threads.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    match useful_cores(&allowed_cpus()) {
        0 => num_cpus::get_physical().min(allowed),
        cores => cores.min(allowed),
    }
}

fn useful_cores(cpus: &[Cpu]) -> usize {
    let best = cpus.iter().map(|cpu| cpu.speed).max().unwrap_or(0);
    cpus.iter().filter(|cpu| cpu.sibling == 0 && TOO_SLOW * cpu.speed > best).count()
}

/// A CPU for each worker, if there are enough.
pub(crate) fn choose_cpus(threads: usize) -> Option<Vec<Cpu>> {
    choose(allowed_cpus(), threads, current_cpu())
}

/// Takes physical cores before siblings, and fast ones before slow ones. Among equals it starts at
/// the core of `current`, so that small pools in several processes do not pile up.
///
/// Workers of one node become neighbours, whose shares of a matrix then lie on the same pages. The
/// first, who leads, has a fast core.
fn choose(mut cpus: Vec<Cpu>, threads: usize, current: usize) -> Option<Vec<Cpu>> {
    let here = cpus.iter().find(|cpu| cpu.id == current).or(cpus.first())?.clone();
    // Boost clocks make cores of one kind differ by a few percent.
    let kind = |cpu: &Cpu| Reverse((8 * cpu.speed).div_ceil(FULL_SPEED));
    cpus.sort_by_key(|cpu| {
        (cpu.sibling, kind(cpu), cpu.node != here.node, cpu.core.wrapping_sub(here.core))
    });
    let (mut chosen, first_node) = (cpus.get(..threads)?.to_vec(), cpus[0].node);
    chosen.sort_by_key(|cpu| (cpu.node != first_node, cpu.node));
    Some(chosen)
}

/// The CPUs of the affinity mask. Only Linux tells which are siblings, and without that, pinning
/// could put two workers on one core.
fn allowed_cpus() -> Vec<Cpu> {
    let ids = core_affinity::get_core_ids().filter(|_| cfg!(target_os = "linux"));
    describe(ids.unwrap_or_default().iter().map(|cpu| cpu.id), Path::new("/sys/devices"))
}

fn describe(ids: impl Iterator<Item = usize>, devices: &Path) -> Vec<Cpu> {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let atoms = cpu_list(&read(&devices.join("cpu_atom/cpus")));
    let mut cpus: Vec<Cpu> = Vec::new();
    for id in ids {
        let folder = devices.join(format!("system/cpu/cpu{id}"));
        let siblings = cpu_list(&read(&folder.join("topology/thread_siblings_list")));
        let core = siblings.first().copied().unwrap_or(id);
        let capacity = read(&folder.join("cpu_capacity")).trim().parse().unwrap_or(FULL_SPEED);
        let most = if atoms.contains(&id) { ATOM_SPEED } else { FULL_SPEED };
        let mut entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let node =
            entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        let sibling = cpus.iter().filter(|cpu| cpu.core == core).count();
        cpus.push(Cpu {
            id,
            speed: capacity.clamp(1, most),
            node: node.unwrap_or(0),
            sibling,
            core,
        });
    }
    cpus
}

/// Reads a list such as `0-3,8`.
fn cpu_list(text: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().collect()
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

    /// A machine of `count` CPUs, with these files under `/sys/devices`.
    fn machine(count: usize, files: impl IntoIterator<Item = (String, String)>) -> Vec<Cpu> {
        let devices = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = devices.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        }
        describe(0..count, devices.path())
    }

    fn file(cpu: usize, name: &str, text: impl ToString) -> (String, String) {
        (format!("system/cpu/cpu{cpu}/{name}"), text.to_string())
    }

    fn pairs(count: usize) -> impl Iterator<Item = (String, String)> {
        let pair = |cpu: usize| format!("{}-{}", cpu & !1, cpu | 1);
        (0..count).map(move |cpu| file(cpu, "topology/thread_siblings_list", pair(cpu)))
    }

    fn chosen(cpus: &[Cpu], threads: usize, current: usize) -> Vec<usize> {
        choose(cpus.into(), threads, current).unwrap().iter().map(|cpu| cpu.id).collect()
    }

    #[test]
    fn siblings_come_after_every_physical_core() {
        let cpus = machine(6, pairs(6));
        assert_eq!((useful_cores(&cpus), chosen(&cpus, 5, 3)), (3, vec![2, 4, 0, 3, 5]));
        assert!(choose(cpus, 7, 0).is_none());
    }

    #[test]
    fn cpus_of_unknown_topology_count_as_cores() {
        assert_eq!(useful_cores(&machine(3, [])), 3);
    }

    #[test]
    fn efficiency_cores_come_after_the_others_and_count_for_half() {
        let cpus = machine(7, pairs(4).chain([("cpu_atom/cpus".into(), "4-5,6".into())]));
        assert_eq!((useful_cores(&cpus), chosen(&cpus, 5, 5)), (5, vec![0, 2, 5, 6, 4]));
        assert_eq!(cpus[0].speed, 2 * cpus[6].speed);
    }

    #[test]
    fn very_slow_cores_are_left_out_by_default() {
        let capacities = [250, 250, 1024, 800].into_iter().enumerate();
        let cpus = machine(4, capacities.map(|(cpu, it)| file(cpu, "cpu_capacity", it)));
        assert_eq!((useful_cores(&cpus), chosen(&cpus, 2, 0)), (2, vec![2, 3]));
    }

    #[test]
    fn a_small_pool_stays_on_one_node_and_a_large_one_keeps_each_together() {
        let cpus = machine(6, (0..6).map(|cpu| file(cpu, &format!("node{}", cpu % 3), "")));
        assert_eq!(chosen(&cpus, 2, 4), [4, 1]);
        assert_eq!(chosen(&cpus, 6, 4), [4, 1, 0, 3, 5, 2]);
    }
}
