//! The addresses by which the owner knows a node. Behind NAT the node has none of them, yet its peers may need them.

use std::net::IpAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::process::Command;
use tokio::time::timeout;

use super::route::Route;

const LIMIT: Duration = Duration::from_secs(5);

/// Only a name that reaching the node has resolved already is resolved again.
pub(super) async fn addresses(name: &str, route: &Route) -> Vec<IpAddr> {
    let found = async {
        let host = match route {
            Route::Standing { address } => address.rsplit_once(':')?.0.trim_matches(['[', ']']).to_owned(),
            Route::Login { command, .. } if Path::new(command.first()?).ends_with("ssh") => ssh_host(command).await?,
            _ => name.parse::<IpAddr>().ok()?.to_string(),
        };
        Some(Vec::from_iter(lookup_host((host, 0)).await.ok()?.map(|found| found.ip())))
    };
    let mut found = timeout(LIMIT, found).await.ok().flatten().unwrap_or_default();
    found.retain(|ip| !ip.is_loopback() && !ip.is_unspecified());
    found
}

/// What ssh's own settings make of the name. Behind a gateway, a name means nothing here.
async fn ssh_host(command: &[String]) -> Option<String> {
    let mut ssh = Command::new(&command[0]);
    let output = ssh.arg("-G").args(&command[1..]).stdin(Stdio::null()).kill_on_drop(true).output().await.ok()?;
    let settings = String::from_utf8_lossy(&output.stdout);
    let get = |key| settings.lines().find_map(|line| line.strip_prefix(key));
    let is_direct = get("proxyjump ").or(get("proxycommand ")).is_none();
    get("hostname ").filter(|host| is_direct || host.parse::<IpAddr>().is_ok()).map(String::from)
}
