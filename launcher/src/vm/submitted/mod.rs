//! `secmpi run --slurm --image`: one VM on each node of an allocation that has just started.
//!
//! The steps are those of `secmpi vm up`, and so is the program that takes them on each node. The image goes to the
//! cluster's storage once, and each node is asked through its [VM host](secmpi_proto::vm_host).

mod guest;
mod options;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use secmpi_attest::Policy;
use secmpi_glue::supervisor::NodeStatus;
use secmpi_proto::gateway::vm_files;
use secmpi_proto::text::{counted, size};
use secmpi_proto::vm_host::{GetResources, HELPER, OpenHelper, Resources, SENT_HELPER};
use secmpi_qemu::{Accelerator, Call, Enquiry, Offer, OneJob, Security, Spec};
use secmpi_wire::Assurance;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::guests::{Guests, all};
use super::image::Image;
use super::options::{Options, Platform};
use super::plan::Candidate;
use crate::console::{by_message, note};
use crate::nodes::{Allocation, GuestHost, Link, Links, Route, StartedAllocation, Target, VmHost};
use crate::{external, install};
pub(crate) use options::ImageArgs;

/// What all tasks of one submission share.
pub(crate) struct SubmittedVms {
    options: Options,
    memory_mib: Option<u32>,
    image: Arc<Image>,
    /// The user's `--policy`, which takes the place of the one that is computed from the image.
    own_policy: Option<Policy>,
    /// There is none if the cluster has secmpi installed.
    helper: Option<PathBuf>,
    helper_is_sent: OnceCell<()>,
    image_is_sent: OnceCell<()>,
}

/// A node whose VM host has answered.
struct ReachedNode {
    link: Link,
    helper: GuestHost,
    resources: Resources,
    candidate: Candidate,
}

impl SubmittedVms {
    /// `None` without `--image`. This finds whatever is wrong with the image or the policy, before anything is queued.
    pub fn check(args: &ImageArgs, own_policy: Option<Policy>, sends_helper: bool) -> Result<Option<Self>> {
        let Some(path) = &args.image else { return Ok(None) };
        let options = args.as_for_vm_up()?;
        if let Some(policy) = &own_policy {
            check_policy(policy, options.platform)?;
        }
        let unusable = || format!("cannot use the image {}", path.display());
        let image = Image::open(&options).with_context(unusable)?;
        ensure!(
            image.owners.contains(&secmpi_config::owner_key()?.public()),
            "the image {} was built for other owners, so its VMs would not obey you: build it without --owner",
            path.display()
        );
        if options.platform == Platform::Snp {
            external::measure_image(path, &["--vcpus=1".into()]).with_context(unusable)?;
        }
        Ok(Some(Self {
            options,
            memory_mib: args.memory,
            image: Arc::new(image),
            own_policy,
            helper: sends_helper.then(|| install::find(HELPER)).transpose()?,
            helper_is_sent: OnceCell::new(),
            image_is_sent: OnceCell::new(),
        }))
    }

    /// Boots the VMs, and puts them in the place of the nodes in `started`. Returns the policy that admits them.
    pub async fn boot(
        &self,
        allocation: &Allocation,
        started: &mut StartedAllocation,
        patience: u32,
    ) -> Result<Policy> {
        // These sessions are apart from the job's, since a VM host takes none of an agent's requests.
        let mut links = Links::new(secmpi_config::owner_key()?);
        links.patience = patience;
        let send_helper = async || match &self.helper {
            Some(helper) => allocation.put_vm_file(SENT_HELPER, helper, patience).await,
            None => Ok(()),
        };
        self.helper_is_sent.get_or_try_init(send_helper).await?;
        let nodes = all(join_all(started.targets.iter().map(|target| self.reach(target, &links))).await)?;

        let mut sessions = Vec::new();
        let mut resources = Vec::new();
        let mut candidates = Vec::new();
        let mut guests = Guests { hosts: Vec::new() };
        for node in nodes {
            sessions.push(node.link);
            resources.push(node.resources);
            candidates.push(node.candidate);
            guests.hosts.push(node.helper);
        }
        let specs = self.specs(&started.targets, &candidates, &resources)?;
        self.image_is_sent.get_or_try_init(|| self.send_image(allocation, &specs[0], patience)).await?;

        announce(&started.targets, &specs);
        let starts = guests.hosts.iter_mut().zip(&specs).map(|(host, spec)| {
            host.ask::<Vec<u8>>(Call::StartFrom { spec: spec.clone(), image: vm_files(&allocation.task.submission) })
        });
        let tpm_authorities = all(join_all(starts).await)?;
        let policy = self.policy(&specs, tpm_authorities).await?;
        let names = Vec::from_iter(specs.iter().map(|spec| spec.name(spec.nodes.start)));
        let ready = guests.wait(&names).await?;
        all(join_all(guests.hosts.iter_mut().map(|host| host.ask::<()>(Call::EndWithGuests))).await)?;

        for ((target, vm), session) in started.targets.iter_mut().zip(ready).zip(sessions) {
            let NodeStatus { agent, address, .. } = vm;
            let agent = agent.with_context(|| format!("{} gives no port for its VM's agent", target.name))?;
            target.route.lead_to_vm(agent);
            target.addresses = vec![address.into()];
            started.vm_hosts.push(VmHost { session, agent });
        }
        guest::keep_harmless(&mut started.variables);
        Ok(policy)
    }

