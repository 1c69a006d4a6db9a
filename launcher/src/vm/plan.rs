//! Decides what each host starts, from the owner's options and from what the hosts say they can do.

use std::net::Ipv4Addr;
use std::path::{PathBuf, absolute};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use secmpi_attest::Policy;
use secmpi_qemu::{Accelerator, HostCheck, HostFirmware, MAX_NODES, Network, Offer, Security, Spec};
use secmpi_wire::PublicKey;

use super::guests::all;
use super::options::{Accel, Fabric, Options, Platform};
use crate::console;

const BRIDGE: &str = "secmpi0";

pub(super) struct Candidate {
    /// This machine has none.
    pub(super) name: Option<String>,
    pub(super) slots: Option<u32>,
    pub(super) offer: Offer,
}

impl Candidate {
    fn title(&self) -> String {
        self.name.as_ref().map_or("this host".into(), |name| format!("host {name}"))
    }

    /// Fails with the first thing that keeps SEV-SNP guests from starting, and its fix.
    fn check_snp(&self, accelerator: Accelerator) -> Result<()> {
        let title = self.title();
        let advice = "`secmpi doctor --snp` makes every check, and --platform tpm simulates an enclave";
        for HostCheck { name, finding, fix } in &self.offer.snp_checks {
            if let Some(fix) = fix {
                bail!("there is no SEV-SNP on {title}: {name}: {finding}\nfix: {fix}\n{advice}");
            }
        }
        ensure!(self.offer.snp_is_enabled && self.offer.snp.is_some(), "there is no SEV-SNP on {title}; {advice}");
        ensure!(
            accelerator == Accelerator::Kvm,
            "SEV-SNP needs KVM, and on {title} you must be allowed to open /dev/kvm"
        );
        Ok(())
    }

    /// This is only a warning, since the owner may judge the guests by another policy than the one that `up` writes.
    pub(super) fn warn_of_old_firmware(&self) {
        let Some(HostFirmware { cpuid, reported_tcb }) = self.offer.snp_firmware else { return };
        if let Err(refusal) = Policy::of_bulletins().check_host_firmware(cpuid, reported_tcb) {
            let title = self.title();
            console::note(format_args!(
                "warning: the policy will refuse the guests on {title}: {refusal}; update its BIOS"
            ));
        }
    }
}

impl Options {
    /// The bridge on which hosts are to try for a port.
    pub(super) fn bridge(&self, elsewhere: bool) -> Option<String> {
        let may_serve = self.network == Fabric::Tap || (self.network == Fabric::Auto && elsewhere);
        self.bridge.clone().or_else(|| may_serve.then(|| BRIDGE.into()))
    }

    pub(super) fn qemu(&self) -> Result<PathBuf> {
        Ok(if self.qemu.components().count() > 1 { absolute(&self.qemu)? } else { self.qemu.clone() })
    }

    /// Whether the guests run under SEV-SNP. Another host's word never lowers the level: only an option does.
    pub(super) fn is_confidential(&self, hosts: &[Candidate]) -> Result<bool> {
        let is_able = |host: &Candidate| host.offer.snp_is_enabled && self.accelerator(host) == Accelerator::Kvm;
        let is_wanted = match (self.platform, hosts) {
            (Platform::Auto, [own @ Candidate { name: None, .. }]) => is_able(own),
            (Platform::Auto, _) => self.accel != Accel::Tcg,
            (platform, _) => platform == Platform::Snp,
        };
        if is_wanted {
            all(hosts.iter().map(|host| host.check_snp(self.accelerator(host))))?;
        }
        Ok(is_wanted)
    }

