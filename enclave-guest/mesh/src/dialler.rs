//! Reaching another node's agent. Only its key ends the search, so an address that leads elsewhere is harmless.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use secmpi_proto::liveness::Loss;
use secmpi_proto::peer::ConnectToAgent;
use secmpi_session::{Carrier, Connection, Dial, classify};
use secmpi_wire::{PublicKey, SigningKey};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);
/// The head start of all addresses over the detour.
const DETOUR_DELAY: Duration = Duration::from_secs(1);
/// A new attempt gets through sooner after an outage than the kernel's retries would.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Long enough for an emulated guest on a busy host.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

pub struct Dialler {
    pub key: Arc<SigningKey>,
    pub peer: PublicKey,
    /// In the order in which they are tried.
    pub addresses: Vec<SocketAddr>,
    /// A link on which to ask for the node of this index, where firewalls open only the first node's port. The
    /// handshake is still with the peer, so the first node cannot read what it passes on.
    pub detour: Option<(Connection, usize)>,
}

impl Dialler {
    pub fn into_dial(self) -> impl Dial {
        let last_good = Arc::new(Mutex::new(None));
        let this = Arc::new(self);
        move || this.clone().race(last_good.clone()).boxed()
    }

    /// Tries all ways at once, each after its delay. The address that worked last has none.
    async fn race(self: Arc<Self>, last_good: Arc<Mutex<Option<SocketAddr>>>) -> Result<Carrier, Loss> {
        let last_good = || last_good.lock().expect("nothing panics while it holds the address");
        let mut attempts: FuturesUnordered<BoxFuture<_>> = FuturesUnordered::new();
        for (place, &address) in self.addresses.iter().enumerate() {
            let delay = if *last_good() == Some(address) { Duration::ZERO } else { STAGGER * place as u32 };
            let this = &self;
            attempts
                .push(sleep(delay).then(move |()| this.directly(address)).map(move |got| (Some(address), got)).boxed());
        }
        if let Some((link, node)) = &self.detour {
            attempts.push(sleep(DETOUR_DELAY).then(|()| self.by_detour(link, *node)).map(|got| (None, got)).boxed());
        }
        let mut failures = Vec::new();
        while let Some(attempt) = attempts.next().await {
            match attempt {
                (address, Ok(carrier)) => {
                    *last_good() = address;
                    return Ok(carrier);
                }
                (Some(address), Err(loss)) => failures.push(format!("{address}: {loss}")),
                (None, Err(loss)) => failures.push(format!("through the first node: {loss}")),
            }
        }
        Err(Loss::Unreachable(failures.join("; ")))
    }

    async fn directly(&self, address: SocketAddr) -> Result<Carrier, Loss> {
        let stream = within(CONNECT_LIMIT, async { TcpStream::connect(address).await.map_err(classify) }).await?;
        stream.set_nodelay(true).map_err(classify)?;
        let peer = self.peer;
        within(HANDSHAKE_LIMIT, secmpi_session::connect(stream, self.key.clone(), move |key| *key == peer)).await
    }

    async fn by_detour(&self, link: &Connection, node: usize) -> Result<Carrier, Loss> {
        let open = link.open(ConnectToAgent(node)).map_err(|error| Loss::Unreachable(error.to_string()));
        let stream = within(CONNECT_LIMIT, open).await?;
        let peer = self.peer;
        within(HANDSHAKE_LIMIT, secmpi_session::connect(stream, self.key.clone(), move |key| *key == peer)).await
    }
}

async fn within<T>(limit: Duration, step: impl Future<Output = Result<T, Loss>>) -> Result<T, Loss> {
    timeout(limit, step).await.unwrap_or_else(|_| Err(Loss::Unreachable("no answer".into())))
}