    /// Asks a node what Slurm has given it, and what it can do for a VM.
    async fn reach(&self, target: &Target, links: &Links) -> Result<ReachedNode> {
        let name = target.name.clone();
        let open = async {
            let link = links.open(&name, &target.route, None).await?;
            let resources = link.connection.call(GetResources).await?;
            let stream = link.connection.open(OpenHelper).await?;
            anyhow::Ok((link, resources, stream))
        };
        let (link, resources, stream) = open.await.with_context(|| format!("host {name}"))?;
        let mut helper = GuestHost::over(&name, stream);

        // The program's path is one on the node, so it is not made absolute here.
        let enquiry =
            Enquiry { name: Some(name.clone()), qemu: self.options.qemu.clone(), bridge: self.options.bridge(true) };
        let mut offer: Offer = helper.ask(Call::Enquire(enquiry)).await?;
        // Slurm's name for a node need not resolve there.
        offer.address = offer.address.or_else(|| first_ipv4_address(&target.route));
        helper.record.directory = offer.scratch.join(format!("secmpi-vm-{}", hex::encode(secmpi_wire::random::<8>())));
        let candidate = Candidate { name: Some(name), slots: Some(resources.cpus), offer };
        Ok(ReachedNode { link, helper, resources, candidate })
    }

    /// One for each node. Under SEV-SNP, this fails unless every node passes the checks of `secmpi doctor --snp`.
    fn specs(&self, targets: &[Target], candidates: &[Candidate], resources: &[Resources]) -> Result<Vec<Spec>> {
        let mut specs = self.options.specs(candidates, &self.image.owners, self.image.boots_from_disk())?;
        if self.options.platform == Platform::Snp {
            candidates.iter().for_each(Candidate::warn_of_old_firmware);
        }
        for ((spec, target), resources) in specs.iter_mut().zip(targets).zip(resources) {
            let memory_mib = guest::memory(self.memory_mib, resources.memory_mib);
            spec.memory_mib = memory_mib.with_context(|| format!("host {}", target.name))?;
            spec.qemu = self.options.qemu.clone();
            spec.one_job = Some(OneJob { name: guest::name_after(&target.name) });
        }
        Ok(specs)
    }

    async fn send_image(&self, allocation: &Allocation, spec: &Spec, patience: u32) -> Result<()> {
        let paths = self.image.boot_files(spec)?;
        let mut total = 0;
        for path in &paths {
            total += path.metadata().with_context(|| format!("cannot read {}", path.display()))?.len();
        }
        note(format_args!("sending the image, {}, to {}", size(total), allocation.gateway.destination));
        for (name, path) in spec.boot_files().iter().zip(&paths) {
            allocation.put_vm_file(name, path, patience).await?;
        }
        Ok(())
    }

    /// The measurements are computed from the image on this machine. Only a simulation takes anything from the nodes:
    /// the authorities of their software TPMs.
    async fn policy(&self, specs: &[Spec], tpm_authorities: Vec<Vec<u8>>) -> Result<Policy> {
        let is_simulated = self.options.platform == Platform::Tpm;
        if let Some(mut policy) = self.own_policy.clone() {
            for authority in tpm_authorities.iter().filter(|_| is_simulated) {
                policy.trust_simulated_root(authority)?;
            }
            return Ok(policy);
        }
        let image = self.image.clone();
        let specs = specs.to_vec();
        let measure = move || match is_simulated {
            true => simulated_policy(&image, &tpm_authorities),
            false => image.snp_policy(&specs),
        };
        Ok(Policy::parse(&spawn_blocking(measure).await??)?)
    }
}

fn check_policy(policy: &Policy, platform: Platform) -> Result<()> {
    ensure!(
        !policy.images().is_empty(),
        "the policy lists no image, so it cannot tell your VMs from any others: leave out --policy, and secmpi \
         computes one from --image"
    );
    ensure!(
        platform == Platform::Snp || policy.minimum() <= Assurance::Simulated,
        "the policy asks for the level {}, and VMs with --platform tpm are only simulated: leave out one of the two",
        policy.minimum()
    );
    Ok(())
}

fn simulated_policy(image: &Image, tpm_authorities: &[Vec<u8>]) -> Result<String> {
    let directory = tempfile::tempdir().context("cannot make a temporary directory")?;
    let mut paths = Vec::new();
    for (index, certificate) in tpm_authorities.iter().enumerate() {
        let path = directory.path().join(format!("{index}.der"));
        std::fs::write(&path, certificate)?;
        paths.push(path);
    }
    image.tpm_policy(&paths)
}

fn first_ipv4_address(route: &Route) -> Option<Ipv4Addr> {
    let Route::Submitted { addresses, .. } = route else { return None };
    addresses.iter().find_map(|address| match address.ip() {
        IpAddr::V4(ip) => Some(ip),
        IpAddr::V6(_) => None,
    })
}

/// Says what is about to start, in one line for all nodes that are alike.
fn announce(targets: &[Target], specs: &[Spec]) {
    let describe = |spec: &Spec| {
        let protection = match (spec.security, spec.accelerator) {
            (Security::Snp { .. }, _) => "SEV-SNP",
            (Security::Tpm, Accelerator::Kvm) => "KVM with a software TPM",
            (Security::Tpm, Accelerator::Tcg) => "software emulation, which is slow",
        };
        let vcpus = counted(spec.vcpus.into(), "vCPU");
        format!("starting a VM with {vcpus} and {}, under {protection}", guest::mebibytes(spec.memory_mib.into()))
    };
    let lines = targets.iter().zip(specs).map(|(target, spec)| (target.name.as_str(), describe(spec)));
    by_message(lines).iter().for_each(note);
}
