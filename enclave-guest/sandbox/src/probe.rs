//! What a node allows. Settings do not tell: Ubuntu lets anyone make a namespace, and then denies all in it.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;

use crate::layout::SHM;
use crate::limits::Limits;
use crate::sandbox::Sandbox;
use crate::spec::{Isolation, Network, Spec, Workplace};
use crate::user::User;

/// Settings that forbid user namespaces: the name, the value that forbids, and one that allows.
const SWITCHES: [(&str, &str, &str); 3] = [
    ("user.max_user_namespaces", "0", "1000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

#[derive(Clone, Debug)]
pub struct Ability {
    pub isolation: Isolation,
    /// Why it is not [`Isolation::Full`], with the administrator's fix.
    pub reason: Option<String>,
}

async fn attempt(user: &User, isolation: Isolation) -> Result<()> {
    let network = (isolation == Isolation::Full).then(|| Network {
        address: Ipv4Addr::new(10, 0, 0, 1),
        prefix: 24,
        hostname: "probe".into(),
        hosts: Vec::new(),
        aliases: Vec::new(),
        interfaces: Vec::new(),
        resolver: Ipv4Addr::LOCALHOST,
    });
    let directory = Path::new(SHM).join("secmpi-probe");
    let spec = Spec {
        user: user.clone(),
        isolation,
        directory,
        backing: None,
        shares: Vec::new(),
        automounts: Vec::new(),
        network,
        volume: None,
        limits: Limits::default(),
        workplace: Workplace { in_place: Some("/".into()), ..Workplace::default() },
    };
    Sandbox::start(spec).await?.0.destroy().await;
    Ok(())
}

fn fix() -> String {
    let is_set = |name: &str, value: &str| {
        std::fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/")))
            .is_ok_and(|found| found.trim() == value)
    };
    match SWITCHES.into_iter().find(|(name, forbids, _)| is_set(name, forbids)) {
        Some((name, _, allows)) => format!("an administrator allows user namespaces with `sysctl {name}={allows}`"),
        None => {
            "the node must allow user namespaces and mounts in them; if it is a container, so must its runtime".into()
        }
    }
}

/// Finds the most that this node can give, by building it.
pub async fn probe(user: &User) -> Result<Ability> {
    let Err(no_network) = attempt(user, Isolation::Full).await else {
        return Ok(Ability { isolation: Isolation::Full, reason: None });
    };
    Ok(match attempt(user, Isolation::NoNetwork).await {
        Ok(()) => Ability { isolation: Isolation::NoNetwork, reason: Some(format!("{no_network:#}")) },
        Err(error) => Ability { isolation: Isolation::Bare, reason: Some(format!("{error:#} ({})", fix())) },
    })
}
