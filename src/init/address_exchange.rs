//! The exchange of address lists, in which each host's part is sent once.
//!
//! The lists of one host's ranks differ only in a few *values*: ports, and the addresses of shared
//! memory and custom transports. The rest, which includes the GID tables, is their *template*. A
//! rank sends the line `DIGEST;VALUE;...`, to which the host's first rank appends `@TEMPLATE`. If a
//! host's ranks have different templates, a further exchange carries the missing ones.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use farside_transport::parse_addresses;

use crate::{Builtin, Error, ErrorKind, Result};

/// Sends `address_list` through `exchange`, an allgather, and returns the lists of all ranks.
///
/// `first_lists` are the lists of the first exchange, whose addresses are not sent again. Unless
/// `sends_template` is set on all ranks, `exchange` may be called twice.
pub(super) fn allgather_address_lists(
    address_list: &str,
    rank: usize,
    first_lists: &[&str],
    sends_template: bool,
    mut exchange: impl FnMut(&str) -> Result<Vec<String>>,
) -> Result<Vec<String>> {
    let (template, values) = split_list(address_list, first_lists[rank]);
    let digest =
        format!("{:x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(&template));
    let format_line = |has_template: bool| match has_template {
        true => format!("{digest}{values}@{template}"),
        false => format!("{digest}{values}"),
    };
    let lines = exchange(&format_line(sends_template))?;
    let mut templates: HashMap<_, _> = lines.iter().filter_map(|line| get_template(line)).collect();
    let further_lines;
    if lines.iter().any(|line| !templates.contains_key(get_digest(line))) {
        let is_first_user = lines[..rank].iter().all(|line| get_digest(line) != digest);
        further_lines = exchange(&format_line(is_first_user && !templates.contains_key(&*digest)))?;
        templates.extend(further_lines.iter().filter_map(|line| get_template(line)));
    }
    let expand_line = |(rank, (line, first_list)): (usize, (&String, &&str))| {
        let values = line.split('@').next().unwrap_or_default().split(';').skip(1);
        let list = templates
            .get(get_digest(line))
            .and_then(|template| join_list(template, values, first_list));
        list.ok_or_else(|| {
            let message = format_args!(
                "the addresses of rank {rank} are invalid: it does not run this version of Farside"
            );
            Error::new(ErrorKind::Protocol, message)
        })
    };
    lines.iter().zip(first_lists).enumerate().map(expand_line).collect()
}

fn get_digest(line: &str) -> &str {
    line.split([';', '@']).next().unwrap_or_default()
}

/// Returns the digest and the template, if `line` has one.
fn get_template(line: &str) -> Option<(&str, &str)> {
    line.split_once('@').map(|(_, template)| (get_digest(line), template))
}

/// Returns the text before the value of an address, the value, and the text after it. The address
/// of a built-in network starts with `HOST/PORT`.
fn split_address<'a>(name: &str, address: &'a str) -> [&'a str; 3] {
    let is_network =
        Builtin::ALL.iter().any(|&builtin| builtin != Builtin::Shm && builtin.name() == name);
    let Some(index) = address.find('/').filter(|_| is_network) else { return ["", address, ""] };
    let (prefix, rest) = address.split_at(index + 1);
    let suffix = rest.trim_start_matches(|character: char| character.is_ascii_digit());
    [prefix, &rest[..rest.len() - suffix.len()], suffix]
}

fn find_address<'a>(address_list: &'a str, name: &str) -> Option<&'a str> {
    parse_addresses(address_list).find_map(|entry| (entry.0 == name).then_some(entry.1))
}

/// Returns the template, and the values with a `;` before each. An address that is already in
/// `first_list` has an empty value.
fn split_list(address_list: &str, first_list: &str) -> (String, String) {
    let mut values = String::new();
    let remove_value = |entry: &str| {
        let Some((name, address)) = entry.split_once('@') else { return entry.to_owned() };
        let [prefix, value, suffix] = split_address(name, address);
        values
            .extend([";", if find_address(first_list, name) == Some(value) { "" } else { value }]);
        format!("{name}@{prefix}{suffix}")
    };
    (address_list.split(';').map(remove_value).collect::<Vec<_>>().join(";"), values)
}

