//! What the volume's process does for each of the agent's requests.

use std::cell::OnceCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use secmpi_proto::control::StoreAccess;
use secmpi_proto::frame::{self, receive, send};
use secmpi_proto::plan;
use secmpi_proto::status::VolumeStatus;
use secmpi_proto::volume::{Answer, Request, ServerStatus, StartServer};
use secmpi_store::{Objects, Relay, Store, Ticket};
use secmpi_volume::{Mount, Server};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::task::{spawn_blocking, spawn_local};

/// Between a server and the mount on its own node.
const LOCAL_BUFFER: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct Service {
    server: OnceCell<(Rc<Server>, plan::Volume)>,
    relay: Relay,
}

pub(crate) fn socket(descriptor: OwnedFd) -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(descriptor);
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

async fn reply<T: serde::Serialize>(stream: &mut UnixStream, outcome: Result<T>) -> Result<()> {
    let answer: Answer<T> = outcome.map_err(|error| format!("{error:#}"));
    Ok(send(stream, &answer).await?)
}

/// The store, if this node can use it without sending everything through the owner.
async fn reach(ticket: &Ticket, request: &StartServer) -> Result<Objects> {
    ensure!(request.may_open_directories || !ticket.address.is_directory(), "its agent is not the job's user");
    ensure!(request.is_first || !ticket.address.has_temporary_credentials(), "it cannot renew the credentials");
    let ticket = ticket.clone();
    spawn_blocking(move || ticket.reach()).await?
}

impl Service {
    pub async fn answer(&self, mut stream: UnixStream, descriptors: Vec<OwnedFd>) -> Result<()> {
        match receive(&mut stream).await? {
            Request::StartServer(request) => reply(&mut stream, self.start_server(request).await).await?,
            Request::Watch => self.report_status(stream).await?,
            Request::TakeSnapshots => {
                let (server, plan) = self.server()?;
                server.take_snapshots(Duration::from_secs(plan.interval.into())).await;
            }
            Request::Finish => reply(&mut stream, self.finish().await).await?,
            Request::Serve { node } => self.server()?.0.serve(node, stream).await,
            Request::UseOwnersStore => self.relay.carry(stream).await?,
            Request::Mount { node, uid, gid } => self.mount(node, (uid, gid), descriptors, stream).await?,
        }
        Ok(())
    }

    fn server(&self) -> Result<(Rc<Server>, plan::Volume)> {
        self.server.get().cloned().context("this node serves no volume")
    }

    async fn start_server(&self, request: StartServer) -> Result<Option<StoreAccess>> {
        let ticket: Ticket = frame::read(&mut &request.ticket.0[..], request.ticket.0.len())?;
        let (objects, access) = match reach(&ticket, &request).await {
            Ok(objects) if ticket.address.has_temporary_credentials() => {
                (objects.renewed_through(self.relay.clone()), StoreAccess::RenewedByOwner)
            }
            Ok(objects) => (objects, StoreAccess::Direct),
            Err(_) if !request.is_first => return Ok(None),
            Err(why) => (self.relay.objects(), StoreAccess::ThroughOwner(format!("{why:#}"))),
        };
        let owner_needed = matches!(access, StoreAccess::ThroughOwner(_)).then(|| self.relay.need_owner());

        let store = spawn_blocking(move || Store::open(objects, &ticket)).await?.context("cannot open the volume")?;
        let server = Server::new(store, request.plan, request.nodes);
        self.server.get_or_init(|| (server.clone(), request.plan));
        spawn_local(async move {
            let _for_the_whole_job = owner_needed;
            server.drain().await;
        });
        Ok(Some(access))
    }

    async fn report_status(&self, mut stream: UnixStream) -> Result<()> {
        let mut changes = self.server()?.0.status();
        let mut needs = self.relay.watch_needs();
        loop {
            let volume = changes.borrow_and_update().clone();
            let needs_owner = *needs.borrow_and_update() > 0;
            send(&mut stream, &ServerStatus { volume, needs_owner }).await?;
            tokio::select! {
                changed = changes.changed() => changed?,
                changed = needs.changed() => changed?,
            }
        }
    }

    async fn finish(&self) -> Result<VolumeStatus> {
        let (server, _) = self.server()?;
        server.finish().await?;
        Ok(server.status().borrow().clone())
    }

    async fn mount(&self, node: usize, user: (u32, u32), descriptors: Vec<OwnedFd>, agent: UnixStream) -> Result<()> {
        let mut descriptors = descriptors.into_iter();
        let device = descriptors.next().context("the FUSE device is missing")?;
        let processes = descriptors.next().context("the job's /proc is missing")?;
        if let Some(to_first_node) = descriptors.next() {
            return carry_mount([device, processes], user, socket(to_first_node)?, agent).await;
        }
        let (near, far) = tokio::io::duplex(LOCAL_BUFFER);
        spawn_local(self.server()?.0.serve(node, far));
        carry_mount([device, processes], user, near, agent).await
    }
}

/// Returns once the server or the agent is lost.
async fn carry_mount(
    device: [OwnedFd; 2],
    user: (u32, u32),
    server: impl AsyncRead + AsyncWrite,
    mut agent: UnixStream,
) -> Result<()> {
    let (mount, carry) = match Mount::start(device, user, server).await {
        Ok(started) => started,
        Err(error) => return reply::<()>(&mut agent, Err(error).context("cannot serve the volume")).await,
    };
    reply(&mut agent, Ok(())).await?;
    let pass_on_the_end = async {
        receive::<()>(&mut agent).await?;
        mount.done();
        // The owner may still fetch files.
        std::future::pending().await
    };
    tokio::select! {
        () = carry => Ok(()),
        failure = pass_on_the_end => failure,
    }
}
