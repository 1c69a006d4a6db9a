//! The devices that sectcp shows to UCX.
//!
//! By default there is one, which stands for all of the node's addresses: callers find the one that reaches it.
//! `UCX_NET_DEVICES` makes one of each network device that it names.

use crate::job::Job;
use secmpi_proto::routes::{Address, MAX_ADDRESSES};

pub(crate) const MAX_CONNECTIONS: u32 = 8;
/// Where a job's `UCX_NET_DEVICES` is kept. It names devices of the host, which mean nothing to UCX in a sandbox.
const MOVED: &str = "SECMPI_NET_DEVICES";
/// What UCX gets in its place. UCX drops the comma, by which we tell this from a user's "all".
const STAND_IN: &str = "all,";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Device {
    pub(crate) name: String,
    /// One bit for each of the node's addresses on which it may be dialled.
    pub(crate) addresses: u32,
}

/// Outside a job there is a device that can be queried, as `ucx_info` does, and has no address.
pub(crate) fn list() -> Result<Vec<Device>, String> {
    let Ok(job) = Job::get() else { return Ok(vec![Device { name: "secmpi".into(), addresses: 0 }]) };
    if is_declined(job) {
        return Ok(Vec::new());
    }
    let wanted = setting("UCX_NET_DEVICES").filter(|wanted| wanted != STAND_IN).or_else(|| setting(MOVED));
    choose(job.own_addresses(), wanted.as_deref().unwrap_or("all"), connections())
}

/// Whether this rank is to do as one that lacks sectcp.
pub(crate) fn is_declined(job: &Job) -> bool {
    job.has_private_network && connections() == 0
}

fn connections() -> u32 {
    setting("UCX_SECTCP_CONNECTIONS").and_then(|count| count.parse().ok()).unwrap_or(1)
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Takes `UCX_NET_DEVICES` for sectcp alone, so that it does not hide tcp on the private network.
///
/// # Safety
/// The process has no other thread.
pub(crate) unsafe fn take_setting() {
    if let Some(wanted) = std::env::var_os("UCX_NET_DEVICES").filter(|wanted| wanted != STAND_IN) {
        // SAFETY: by this function's contract.
        unsafe {
            std::env::set_var(MOVED, wanted);
            std::env::set_var("UCX_NET_DEVICES", STAND_IN);
        }
    }
}

fn choose(own: &[Address], wanted: &str, connections: u32) -> Result<Vec<Device>, String> {
    let own = &own[..own.len().min(MAX_ADDRESSES)];
    let mask = |allows: &dyn Fn(&str) -> bool| {
        (0..).zip(own).filter(|(_, own)| allows(&own.device)).map(|(bit, _)| 1 << bit).sum()
    };
    let names = |list: &str, device: &str| list.split(',').any(|name| name == device);
    let devices: Vec<Device> = if wanted == "all" || wanted.starts_with('^') {
        let allows = |device: &str| !wanted.strip_prefix('^').is_some_and(|denied| names(denied, device));
        let best = own.iter().filter(|own| allows(&own.device)).min_by_key(|own| own.is_host_local());
        let name = best.map(|best| best.device.as_str()).or(own.is_empty().then_some("lo"));
        let device = |name: &str, index| Device {
            name: if index == 0 { name.into() } else { format!("{name}+{index}") },
            addresses: mask(&allows),
        };
        name.into_iter()
            .flat_map(|name| (0..connections.clamp(1, MAX_CONNECTIONS)).map(move |index| device(name, index)))
            .collect()
    } else {
        let device = |name: &str| Device { name: name.into(), addresses: mask(&|device| device == name) };
        wanted.split(',').map(device).filter(|device| device.addresses != 0).collect()
    };
    if devices.is_empty() {
        let mut present: Vec<&str> = own.iter().map(|own| own.device.as_str()).collect();
        present.dedup();
        return Err(format!(
            "UCX_NET_DEVICES={wanted} leaves no device with an IP address; unset it, or name one of: {}",
            present.join(", ")
        ));
    }
    Ok(devices)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(wanted: &str, connections: u32) -> Result<String, String> {
        let address = |device: &str| Address { device: device.into(), ip: [10, 0, 0, 1].into(), prefix: 24 };
        let devices = choose(&["docker0", "eth0", "eth0", "ib0"].map(address), wanted, connections)?;
        Ok(devices.iter().map(|device| format!("{}:{:04b} ", device.name, device.addresses)).collect())
    }

    #[test]
    fn the_setting_picks_the_addresses() {
        assert_eq!(chosen("all", 1).unwrap(), "eth0:1111 ");
        assert_eq!(chosen("all", 2).unwrap(), "eth0:1111 eth0+1:1111 ");
        assert_eq!(chosen("^eth0", 1).unwrap(), "ib0:1001 ");
        assert_eq!(chosen("ib0,mlx5_0:1,eth0", 1).unwrap(), "ib0:1000 eth0:0110 ");
        assert!(chosen("mlx5_0:1", 1).unwrap_err().ends_with("name one of: docker0, eth0, ib0"));
    }
}