/// Reverses `split_list`. Returns `None` if a value is missing.
fn join_list<'a>(
    template: &str,
    mut values: impl Iterator<Item = &'a str>,
    first_list: &'a str,
) -> Option<String> {
    let insert_value = |entry: &str| {
        let Some((name, address)) = entry.split_once('@') else { return Some(entry.to_owned()) };
        let [prefix, _, suffix] = split_address(name, address);
        let value = match values.next()? {
            "" => find_address(first_list, name).unwrap_or_default(),
            value => value,
        };
        Some(format!("{name}@{prefix}{value}{suffix}"))
    };
    Some(template.split(';').map(insert_value).collect::<Option<Vec<_>>>()?.join(";"))
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::time::Duration;

    use farside_launch::ThreadBootstrap;

    use super::*;
    use crate::Bootstrap;

    const RANKS_PER_HOST: usize = 4;
    const GID_TABLE: &str = "mlx5_0/1/3/v2/10.0.0.1/24,mlx5_1/1/3/v2/10.1.0.1/24";

    fn format_first_list(rank: usize) -> String {
        format!("shm@host{}.0/{rank:016x};verbs;fabric;tcp", rank / RANKS_PER_HOST)
    }

    fn format_list(rank: usize) -> String {
        let (host, port) = (rank / RANKS_PER_HOST, 40000 + rank);
        format!(
            "shm@host{host}.0/{rank:016x};verbs@host{host}/{port}|{GID_TABLE};tcp@host{host}/{port};fabric"
        )
    }

    /// Asserts that each rank receives all `lists`. Returns the lines that the ranks have sent.
    fn run_exchange(lists: &[String], sends_template: fn(usize) -> bool) -> Vec<String> {
        let first_lists: Vec<_> = (0..lists.len()).map(format_first_list).collect();
        let first_lists: Vec<_> = first_lists.iter().map(String::as_str).collect();
        let sent_lines = Mutex::new(Vec::new());
        let run_rank = |mut bootstrap: ThreadBootstrap| {
            let rank = bootstrap.rank();
            let exchange = |line: &str| {
                sent_lines.lock().unwrap().push(line.to_owned());
                bootstrap.exchange(line, Duration::from_secs(60))
            };
            let received = allgather_address_lists(
                &lists[rank],
                rank,
                &first_lists,
                sends_template(rank),
                exchange,
            );
            assert_eq!(received.unwrap(), lists);
        };
        std::thread::scope(|scope| {
            for bootstrap in ThreadBootstrap::create_job(lists.len()) {
                scope.spawn(|| run_rank(bootstrap));
            }
        });
        sent_lines.into_inner().unwrap()
    }

    fn is_first_on_host(rank: usize) -> bool {
        rank.is_multiple_of(RANKS_PER_HOST)
    }

    #[test]
    fn gid_table_is_sent_once_per_host() {
        let lists: Vec<_> = (0..2 * RANKS_PER_HOST).map(format_list).collect();
        let (with_table, others): (Vec<_>, Vec<_>) = run_exchange(&lists, is_first_on_host)
            .into_iter()
            .partition(|line| line.contains(GID_TABLE));
        assert_eq!((with_table.len(), others.len()), (2, lists.len() - 2));
        assert!(others.iter().all(|line| line.len() <= 29), "{others:?}");
    }

    #[test]
    fn different_template_takes_a_further_exchange_unless_all_ranks_send_theirs() {
        let mut lists: Vec<_> = (0..RANKS_PER_HOST).map(format_list).collect();
        lists[2] = "mine@a/1,b;empty@;shm@host0.0/reopened;tcp@host0/7".into();
        lists[3] = "mine@c/2;empty@;shm@host0.0/reopened;tcp@host0/8".into();
        let lines = run_exchange(&lists, is_first_on_host);
        assert_eq!((lines.len(), lines.iter().filter(|line| line.contains('@')).count()), (8, 2));
        assert_eq!(run_exchange(&lists, |_| true).len(), 4);
    }

    #[test]
    fn line_of_another_version_is_an_error() {
        let exchange = |line: &str| Ok(vec![line.to_owned(), "tcp@host/1;shm@a".to_owned()]);
        let error =
            allgather_address_lists("tcp@host/2", 0, &["tcp"; 2], true, exchange).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }
}
