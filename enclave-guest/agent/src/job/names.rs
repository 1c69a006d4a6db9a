//! The names, addresses and interfaces by which a job's nodes know each other inside.
//!
//! A node is the same node inside: whatever leads to it outside the job leads to it over the private network.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr};
use std::{fs, io};

use secmpi_mesh::{Addresses, PREFIX, RESOLVER, address_of};
use secmpi_proto::names::is_plain;
use secmpi_proto::plan::Placement;
use secmpi_sandbox::{DEVICE, Interface, Network};

use crate::facts;

/// Every job has an interface of this name, since many scripts assume one.
const USUAL_INTERFACE: &str = "eth0";

/// What this node has and knows outside the job.
#[derive(Default)]
pub(super) struct Outside {
    /// The lines of `/etc/hosts`. The first name of a line is the full one.
    hosts: Vec<(Ipv4Addr, Vec<String>)>,
    /// The first search domain of `/etc/resolv.conf`.
    domain: Option<String>,
    interfaces: Vec<Interface>,
}

impl Outside {
    pub fn read() -> io::Result<Self> {
        let text = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Ok(Self::parse(&text("/etc/hosts"), &text("/etc/resolv.conf"), facts::interfaces()?))
    }

    fn parse(hosts: &str, resolver_settings: &str, interfaces: Vec<Interface>) -> Self {
        let host = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            let address = words.next()?.parse().ok()?;
            Some((address, words.filter(|name| is_plain(name)).map(String::from).collect()))
        };
        let domain = |line: &str| {
            let mut words = line.split_whitespace();
            let is_domain = matches!(words.next()?, "search" | "domain");
            words.next().filter(|name| is_domain && is_plain(name)).map(|name| name.trim_end_matches('.').to_owned())
        };
        let hosts = hosts.lines().filter_map(host).collect();
        Self { hosts, domain: resolver_settings.lines().rev().find_map(domain), interfaces }
    }

    /// What `hostname --fqdn` would make of a name by `/etc/hosts`.
    fn full_name(&self, name: &str) -> Option<&String> {
        self.hosts.iter().map(|(_, names)| names).find(|names| names.iter().any(|known| known == name))?.first()
    }
}

/// Where a name comes from. One of an earlier kind wins, and one that two nodes have within a kind names neither.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Given,
    Hostname,
    Shortened,
    /// An address of the node, or a name that `/etc/hosts` has for one.
    Listed,
    /// A name with its domain added.
    Completed,
}

struct Claim {
    kind: Kind,
    /// `None` if several nodes claim the name.
    node: Option<usize>,
    /// The address that the name leads to, if that is not the node's on the private network.
    address: Option<Ipv4Addr>,
}

/// Which node each name, and each address as text, stands for. Claims are made in the order of their kinds.
#[derive(Default)]
struct Claims(BTreeMap<String, Claim>);

impl Claims {
    fn add(&mut self, name: &str, kind: Kind, node: usize, address: Option<Ipv4Addr>) {
        let claim = self.0.entry(name.to_owned()).or_insert(Claim { kind, node: Some(node), address });
        if claim.kind == kind && claim.node != Some(node) {
            claim.node = None;
        }
    }

    fn node_of(&self, name: &str) -> Option<usize> {
        self.0.get(name)?.node
    }

    fn gather(given: &[String], nodes: &[Placement], outside: &Outside) -> Self {
        let given = || given.iter().map(String::as_str).enumerate();
        let hostnames =
            || nodes.iter().map(|node| node.hostname.as_str()).enumerate().filter(|(_, name)| is_plain(name));
        let names = || given().chain(hostnames()).filter(|(_, name)| name.parse::<IpAddr>().is_err());
        let mut claims = Self::default();
        for (node, name) in given() {
            claims.add(name, Kind::Given, node, None);
        }
        for (node, name) in hostnames() {
            claims.add(name, Kind::Hostname, node, None);
        }
        for (node, name) in names() {
            claims.add(name.split('.').next().unwrap_or(name), Kind::Shortened, node, None);
        }
        for (node, placement) in nodes.iter().enumerate() {
            let stated = placement.addresses.iter().map(|address| &address.ip);
            let addresses = stated.chain(&placement.all_addresses).map(IpAddr::to_string);
            // That leaves out IPv6, loopback and the private network's own block.
            for address in addresses.filter(|address| is_plain(address)) {
                claims.add(&address, Kind::Listed, node, None);
            }
        }
        for (address, names) in &outside.hosts {
            let Some(node) = claims.node_of(&address.to_string()) else { continue };
            names.iter().for_each(|name| claims.add(name, Kind::Listed, node, Some(*address)));
        }
        for (node, name) in names().filter(|(_, name)| !name.contains('.')) {
            let by_domain = outside.domain.as_ref().map(|domain| format!("{name}.{domain}"));
            for full_name in outside.full_name(name).into_iter().chain(&by_domain) {
                claims.add(full_name, Kind::Completed, node, None);
            }
        }
        claims
    }
}

