//! A node's end of the volume: between its kernel's FUSE and the server.

mod ahead;
mod fuse;
mod link;
mod reading;
mod replies;
mod threads;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use fuser::{Config, Session, SessionACL};
use secmpi_proto::frame::receive;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::spawn_blocking;

use self::fuse::Client;
use self::link::{Link, locked};
use self::threads::Threads;
use crate::messages::{ToServer, pump};

pub struct Mount(Arc<Mutex<Link>>);

/// However the stream's task ends, no process is left waiting.
struct Closing(Arc<Mutex<Link>>);

impl Drop for Closing {
    fn drop(&mut self) {
        locked(&self.0).close();
    }
}

impl Mount {
    /// Serves the file system that was mounted with `device`, in which all belongs to `uid` and `gid`.
    /// `processes` is the `/proc` of those who use it.
    ///
    /// The future carries its requests on `stream`, whose other end is in [`crate::Server::serve`]. Once it has ended or
    /// was dropped, every request fails.
    pub async fn start<S: AsyncRead + AsyncWrite>(
        [device, processes]: [OwnedFd; 2],
        (uid, gid): (u32, u32),
        stream: S,
    ) -> io::Result<(Self, impl Future<Output = ()>)> {
        let (outbox, queue) = unbounded_channel();
        let link = Arc::new(Mutex::new(Link::new(outbox)));
        let (closing, client) = (Closing(link.clone()), Client::new(link.clone(), uid, gid, Threads(processes)));
        let notifier = client.notifier.clone();
        let session = spawn_blocking(|| Session::from_fd(client, device, SessionACL::All, Config::default())).await??;
        notifier.get_or_init(|| session.notifier());
        // It ends with the sandbox's mounts.
        std::thread::Builder::new().name("secmpi-volume".into()).spawn(|| session.run())?;
        let carry = async move {
            let (input, output) = tokio::io::split(stream);
            let mut input = BufReader::with_capacity(64 << 10, input);
            let listen = async {
                while let Ok(message) = receive(&mut input).await {
                    locked(&closing.0).receive(message);
                }
            };
            tokio::select! {
                () = listen => {}
                _ = pump(queue, output) => {}
            }
        };
        Ok((Self(link), carry))
    }

    /// Tells the server that the job has no process left on this node.
    pub fn done(&self) {
        locked(&self.0).tell(&ToServer::Done);
    }
}