    /// One for each host, in their order.
    pub(super) fn specs(&self, hosts: &[Candidate], owners: &[PublicKey], from_disk: bool) -> Result<Vec<Spec>> {
        let (is_confidential, network) = (self.is_confidential(hosts)?, self.network(hosts)?);
        let total = self.nodes.map_or(hosts.len(), usize::from);
        ensure!(
            total <= MAX_NODES.into(),
            "a cluster has at most {MAX_NODES} guests: ask for fewer nodes, or name fewer hosts"
        );
        ensure!(
            total >= hosts.len(),
            "--nodes counts the guests of all hosts together: give at least {}, or name fewer hosts",
            hosts.len()
        );
        let first_of = |place: usize| (place * total).div_ceil(hosts.len()) as u8;
        all(hosts.iter().enumerate().map(|(place, host)| {
            let nodes = first_of(place)..first_of(place + 1);
            let share = host.slots.map_or(1, |slots| slots / nodes.len() as u32).clamp(1, u8::MAX.into()) as u8;
            let snp = host.offer.snp.filter(|_| is_confidential);
            let host_data = secmpi_attest::owners_digest(owners);
            Ok(Spec {
                nodes,
                vcpus: self.vcpus.unwrap_or(share),
                memory_mib: self.memory,
                from_disk: from_disk && !is_confidential,
                qemu: self.qemu()?,
                accelerator: self.accelerator(host),
                security: snp.map_or(Security::Tpm, |processor| Security::Snp { host_data, processor }),
                owners: owners.iter().map(PublicKey::to_string).collect(),
                listen: self.address(host, &network)?,
                network: network.clone(),
                boot_timeout: Duration::from_secs(self.boot_timeout.into()),
                watchdog: Duration::from_secs(self.watchdog.into()),
                one_job: None,
            })
        }))
    }

    fn accelerator(&self, host: &Candidate) -> Accelerator {
        let is_kvm = self.accel == Accel::Kvm || (self.accel == Accel::Auto && host.offer.kvm);
        if is_kvm { Accelerator::Kvm } else { Accelerator::Tcg }
    }

    fn address(&self, host: &Candidate, network: &Network) -> Result<Ipv4Addr> {
        if let Some(name) = &host.name {
            let advice =
                || format!("on host {name}, that name has no IPv4 address other than loopback: name it by its address");
            return host.offer.address.with_context(advice);
        }
        let address = self.listen.unwrap_or(Ipv4Addr::LOCALHOST);
        ensure!(!address.is_unspecified(), "--listen takes the one address at which you reach this host");
        let is_useless = *network == Network::Passt && address.is_loopback();
        ensure!(!is_useless, "guests cannot reach each other at loopback: give --listen another address of this host");
        Ok(address)
    }