/// `given` are the names that the owner gave to the `nodes`, of which this is number `own`.
pub(super) fn lay_out(given: &[String], nodes: &[Placement], own: usize, outside: &Outside) -> (Network, Addresses) {
    let claims = Claims::gather(given, nodes, outside);
    let mut aliases = HashMap::new();
    let mut hosts = Vec::new();
    for (name, claim) in &claims.0 {
        let Some(node) = claim.node else { continue };
        if let Ok(alias) = name.parse::<Ipv4Addr>() {
            aliases.insert(alias, node);
            continue;
        }
        let full_name = outside.full_name(name).filter(|full| *full != name && claims.node_of(full) == Some(node));
        let names = full_name.map_or_else(|| name.clone(), |full| format!("{full} {name}"));
        hosts.push((claim.kind, IpAddr::from(claim.address.unwrap_or(address_of(node))), names));
    }
    // The first line of an address gives its name.
    hosts.sort();

    let is_own = |address: &Ipv4Addr| aliases.get(address) == Some(&own);
    // An address that several nodes have, such as docker0's, leads each to itself.
    let on_interfaces =
        outside.interfaces.iter().flat_map(|interface| &interface.addresses).map(|(address, _)| address);
    let shared = on_interfaces.filter(|address| !aliases.contains_key(address) && is_plain(&address.to_string()));
    let own_addresses = aliases.keys().filter(|address| is_own(address)).chain(shared);
    let has_own_hostname = claims.node_of(&nodes[own].hostname) == Some(own);
    let network = Network {
        address: address_of(own),
        prefix: PREFIX,
        hostname: if has_own_hostname { &nodes[own].hostname } else { &given[own] }.clone(),
        hosts: hosts.into_iter().map(|(_, address, names)| (address, names)).collect(),
        aliases: own_addresses.map(|address| IpAddr::from(*address)).collect(),
        resolver: RESOLVER,
        interfaces: likenesses(&outside.interfaces, own, is_own),
    };
    (network, Addresses { nodes: given.len(), aliases })
}

/// Every interface gets an address at which the other nodes reach this one, since a library may pick any of them.
fn likenesses(interfaces: &[Interface], own: usize, is_own: impl Fn(&Ipv4Addr) -> bool) -> Vec<Interface> {
    let mut likenesses = Vec::from_iter(interfaces.iter().filter(|interface| interface.name != DEVICE).cloned());
    if likenesses.iter().all(|interface| interface.name != USUAL_INTERFACE) {
        likenesses.push(Interface { name: USUAL_INTERFACE.into(), hardware_address: None, addresses: Vec::new() });
    }
    for interface in &mut likenesses {
        interface.addresses.retain(|(address, _)| is_own(address));
        if interface.addresses.is_empty() {
            interface.addresses.push((address_of(own), PREFIX));
        }
    }
    likenesses
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(hostname: &str, addresses: &[&str]) -> Placement {
        let all_addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let hostname = hostname.into();
        Placement { hostname, addresses: Vec::new(), all_addresses, port: 0, slots: None, max_slots: None }
    }

    fn node_named(wanted: &str, (network, addresses): &(Network, Addresses)) -> Option<usize> {
        let (address, _) = network.hosts.iter().find(|(_, names)| names.split(' ').any(|name| name == wanted))?;
        addresses.node_at(address.to_string().parse().unwrap())
    }

    #[test]
    fn every_name_leads_to_one_node_or_to_none() {
        let names = ["a.one", "a.two", "10.0.0.3", "d.one"].map(String::from);
        let nodes = ["twin", "twin", "c.example", "a.one"].map(|hostname| placement(hostname, &[]));
        let layout = lay_out(&names, &nodes, 2, &Outside::default());
        let wanted = ["a.one", "a.two", "a", "twin", "c.example", "c", "d"];
        let expected = [Some(0), Some(1), None, None, Some(2), Some(2), Some(3)];
        assert_eq!(wanted.map(|name| node_named(name, &layout)), expected);
        assert_eq!(layout.1.node_at([10, 0, 0, 3].into()), Some(2));
        assert_eq!(layout.0.aliases, [IpAddr::from([10, 0, 0, 3])]);
        let hostname = |own| lay_out(&names, &nodes, own, &Outside::default()).0.hostname;
        assert_eq!([0, 2, 3].map(hostname), ["a.one", "c.example", "d.one"]);
    }

    #[test]
    fn a_node_keeps_its_aliases_and_an_address_that_all_have_leads_to_no_other() {
        let names = ["n0", "n1"].map(String::from);
        let nodes = [placement("n0", &["10.0.0.1", "172.17.0.1"]), placement("n1", &["10.0.0.2", "172.17.0.1"])];
        let interface = |name: &str, address: [u8; 4]| Interface {
            name: name.into(),
            hardware_address: None,
            addresses: vec![(address.into(), 16)],
        };
        let interfaces = vec![interface("ib0", [10, 0, 0, 1]), interface("docker0", [172, 17, 0, 1])];
        let hosts = "127.0.1.1 n0.home n0\n10.0.0.2 n1-ib # fast\n10.0.0.9 other";
        let layout = lay_out(&names, &nodes, 0, &Outside::parse(hosts, "search site far", interfaces));
        let wanted = ["n0.home", "n1-ib", "n1.site", "n1.far", "other", "fast"];
        assert_eq!(wanted.map(|name| node_named(name, &layout)), [Some(0), Some(1), Some(1), None, None, None]);
        assert_eq!(layout.1.node_at([172, 17, 0, 1].into()), None);
        let private = address_of(0).octets();
        let expected = [interface("ib0", [10, 0, 0, 1]), interface("docker0", private), interface("eth0", private)];
        assert_eq!(layout.0.interfaces, expected);
    }
}
