//! What a node does without being asked by its kernel: on the server's messages, and as time passes.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use secmpi_proto::frame::receive;
use tokio::io::AsyncRead;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout_at};

use super::invalidator::Invalidator;
use super::link::{Link, UPKEEP, locked};
use super::page_cache::PageCache;
use super::recalls::Recalls;
use crate::messages::{ToClient, ToServer};

/// Nothing announces the end of a system call, so a pause looks for it this often.
const PAUSE_POLL: Duration = Duration::from_millis(1);
/// How often it is checked whether a thread that waits for the server is being killed.
const KILL_POLL: Duration = Duration::from_secs(1);
/// Requests for which nobody waits are gathered for this long.
const BATCH_DELAY: Duration = Duration::from_millis(1);

pub(super) struct Inbox {
    link: Arc<Mutex<Link>>,
    page_cache: PageCache,
    pause_begun: Notify,
    /// Locked only after `link`.
    recalls: Mutex<Recalls>,
    recall_progress: Arc<Notify>,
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
    pub fn new(link: Arc<Mutex<Link>>, page_cache: PageCache, attributes: Invalidator, names: Invalidator) -> Self {
        let recall_progress = Arc::new(Notify::new());
        let recalls = Mutex::new(Recalls::new(attributes, names, recall_progress.clone()));
        Self { link, page_cache, pause_begun: Notify::new(), recalls, recall_progress }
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
            ToClient::Answer(id, answer) => {
                link.answer(id, answer);
                // That request may have held the lock of a directory in which a name is recalled.
                locked(&self.recalls).advance(&mut link);
            }
            ToClient::Recall { id, ino, names } => locked(&self.recalls).begin(&mut link, id, ino, names),
            ToClient::Changed(attributes) => {
                link.announce_opens();
                link.note_own_change(&attributes);
            }
            ToClient::NameChanged(place, target) => link.cache.note_name_change(place, target),
            ToClient::Delegate { directory, numbers, now } => link.delegations.add(directory, numbers, now),
            ToClient::ReturnDirectory(directory) => link.return_directory(directory),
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

    /// Answers each recall once the kernel has done its part. It never returns.
    pub async fn answer_recalls(&self) {
        loop {
            let deadline = {
                let mut link = locked(&self.link);
                let mut recalls = locked(&self.recalls);
                recalls.advance(&mut link);
                recalls.next_deadline()
            };
            let progress = self.recall_progress.notified();
            match deadline {
                Some(deadline) => _ = timeout_at(deadline.into(), progress).await,
                None => progress.await,
            }
        }
    }

    /// Sends the requests for which nobody waits, unless one that is urgent has taken them along. It never returns.
    pub async fn send_batches(&self) {
        let batch_begun = locked(&self.link).batch_begun.clone();
        loop {
            batch_begun.notified().await;
            sleep(BATCH_DELAY).await;
            locked(&self.link).send_batch();
        }
    }

    /// Gives up what this node no longer needs. It never returns.
    pub async fn keep_up(&self) {
        loop {
            sleep(UPKEEP).await;
            let mut link = locked(&self.link);
            link.announce_opens();
            for directory in link.delegations.idle() {
                link.return_directory(directory);
            }
            link.cache.sweep();
            link.kernel_cache.sweep();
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
