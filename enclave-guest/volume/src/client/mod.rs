//! A node's end of the volume: between its kernel's FUSE and the server.

mod ahead;
mod busy_poll;
mod cache;
mod delegations;
mod early;
mod fuse;
mod inbox;
mod invalidator;
mod kernel_cache;
mod link;
mod lookups;
mod page_cache;
mod reading;
mod recalls;
mod replies;
mod small_files;
mod threads;
mod write_call;
mod writes;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use fuser::{Config, Session, SessionACL};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::spawn_blocking;

use self::busy_poll::BusyPoll;
use self::fuse::Client;
use self::inbox::Inbox;
use self::invalidator::Invalidator;
use self::link::{Link, locked};
use self::page_cache::PageCache;
use self::threads::Threads;
use crate::messages::{ToServer, pump};

pub struct Mount(Arc<Mutex<Link>>);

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
        let link = Arc::new(Mutex::new(Link::new(outbox, Threads::new(processes))));
        let (pages, page_worker) = Invalidator::new();
        let (attributes, attribute_worker) = Invalidator::new();
        let (names, name_worker) = Invalidator::new();
        let page_cache = PageCache(pages);
        let inbox = Inbox::new(link.clone(), page_cache.clone(), attributes, names);
        let client = Client::new(link.clone(), uid, gid, page_cache, BusyPoll::new(device.try_clone()?));
        let session = spawn_blocking(|| Session::from_fd(client, device, SessionACL::All, Config::default())).await??;
        locked(&link).notifier = Some(session.notifier());
        page_worker.start("secmpi-pages", session.notifier())?;
        attribute_worker.start("secmpi-attrs", session.notifier())?;
        name_worker.start("secmpi-names", session.notifier())?;
        // It ends with the sandbox's mounts.
        std::thread::Builder::new().name("secmpi-volume".into()).spawn(|| session.run())?;
        let carry = async move {
            let (input, output) = tokio::io::split(stream);
            let ending = tokio::select! {
                ending = inbox.listen(BufReader::with_capacity(64 << 10, input)) => ending,
                ending = pump(queue, output) => ending,
                () = inbox.confirm_pauses() => Ok(()),
                () = inbox.answer_recalls() => Ok(()),
                () = inbox.send_batches() => Ok(()),
                () = inbox.keep_up() => Ok(()),
                () = inbox.release_killed_threads() => Ok(()),
            };
            tracing::debug!("the stream to the volume's server has ended: {ending:?}");
        };
        Ok((Self(link), carry))
    }

    /// Tells the server that the job has no process left on this node.
    pub fn done(&self) {
        locked(&self.0).tell(&ToServer::Done);
    }
}
