//! `secmpi vm up`: asks the hosts, boots the guests, and writes the policy that admits them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use secmpi_qemu::{Accelerator, Call, Enquiry, MAX_NODES, Network, Security, Spec, node_name};

use super::directory::GuestDirectory;
use super::guests::{Guests, all};
use super::image::Image;
use super::options::{Fabric, Options, Platform};
use super::plan::Candidate;
use crate::nodes::{GuestHost, HostAccess, HostRecord};
use crate::{console, hosts};

pub(super) fn run(directory: &GuestDirectory, options: &Options) -> Result<()> {
    if options.platform != Platform::Hafnium {
        ensure!(!options.arm.any_is_given(), "--description and --cpu need --platform hafnium");
        return console::block_on(up(directory, options));
    }
    let Options { image: None, owner: None, capture: None, firmware: None, host: None, hostfile: None, .. } = options
    else {
        anyhow::bail!("--platform hafnium takes no --image, --owner, --capture, --firmware or other hosts");
    };
    let (nodes, vcpus) = (options.nodes.unwrap_or(1), options.vcpus.unwrap_or(1));
    crate::arm::up(directory.path(), &options.arm, nodes, vcpus, options.memory)
}

async fn up(directory: &GuestDirectory, options: &Options) -> Result<()> {
    let mut places = other_hosts(options)?;
    let elsewhere = !places.is_empty();
    if !elsewhere {
        places.push((directory.this_machine()?, None));
    }
    let mut guests = Guests { hosts: GuestHost::all(places.iter().map(|(record, _)| record.clone())) };
    let enquiries = guests.hosts.iter_mut().zip(places).map(async |(host, (HostRecord { name, .. }, slots))| {
        let enquiry = Enquiry { name: name.clone(), qemu: options.qemu()?, bridge: options.bridge(elsewhere) };
        Ok(Candidate { name, slots, offer: host.ask(Call::Enquire(enquiry)).await? })
    });
    let candidates = all(join_all(enquiries).await)?;
    let is_confidential = options.is_confidential(&candidates)?;
    if is_confidential {
        candidates.iter().for_each(Candidate::warn_of_old_firmware);
    }
    let image = Image::open(options)?;
    let specs = options.specs(&candidates, &image.owners, image.boots_from_disk())?;
    // Before the boot, so that unsuitable firmware is refused at once.
    let policy = is_confidential.then(|| image.snp_policy(&specs)).transpose()?;
    let files = image.boot_files(&specs[0])?;

    let _claim = directory.claim().await?;
    if elsewhere {
        let id = secmpi_wire::random();
        for ((host, candidate), spec) in guests.hosts.iter_mut().zip(&candidates).zip(&specs) {
            let name = format!("secmpi-vm-{}-{}", hex::encode(id), spec.nodes.start);
            host.record.directory = candidate.offer.scratch.join(name);
        }
        let records = Vec::from_iter(guests.hosts.iter().map(|host| &host.record));
        directory.cluster.record_hosts(id, &records)?;
    }
    if let Err(error) = boot(directory, &mut guests, &specs, &files, policy, &image).await {
        if directory.cluster.has_guests()
            && let Err(remains) = directory.take_down(Ok(guests), false).await
        {
            console::note(format_args!("cannot clean up: {remains:#}"));
        }
        return Err(error);
    }
    console::note(match is_confidential {
        true => "the guests run under SEV-SNP, so `secmpi vm reset` boots them again from the start",
        false => "the guests are simulated: they are not confidential, as their host can read them",
    });
    console::note(format_args!(
        "use them with `secmpi run --cluster {0}`; end them with `secmpi vm down --cluster {0}`",
        directory.path().display()
    ));
    Ok(())
}

/// Each with its slots. Options that only this machine can serve set a Slurm allocation aside.
fn other_hosts(options: &Options) -> Result<Vec<(HostRecord, Option<u32>)>> {
    let stays_here = options.network == Fabric::Switch || options.listen.is_some() || options.capture.is_some();
    let (hosts, job) = match (&options.host, &options.hostfile) {
        (Some(list), _) => (hosts::from_list(list)?, None),
        (_, Some(path)) => (hosts::from_file(path)?, None),
        _ if stays_here => (Vec::new(), None),
        _ => (hosts::from_slurm()?.unwrap_or_default(), std::env::var("SLURM_JOB_ID").ok()),
    };
    ensure!(
        hosts.len() <= MAX_NODES.into(),
        "a cluster has at most {MAX_NODES} guests, and each host runs at least one: name fewer hosts"
    );
    let names_a_login = options.rsh.is_some() || options.helper.is_some();
    ensure!(!hosts.is_empty() || !names_a_login, "--rsh and --helper need --host or --hostfile");
    let records = HostRecord::for_hosts(&hosts, job, options.rsh.as_deref(), options.helper.as_deref())?;
    Ok(records.into_iter().zip(hosts.iter().map(|host| host.slots)).collect())
}

/// Without a `policy`, one is made for the hosts' software TPMs.
async fn boot(
    directory: &GuestDirectory,
    guests: &mut Guests,
    specs: &[Spec],
    files: &[PathBuf],
    policy: Option<String>,
    image: &Image,
) -> Result<()> {
    let starts = guests.hosts.iter_mut().zip(specs).map(async |(host, spec)| {
        let authority = directory.state_file(&format!("tpm-authority-{}.der", spec.nodes.start));
        std::fs::write(&authority, start(host, spec, files).await?)?;
        Ok(authority)
    });
    let authorities = all(join_all(starts).await)?;
    let policy = policy.map_or_else(|| image.tpm_policy(&authorities), Ok)?;
    let each = specs.iter().flat_map(|spec| spec.nodes.clone().map(|index| (node_name(index), spec.vcpus)));
    let (names, slots): (Vec<_>, Vec<_>) = each.unzip();
    directory.write(guests.wait(&names).await?.into_iter().zip(slots), policy.as_bytes())?;
    let keeps = guests.hosts.iter_mut().map(|host| {
        let stay = matches!(host.record.login, HostAccess::Slurm { .. });
        host.ask::<()>(Call::Keep { stay })
    });
    all(join_all(keeps).await).map(drop)
}

/// Returns the certificate of the host's TPM authority.
async fn start(host: &mut GuestHost, spec: &Spec, paths: &[PathBuf]) -> Result<Vec<u8>> {
    let speed = match (spec.security, spec.accelerator) {
        (Security::Snp { processor, .. }, _) => format!("SEV-SNP, as {processor:?}"),
        (_, Accelerator::Kvm) => "KVM".into(),
        (_, Accelerator::Tcg) => "software emulation, which is slow".into(),
    };
    let network = match &spec.network {
        Network::Switch { .. } => String::new(),
        Network::Passt => ", with passt".into(),
        Network::Tap { bridge, .. } => format!(", with tap on {bridge}"),
    };
    let place = host.record.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let Spec { nodes, vcpus, memory_mib, .. } = spec;
    console::note(format_args!(
        "starting {} with {} and {} of memory each{place}{network}, under {speed}",
        console::counted(nodes.len(), "guest"),
        console::counted(*vcpus as usize, "vCPU"),
        console::size(u64::from(*memory_mib) << 20)
    ));

    let (mut files, mut sizes) = (Vec::new(), Vec::new());
    for path in paths {
        let file = tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
        sizes.push(file.metadata().await?.len());
        files.push(file);
    }
    host.ask_with(Call::Start { spec: spec.clone(), sizes }, files).await
}
