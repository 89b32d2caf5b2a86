//! How much memory can be committed now without invoking the out-of-memory killer.

use std::fs::read_to_string;
use std::path::Path;

/// Where a version of cgroups keeps its memory statistics.
struct CgroupFiles {
    /// The controller's name in `/proc/self/cgroup`, and its directory under `/sys/fs/cgroup`.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The keys in `memory.stat` of page cache, which counts as usage but is reclaimable.
    page_cache_keys: [&'static str; 2],
}

const CGROUP_VERSIONS: [CgroupFiles; 2] = [
    CgroupFiles {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        page_cache_keys: ["total_active_file", "total_inactive_file"],
    },
    CgroupFiles {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        page_cache_keys: ["active_file", "inactive_file"],
    },
];

/// The least that the node and this process's cgroups have available, if any of that is known.
pub(super) fn read_available_len() -> Option<usize> {
    let report = read_to_string("/proc/meminfo").unwrap_or_default();
    let swap_kib = parse_field(&report, "SwapFree:").unwrap_or(0);
    let node_len = parse_field(&report, "MemAvailable:").map(|kib| (kib + swap_kib) << 10);
    let memberships = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup_len = read_cgroup_available_len(Path::new("/sys/fs/cgroup"), &memberships);
    node_len.into_iter().chain(cgroup_len).min()
}

/// `memberships` has the format of `/proc/self/cgroup`. The limits of all ancestors apply too.
fn read_cgroup_available_len(root: &Path, memberships: &str) -> Option<usize> {
    let read_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let is_listed =
            |files: &&CgroupFiles| controllers.split(',').any(|name| name == files.controller);
        let files = CGROUP_VERSIONS.iter().find(is_listed)?;
        let mount_point = root.join(files.controller);
        let cgroups = Path::new(path).ancestors();
        cgroups.filter_map(|cgroup| files.read_available_len(&mount_point.join(cgroup))).min()
    };
    memberships.lines().filter_map(read_hierarchy).min()
}

impl CgroupFiles {
    /// `None` if the cgroup has no limit.
    fn read_available_len(&self, directory: &Path) -> Option<usize> {
        let read_number =
            |name| read_to_string(directory.join(name)).ok()?.trim().parse::<usize>().ok();
        let (limit, usage) = (read_number(self.limit)?, read_number(self.usage)?);
        let statistics = read_to_string(directory.join("memory.stat")).unwrap_or_default();
        let page_cache =
            self.page_cache_keys.iter().filter_map(|key| parse_field(&statistics, key));
        Some(limit.saturating_sub(usage.saturating_sub(page_cache.sum())))
    }
}

/// The number after `key`, in a report with one key on each line.
fn parse_field(report: &str, key: &str) -> Option<usize> {
    let mut lines = report.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_cgroup_counts_without_its_page_cache() {
        let root = std::env::temp_dir().join(format!("farside-cgroup-{}", fastrand::u64(..)));
        for (path, contents) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "shmem 500\ninactive_file 30\nactive_file 20\n"),
            ("job/step/memory.max", "800\n"),
            ("job/step/memory.current", "100\n"),
            ("job/step/task/memory.max", "max\n"),
            ("job/step/task/memory.current", "100\n"),
            ("memory/job/memory.limit_in_bytes", "500\n"),
            ("memory/job/memory.usage_in_bytes", "430\n"),
            ("memory/job/memory.stat", "active_file 1\ntotal_active_file 7\n"),
        ] {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), contents).unwrap();
        }
        let available_lens = ["0::/job/step/task\n", "4:memory:/job\n1:cpu:/job\n0::/\n", "0::/\n"]
            .map(|memberships| read_cgroup_available_len(&root, memberships));
        std::fs::remove_dir_all(&root).unwrap();
        assert_eq!(available_lens, [Some(150), Some(77), None]);
    }
}