    fn network(&self, hosts: &[Candidate]) -> Result<Network> {
        let elsewhere = hosts.iter().any(|host| host.name.is_some());
        let fabric = match self.network {
            Fabric::Auto if self.bridge.is_some() => Fabric::Tap,
            Fabric::Auto if !elsewhere => Fabric::Switch,
            Fabric::Auto if hosts.iter().all(|host| host.offer.no_tap.is_none()) => Fabric::Tap,
            Fabric::Auto => Fabric::Passt,
            chosen => chosen,
        };
        ensure!(
            fabric == Fabric::Switch || self.capture.is_none(),
            "--capture needs the switch (--network switch); on other networks, use tcpdump"
        );
        ensure!(fabric == Fabric::Tap || self.bridge.is_none(), "--bridge is for --network tap only");
        ensure!(
            fabric != Fabric::Switch || hosts.len() == 1,
            "the switch joins the guests of one host only: use --network passt or --network tap"
        );
        all(hosts.iter().map(|host| match (fabric, &host.offer) {
            (Fabric::Tap, Offer { no_tap: Some(why), .. }) => bail!("{} gives no tap device: {why}", host.title()),
            (Fabric::Passt, Offer { passt: false, .. }) => bail!("{} lacks passt: install that package", host.title()),
            _ => Ok(()),
        }))?;
        Ok(match (fabric, self.bridge(elsewhere)) {
            (Fabric::Tap, Some(bridge)) => {
                // From the reserved 240.0.0.0/5, so that guests answer for no address of the site or of another cluster.
                let [a, b, c] = secmpi_wire::random();
                Network::Tap { bridge, subnet: [240 | a & 7, b, c] }
            }
            (Fabric::Passt, _) => Network::Passt,
            _ => Network::Switch { capture: self.capture.as_deref().map(absolute).transpose()? },
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use secmpi_qemu::Generation;

    use super::*;

    #[derive(Parser)]
    struct Up {
        #[command(flatten)]
        options: Options,
    }

    fn host(name: &str, slots: u32, snp: Option<Generation>) -> Candidate {
        let (address, no_tap) = (Some([192, 0, 2, 1].into()), Some("it has no bridge".into()));
        let offer =
            Offer { kvm: true, snp_is_enabled: snp.is_some(), snp, passt: true, no_tap, address, ..Offer::default() };
        Candidate { name: Some(name.into()), slots: Some(slots), offer }
    }

    fn specs(words: &str, hosts: &[Candidate]) -> Result<Vec<Spec>, String> {
        let accel = if words.contains("--accel") { "up" } else { "up --accel auto" };
        let options = Up::parse_from(accel.split(' ').chain(words.split_whitespace())).options;
        options.specs(hosts, &[PublicKey([1; 32])], false).map_err(|error| error.to_string())
    }

    #[test]
    fn guests_are_spread_and_get_their_hosts_slots_and_processor() {
        let hosts = [host("a", 8, Some(Generation::Milan)), host("b", 300, Some(Generation::Turin))];
        let shares = |words| Vec::from_iter(specs(words, &hosts).unwrap().into_iter().map(|s| (s.nodes, s.vcpus)));
        assert_eq!(shares(""), [(0..1, 8), (1..2, 255)]);
        assert_eq!(shares("--nodes 5"), [(0..3, 2), (3..5, 150)]);
        assert_eq!(shares("--vcpus 4"), [(0..1, 4), (1..2, 4)]);
        assert!(matches!(specs("", &hosts).unwrap()[1].security, Security::Snp { processor: Generation::Turin, .. }));
        assert!(specs("--nodes 1", &hosts).unwrap_err().contains("at least 2"));
    }

    #[test]
    fn no_host_can_talk_the_owner_out_of_sev_snp() {
        let mut hosts = [host("a", 1, Some(Generation::Genoa)), host("b", 1, None)];
        assert!(specs("", &hosts).unwrap_err().contains("no SEV-SNP on host b"));
        assert!(specs("", &hosts[1..]).is_err());
        for words in ["--platform tpm", "--accel tcg"] {
            assert!(specs(words, &hosts).unwrap().iter().all(|spec| spec.security == Security::Tpm));
        }
        hosts[0].offer.kvm = false;
        assert!(specs("", &hosts[..1]).unwrap_err().contains("/dev/kvm"));
    }

    #[test]
    fn a_failed_check_stops_the_guests_even_where_kvm_offers_sev_snp() {
        let mut own = Candidate { name: None, ..host("", 1, Some(Generation::Genoa)) };
        let fix = Some("install QEMU 9.1".into());
        own.offer.snp_checks = vec![HostCheck { name: "qemu".into(), finding: "7.2 is too old".into(), fix }];
        let hosts = [own];
        assert!(specs("", &hosts).unwrap_err().contains("qemu: 7.2 is too old\nfix: install QEMU 9.1"));
        assert_eq!(specs("--platform tpm", &hosts).unwrap()[0].security, Security::Tpm);
    }

    #[test]
    fn the_network_is_the_best_that_every_host_allows() {
        let mut hosts = [host("a", 1, None), host("b", 1, None)];
        let network =
            |words, hosts: &[_]| specs(&format!("--platform tpm {words}"), hosts).map(|s| s[0].network.clone());
        hosts[0].offer.no_tap = None;
        assert_eq!(network("", &hosts), Ok(Network::Passt));
        assert!(network("--network tap", &hosts).unwrap_err().contains("host b gives no tap device: it has no bridge"));
        assert!(network("--network switch", &hosts).unwrap_err().contains("one host only"));
        hosts[1].offer.passt = false;
        assert!(network("", &hosts).unwrap_err().contains("host b lacks passt"));
        hosts[1].offer.no_tap = None;
        assert!(matches!(network("", &hosts), Ok(Network::Tap { subnet: [240..=247, ..], .. })));
    }
}
