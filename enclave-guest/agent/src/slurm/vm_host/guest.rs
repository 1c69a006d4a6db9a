//! The host's end of its link to the VM.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use secmpi_node_runtime::spawn_logged;
use secmpi_proto::frame::receive;
use secmpi_proto::session::SessionKind;
use secmpi_proto::vm_host::{AttendVm, AwaitStop, GuestRequest, LINK_PORT_OFFSET, OpenResultStore, OpenVolumeStore};
use secmpi_session::{Connection, Incoming, Pipe, Stream, accept_call, reply};
use secmpi_store::ssh::{expand_home, serve_directory};
use secmpi_wire::{PublicKey, SigningKey};
use tokio::net::TcpStream;
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::time::timeout;

/// Long enough for an emulated VM on a busy machine.
const CONNECT_LIMIT: Duration = Duration::from_secs(120);
/// Whether the VM still lives is for its supervisor to say, so the session waits out a silence of a week.
const PATIENCE: u32 = 7 * 24 * 60 * 60;

pub(super) struct Guest {
    incoming: Incoming,
    stores: Stores,
}

/// The only directories that the VM can reach.
struct Stores {
    results: PathBuf,
    volume: Option<PathBuf>,
}

impl Guest {
    pub async fn connect(own_key: Arc<SigningKey>, request: AttendVm) -> Result<Self> {
        let AttendVm { agent, key, results, volume } = request;
        if let Some(volume) = &volume {
            let advice = "keep the volume in a directory that the nodes share with the login node";
            ensure!(expand_home(volume)?.is_dir(), "this node has no directory {}: {advice}", volume.display());
        }
        let port = agent.port().checked_add(LINK_PORT_OFFSET).context("the VM has no port for its host")?;
        let address = SocketAddr::new(agent.ip(), port);
        let dialled = timeout(CONNECT_LIMIT, dial(address, own_key, key)).await.unwrap_or_else(|late| Err(late.into()));
        let pipe = dialled.with_context(|| format!("this node cannot reach its VM at {address}"))?;
        let (_, incoming) = Connection::client(pipe);
        Ok(Self { incoming, stores: Stores { results, volume } })
    }

    pub async fn answer_all(mut self, mut terminations: Signal) -> Result<()> {
        let stores = Rc::new(self.stores);
        let must_stop = watch::Sender::new(false);
        loop {
            tokio::select! {
                stream = self.incoming.recv() => {
                    let Some(stream) = stream else { return Ok(()) };
                    spawn_logged("VM's request", answer(stream, stores.clone(), must_stop.subscribe()));
                }
                _ = terminations.recv() => must_stop.send_modify(|must_stop| *must_stop = true),
            }
        }
    }
}

async fn dial(address: SocketAddr, own_key: Arc<SigningKey>, guests_key: PublicKey) -> Result<Pipe> {
    let connection = TcpStream::connect(address).await?;
    connection.set_nodelay(true)?;
    let carrier = secmpi_session::connect(connection, own_key, move |key: &PublicKey| *key == guests_key).await?;
    let pipe = secmpi_session::dial_once(SessionKind::Streams, PATIENCE, carrier);
    pipe.until_up().await?;
    Ok(pipe)
}

async fn answer(mut stream: Stream, stores: Rc<Stores>, mut must_stop: watch::Receiver<bool>) -> Result<()> {
    match receive(&mut stream).await? {
        GuestRequest::OpenResultStore(OpenResultStore) => {
            reply::<OpenResultStore>(&mut stream, Ok(())).await?;
            serve_directory(stream, &stores.results).await
        }
        GuestRequest::OpenVolumeStore(OpenVolumeStore) => {
            let volume = stores.volume.as_ref().context("the owner has named no volume");
            let volume = accept_call::<OpenVolumeStore, _>(&mut stream, volume).await?;
            serve_directory(stream, volume).await
        }
        GuestRequest::AwaitStop(AwaitStop) => {
            must_stop.wait_for(|&must_stop| must_stop).await?;
            Ok(reply::<AwaitStop>(&mut stream, Ok(())).await?)
        }
    }
}
