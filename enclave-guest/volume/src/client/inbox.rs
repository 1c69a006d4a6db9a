//! What a node does without being asked by its kernel: on the server's messages, and as time passes.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use secmpi_proto::frame::receive;
use tokio::io::AsyncRead;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::link::{Link, locked};
use super::page_cache::PageCache;
use crate::messages::{ToClient, ToServer};

/// Nothing announces the end of a system call, so a pause looks for it this often.
const PAUSE_POLL: Duration = Duration::from_millis(1);
/// How often it is checked whether a thread that waits for the server is being killed.
const KILL_POLL: Duration = Duration::from_secs(1);

pub(super) struct Inbox {
    link: Arc<Mutex<Link>>,
    page_cache: PageCache,
    pause_begun: Notify,
}

/// However the stream's task ends, no process is left waiting.
impl Drop for Inbox {
    fn drop(&mut self) {
        let mut link = locked(&self.link);
        link.close();
        link.end_pause();
    }
}

impl Inbox {
    pub fn new(link: Arc<Mutex<Link>>, page_cache: PageCache) -> Self {
        Self { link, page_cache, pause_begun: Notify::new() }
    }

    /// Acts on the server's messages until its stream ends.
    pub async fn listen(&self, mut input: impl AsyncRead + Unpin) -> io::Result<()> {
        loop {
            self.act_on(receive(&mut input).await?);
        }
    }

    fn act_on(&self, message: ToClient) {
        let mut link = locked(&self.link);
        match message {
            ToClient::Answer(id, answer) => link.answer(id, answer),
            ToClient::Share(ino) => {
                link.files.entry(ino).and_modify(|file| file.is_alone = false);
                if link.files.get(&ino).is_some_and(|file| file.may_be_mapped) {
                    self.page_cache.drop_pages(ino, None, self.tell_later(ToServer::Shared(ino)));
                } else {
                    link.tell(&ToServer::Shared(ino));
                }
            }
            ToClient::DropPages(ino, bytes) => {
                self.page_cache.drop_pages(ino, Some(bytes), self.tell_later(ToServer::PagesDropped));
            }
            ToClient::Pause(number) => {
                link.begin_pause(number);
                self.pause_begun.notify_one();
            }
            ToClient::Resume => link.end_pause(),
        }
    }

    fn tell_later(&self, message: ToServer) -> impl FnOnce() + use<> {
        let link = self.link.clone();
        move || locked(&link).tell(&message)
    }

    /// Confirms each pause once its writes are over. It never returns.
    pub async fn confirm_pauses(&self) {
        loop {
            self.pause_begun.notified().await;
            while locked(&self.link).owes_confirmation() {
                sleep(PAUSE_POLL).await;
                locked(&self.link).confirm_pause();
            }
        }
    }

    /// Lets threads die that are killed while they wait for the store. It never returns.
    pub async fn release_killed_threads(&self) {
        loop {
            sleep(KILL_POLL).await;
            let mut link = locked(&self.link);
            link.release_killed_callers(KILL_POLL);
            link.release_killed_writers();
        }
    }
}
