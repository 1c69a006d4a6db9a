//! `--allow`: each outside service gets an address inside, where the agent takes connections and passes them on.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use secmpi_node::Observation;
use secmpi_proto::control::Forward;
use secmpi_proto::plan::{MAX_ALLOWED, Plan, Service};
use secmpi_sandbox::{ConnectionAttempts, Network};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream, lookup_host};

use super::state::Job;
use crate::runtime::ACCEPT_PAUSE;

/// An address stands for itself. A name gets one from the block for benchmarks, beside the nodes'.
fn inside(allowed: &[Service], service: &Service) -> IpAddr {
    let index = allowed.iter().position(|other| other.host == service.host).unwrap_or(0);
    match service.host.parse() {
        Ok(address) => address,
        Err(_) if service.host == "localhost" => Ipv4Addr::LOCALHOST.into(),
        Err(_) => Ipv4Addr::new(198, 19, 0, index as u8 + 1).into(),
    }
}

fn is_a_node(service: &Service) -> String {
    format!("--allow {service} names a node of the job, whose traffic would then be in clear; nodes need no --allow")
}

/// Where the service is now.
async fn resolve(plan: &Plan, service: &Service) -> Result<Vec<SocketAddr>> {
    let found = lookup_host((service.host.as_str(), service.port)).await;
    let found: Vec<_> = found
        .with_context(|| format!("--allow {service}: cannot find that host; check its name, or give its address"))?
        .collect();
    let mut nodes = plan.nodes.iter().flat_map(|node| &node.addresses);
    ensure!(!nodes.any(|node| found.iter().any(|found| found.ip().to_canonical() == node.ip)), is_a_node(service));
    Ok(found)
}

/// Checks the services, and adds their names and addresses to the network.
pub(super) async fn lay_out(plan: &Plan, network: &mut Network) -> Result<()> {
    let (allowed, nodes) = (&plan.ways_out.allowed, network.hosts.clone());
    ensure!(allowed.len() <= MAX_ALLOWED, "a job may have at most {MAX_ALLOWED} --allow options");
    for service in allowed {
        let address = inside(allowed, service);
        let is_node = |(node, name): &(IpAddr, String)| {
            *node == address || name.split(' ').any(|name| name.eq_ignore_ascii_case(&service.host))
        };
        ensure!(!nodes.iter().any(is_node), is_a_node(service));
        if !plan.ways_out.through_owner {
            resolve(plan, service).await?;
        }
        if !address.is_loopback() && !network.aliases.contains(&address) {
            network.aliases.push(address);
            network.hosts.extend(service.host.parse::<IpAddr>().is_err().then(|| (address, service.host.clone())));
        }
    }
    Ok(())
}

pub(super) async fn open(job: &Rc<Job>) -> Result<()> {
    let member = job.local.member()?;
    let allowed = &member.plan.ways_out.allowed;
    for (index, service) in allowed.iter().enumerate() {
        let listener = member.sandbox.listen_tcp((inside(allowed, service), service.port).into()).await;
        job.spawn(
            "--allow",
            accept(job.clone(), listener.with_context(|| format!("cannot open --allow {service}"))?, index),
        );
    }
    if !allowed.is_empty() {
        job.spawn("other ports", note_other_ports(job.clone(), member.sandbox.connection_attempts().await?));
    }
    Ok(())
}

/// A licence server, for one, sends its client on to a second port.
async fn note_other_ports(job: Rc<Job>, attempts: ConnectionAttempts) -> Result<()> {
    let allowed = &job.local.member()?.plan.ways_out.allowed;
    loop {
        let to = attempts.next().await?;
        let mut there = allowed.iter().filter(|service| inside(allowed, service) == *to.ip() && !to.ip().is_loopback());
        if let Some(Service { host, .. }) = there.clone().next().filter(|_| !there.any(|one| one.port == to.port())) {
            job.observe(Observation::Blocked(format!("{host}:{}", to.port())));
        }
    }
}

async fn accept(job: Rc<Job>, listener: TcpListener, index: usize) -> Result<()> {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => job.spawn("--allow", forward(job.clone(), stream, index)),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn forward(job: Rc<Job>, mut inside: TcpStream, index: usize) -> Result<()> {
    let plan = &job.local.member()?.plan;
    inside.set_nodelay(true)?;
    let carry = async {
        if plan.ways_out.through_owner {
            let owner = job.driver().context(
                "this connection goes through your machine, and no secmpi command is attached to the job: run `secmpi \
                 attach`",
            )?;
            let mut outside = owner.open(Forward(index)).await?;
            return anyhow::Ok(copy_bidirectional(&mut inside, &mut outside).await?);
        }
        let mut outside = TcpStream::connect(&resolve(plan, &plan.ways_out.allowed[index]).await?[..]).await?;
        outside.set_nodelay(true)?;
        Ok(copy_bidirectional(&mut inside, &mut outside).await?)
    };
    let carried = carry.await;
    if carried.is_err() {
        // A reset, so that the program cannot take a broken connection for the end of an answer.
        inside.set_zero_linger()?;
    }
    carried.map(drop)
}
