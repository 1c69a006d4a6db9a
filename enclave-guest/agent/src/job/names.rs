//! The names and addresses by which a job's nodes know each other inside.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use secmpi_mesh::{Addresses, PREFIX, RESOLVER, address_of};
use secmpi_proto::names::is_plain;
use secmpi_sandbox::Network;

/// `names` are those that the owner gave, and `hostnames` those that the nodes have for themselves.
pub(super) fn lay_out(names: &[String], hostnames: &[&str], own: usize) -> (Network, Addresses) {
    let short = |name: &str| name.split('.').next().filter(|_| name.parse::<IpAddr>().is_err()).map(str::to_owned);
    let given = || names.iter().map(String::as_str).enumerate();
    let found = || hostnames.iter().copied().enumerate().filter(|(_, name)| is_plain(name));
    // A name of an earlier kind wins. One that two nodes have within a kind names neither.
    let kinds: [Vec<(usize, String)>; 3] = [
        given().map(|(node, name)| (node, name.to_owned())).collect(),
        found().map(|(node, name)| (node, name.to_owned())).collect(),
        given().chain(found()).filter_map(|(node, name)| Some((node, short(name)?))).collect(),
    ];
    let mut owners: BTreeMap<String, (usize, Option<usize>)> = BTreeMap::new();
    for (kind, (node, name)) in
        kinds.into_iter().enumerate().flat_map(|(kind, all)| all.into_iter().map(move |one| (kind, one)))
    {
        let owner = owners.entry(name).or_insert((kind, Some(node)));
        if owner.0 == kind && owner.1 != Some(node) {
            owner.1 = None;
        }
    }

    let is_own = |name: &str| owners.get(name).is_some_and(|owner| owner.1 == Some(own));
    let hostname = if is_own(hostnames[own]) { hostnames[own] } else { &names[own] }.to_owned();
    let mut addresses = Addresses { nodes: names.len(), ..Addresses::default() };
    let mut hosts = Vec::new();
    for (name, (kind, node)) in owners {
        match (node, name.parse::<Ipv4Addr>()) {
            (Some(node), Ok(alias)) => _ = addresses.aliases.insert(alias, node),
            (Some(node), Err(_)) => hosts.push((kind, IpAddr::from(address_of(node)), name)),
            (None, _) => {}
        }
    }
    // The first line of an address gives its name.
    hosts.sort();
    let network = Network {
        address: address_of(own),
        prefix: PREFIX,
        hostname,
        hosts: hosts.into_iter().map(|(_, address, name)| (address, name)).collect(),
        aliases: addresses.aliases.iter().filter(|(_, node)| **node == own).map(|(alias, _)| (*alias).into()).collect(),
        resolver: RESOLVER,
    };
    (network, addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_leads_to_one_node_or_to_none() {
        let names = ["a.one", "a.two", "10.0.0.3", "d.one"].map(String::from);
        let hostnames = ["twin", "twin", "c.example", "a.one"];
        let (network, addresses) = lay_out(&names, &hostnames, 2);
        let node_of = |wanted: &str| {
            let mut found = network.hosts.iter().filter(|(_, name)| name == wanted);
            found.next().and_then(|(address, _)| addresses.node_at(address.to_string().parse().unwrap()))
        };
        let wanted = ["a.one", "a.two", "a", "twin", "c.example", "c", "d"];
        assert_eq!(wanted.map(node_of), [Some(0), Some(1), None, None, Some(2), Some(2), Some(3)]);
        assert_eq!(addresses.node_at([10, 0, 0, 3].into()), Some(2));
        assert_eq!(network.aliases, [IpAddr::from([10, 0, 0, 3])]);
        let hostname = |own| lay_out(&names, &hostnames, own).0.hostname;
        assert_eq!([0, 2, 3].map(hostname), ["a.one", "c.example", "d.one"]);
    }
}
