//! How many threads the pool should have. Tasks of a phase are equal, so a slow core would hold the others up.

use std::collections::BTreeSet;
use std::path::Path;

/// The logical cores that this process may use, less the efficiency cores on Linux and macOS. Both systems give busy
/// threads the fast cores first.
pub fn performance_cores() -> usize {
    let all = std::thread::available_parallelism().map_or(1, usize::from);
    let fast = if cfg!(target_os = "linux") { on_linux(Path::new("/")) } else { on_macos() };
    fast.filter(|&count| count > 0).map_or(all, |count| count.min(all))
}

fn on_linux(root: &Path) -> Option<usize> {
    let read = |path: &str| std::fs::read_to_string(root.join(path)).ok();
    let allowed = listed(read("proc/self/status")?.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    // Intel's hybrid chips name their kinds, and Arm's rate each core.
    if let Some(fast) = read("sys/devices/cpu_core/cpus") {
        return Some(listed(&fast)?.intersection(&allowed).count());
    }
    let capacity = |core| read(&format!("sys/devices/system/cpu/cpu{core}/cpu_capacity"))?.trim().parse().ok();
    let capacities: Vec<u32> = allowed.iter().map(capacity).collect::<Option<_>>()?;
    let most = capacities.iter().max()?;
    Some(capacities.iter().filter(|&capacity| 3 * capacity >= 2 * most).count())
}

/// The numbers in a list such as `0-3,8`.
fn listed(text: &str) -> Option<BTreeSet<usize>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    Some(text.trim().split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

#[cfg(target_os = "macos")]
fn on_macos() -> Option<usize> {
    let (name, mut count, mut size) = (c"hw.perflevel0.logicalcpu", 0u32, size_of::<u32>());
    // SAFETY: the name is a C string, and the call writes at most `size` bytes.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut count).cast(), &mut size, std::ptr::null_mut(), 0) };
    (status == 0).then_some(count as usize)
}

#[cfg(not(target_os = "macos"))]
fn on_macos() -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    use super::on_linux;

    fn count(allowed: &str, files: &[(String, &str)]) -> Option<usize> {
        let (root, status) = (tempfile::tempdir().unwrap(), format!("Name:\tx\nCpus_allowed_list:\t{allowed}\n"));
        for (path, text) in files.iter().chain([&("proc/self/status".to_owned(), &*status)]) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        on_linux(root.path())
    }

    #[test]
    fn efficiency_cores_and_forbidden_ones_do_not_count() {
        let intel = [("sys/devices/cpu_core/cpus".to_owned(), "0-11\n")];
        assert_eq!(["0-19", "2,4-5,16", "12-19"].map(|allowed| count(allowed, &intel)), [12, 3, 0].map(Some));
        let rated = (0..).zip(["400\n", "400\n", "870\n", "1024\n"]);
        let arm =
            Vec::from_iter(rated.map(|(core, text)| (format!("sys/devices/system/cpu/cpu{core}/cpu_capacity"), text)));
        assert_eq!(["0-3", "0-1", "1,3"].map(|allowed| count(allowed, &arm)), [2, 2, 1].map(Some));
        assert_eq!(count("0-7", &[]), None);
    }
}
