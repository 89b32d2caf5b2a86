//! The pairs of ranks that probe each other.
//!
//! The hosts form a ring. The rank with index `i` on its host pairs with index `i` on the next
//! host, and with index `i + 1` on the host that is `2i + 2` ahead. So a rank has about four
//! partners, every port is tested, and the pairs still connect all other ranks if a host or one of
//! its ports fails, or if the hosts alternate between two fabrics.

use std::collections::{BTreeSet, HashMap};

/// Returns the partners of `rank`. `participants` are ranks and their hosts, in rank order.
pub(crate) fn list_partners<'a>(
    rank: usize,
    participants: impl Iterator<Item = (usize, &'a str)>,
) -> Vec<usize> {
    let (mut hosts, mut host_indices) = (Vec::<Vec<usize>>::new(), HashMap::new());
    for (rank, host) in participants {
        let host_index = *host_indices.entry(host).or_insert(hosts.len());
        hosts.resize_with(hosts.len().max(host_index + 1), Vec::new);
        hosts[host_index].push(rank);
    }
    if let [ranks] = &hosts[..] {
        hosts = ranks.iter().map(|&rank| vec![rank]).collect();
    }
    let (host_count, mut partners) = (hosts.len(), BTreeSet::new());
    for (host_index, ranks) in hosts.iter().enumerate().filter(|_| host_count > 1) {
        for (index, &first) in ranks.iter().enumerate() {
            let far_distance = match 2 * (index + 1) % host_count {
                0 => 2.min(host_count - 1),
                distance => distance,
            };
            for (distance, index) in [(1, index), (far_distance, index + 1)] {
                let ranks = &hosts[(host_index + distance) % host_count];
                let second = ranks[index % ranks.len()];
                partners.extend((first == rank).then_some(second));
                partners.extend((second == rank).then_some(first));
            }
        }
    }
    partners.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_all_partners(hosts: &[&str]) -> Vec<Vec<usize>> {
        let list = |rank| list_partners(rank, hosts.iter().copied().enumerate());
        (0..hosts.len()).map(list).collect()
    }

    #[test]
    fn partners_are_mutual_and_on_other_hosts() {
        for layout in ["ab", "aabb", "abab", "aaab", "aabbccd", "abcdefg"] {
            let hosts: Vec<_> = layout.split_inclusive(|_| true).collect();
            let partners = list_all_partners(&hosts);
            for (rank, list) in partners.iter().enumerate() {
                let is_valid =
                    |&peer: &usize| partners[peer].contains(&rank) && hosts[peer] != hosts[rank];
                assert!(!list.is_empty() && list.iter().all(is_valid), "{layout}: {partners:?}");
            }
        }
    }

    #[test]
    fn ranks_of_a_single_host_probe_each_other() {
        assert_eq!(list_all_partners(&["a"]), [[0usize; 0]]);
        assert_eq!(list_all_partners(&["a"; 2]), [[1], [0]]);
        assert_eq!(list_all_partners(&["a"; 8])[0], [1, 2, 6, 7]);
    }

    #[test]
    fn rank_of_a_large_job_has_four_partners() {
        let names: Vec<_> = (0..800).map(|host: u32| host.to_string()).collect();
        let participants = (0..102_400).map(|rank| (rank, names[rank / 128].as_str()));
        assert_eq!(list_partners(51_205, participants).len(), 4);
    }
}
