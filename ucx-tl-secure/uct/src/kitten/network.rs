//! The mailbox behind the face of `secmpi_link::tcp::Tcp`. Rank N goes by the address 10.0.0.0 + N, which appears
//! only in messages.

use super::job::Job;
use secmpi_kitten::MailboxNetwork;
use secmpi_link::{Network, Token};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

const FIRST_RANK: u32 = 10 << 24;

pub(super) fn address_of(rank: usize) -> IpAddr {
    Ipv4Addr::from_bits(FIRST_RANK + rank as u32).into()
}

pub(crate) struct Tcp {
    job: &'static Job,
    mailbox: MailboxNetwork,
    port: u8,
}

impl Tcp {
    pub(crate) fn listen<SocketOptions>(_ports: RangeInclusive<u16>, _: SocketOptions) -> io::Result<Self> {
        static NEXT_PORT: AtomicU8 = AtomicU8::new(1);
        let job = Job::get().map_err(io::Error::other)?;
        let port = NEXT_PORT.fetch_update(Relaxed, Relaxed, |port| port.checked_add(1));
        let port = port.map_err(|_| io::Error::other("a VM can open 254 interfaces"))?;
        Ok(Self { job, mailbox: MailboxNetwork::new(job.agent.clone(), port), port })
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.into()
    }
}

impl Network for Tcp {
    type Stream = <MailboxNetwork as Network>::Stream;
    type Address = SocketAddr;

    fn dial(&mut self, address: &SocketAddr) -> io::Result<Self::Stream> {
        let rank = match address.ip() {
            IpAddr::V4(ip) if !ip.is_loopback() => ip.to_bits().wrapping_sub(FIRST_RANK) as usize,
            _ => self.job.agent.rank(),
        };
        let endpoint = u8::try_from(address.port()).ok().and_then(|port| self.job.agent.endpoint(rank, port));
        self.mailbox.dial(&endpoint.ok_or(ErrorKind::HostUnreachable)?)
    }

    fn accept(&mut self) -> io::Result<Self::Stream> {
        self.mailbox.accept()
    }

    fn watch(&mut self, stream: &Self::Stream, token: Token, write: bool) -> io::Result<()> {
        self.mailbox.watch(stream, token, write)
    }

    fn ready(&mut self, tokens: &mut Vec<Token>) {
        self.mailbox.ready(tokens);
    }

    fn now(&self) -> Duration {
        self.mailbox.now()
    }
}
