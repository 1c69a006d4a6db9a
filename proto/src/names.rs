//! The names of a job's nodes, as MPI's launchers get them.

use std::net::Ipv4Addr;

/// Whether launchers and `/etc/hosts` can take this for the name of one node, wherever it is read.
pub fn is_plain(name: &str) -> bool {
    let parses = name.len() < 64
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let is_inside = |ip: Ipv4Addr| ip.is_loopback() || matches!(ip.octets(), [198, 18 | 19, ..]);
    parses && name.split('.').next() != Some("localhost") && !name.parse().is_ok_and(is_inside)
}

/// What launchers call the node of this index.
pub fn for_launchers(given: &str, index: usize) -> String {
    if is_plain(given) { given.to_owned() } else { format!("secmpi-node{index}") }
}

/// A line of a hostfile for Open MPI.
pub fn host_line(name: &str, slots: Option<u32>, max_slots: Option<u32>) -> String {
    let count = |key, value: Option<u32>| value.map(|value| format!(" {key}={value}")).unwrap_or_default();
    format!("{name}{}{}\n", count("slots", slots), count("max_slots", max_slots))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_unless_a_launcher_would_misread_them() {
        for given in ["a.example.org", "10.0.0.2", "node_7"] {
            assert_eq!(for_launchers(given, 3), given);
        }
        for given in ["localhost", "127.0.0.2", "198.18.0.1", "fd00::2", "a slots=9", "-x", "a\nb"] {
            assert_eq!(for_launchers(given, 3), "secmpi-node3");
        }
    }
}
