//! Staged files go from node to node, whatever becomes of some on the way.

use std::cell::{Cell, RefCell};
use std::future::pending;

use anyhow::Result;
use secmpi_proto::distribution::{CopyFiles, CopyOutcome};
use secmpi_stage::{Nodes, copy_from_peer, stage_in};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, join, split};
use tokio::sync::watch;

use crate::site::Site;

const NODES: usize = 16;
const TREE: &str = "mkdir -p in/empty in/sealed; seq 50000 > in/large; echo dear > in/sealed/file; chmod 750 in/large
    ln -s sealed/file in/link; truncate -s 1M in/sparse; chmod 555 in/sealed";
const LISTING: &str =
    "find in -printf '%p %y %m %l\\n' | sort; find in -type f -printf '%p %T@ ' -exec sha256sum {} \\; | sort";

#[derive(Clone, Copy)]
enum Mishap {
    None,
    /// What this node sends breaks off.
    Lost(usize),
    /// This node's files change once it has them.
    Altered(usize),
    /// This node is silent until all others have their files.
    Away(usize),
    NoNodeReachesAnother,
}

struct Cluster {
    site: Site,
    mishap: Mishap,
    sent_by_owner: Cell<usize>,
    /// The sender of each attempt.
    senders: RefCell<Vec<usize>>,
    copies: watch::Sender<usize>,
}

impl Nodes for Cluster {
    fn count(&self) -> usize {
        self.site.count()
    }

    fn name(&self, node: usize) -> &str {
        self.site.name(node)
    }

    async fn open(&self, node: usize) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
        self.sent_by_owner.update(|count| count + 1);
        self.site.open(node).await
    }

    fn note(&self, message: &str) {
        self.site.note(message);
    }

    async fn copy(&self, node: usize, request: CopyFiles) -> Result<CopyOutcome> {
        self.senders.borrow_mut().push(request.from);
        let mut limit = u64::MAX;
        match self.mishap {
            Mishap::Lost(lost) if lost == request.from => limit = 100_000,
            Mishap::NoNodeReachesAnother => limit = 0,
            Mishap::Altered(altered) if altered == request.from => {
                self.site.sh(self.name(altered), "echo evil > in/sealed/file");
            }
            Mishap::Away(away) if away == node => {
                self.copies.subscribe().wait_for(|&copies| copies == NODES - 2).await?;
            }
            _ => {}
        }
        let source = async {
            let (input, output) = split(self.site.open(request.from).await?);
            Ok(join(input.take(limit), output))
        };
        let (answers, requests) = split(self.site.open(node).await?);
        let outcome = copy_from_peer(request, source, requests, answers).await?;
        self.copies.send_modify(|copies| *copies += usize::from(outcome == CopyOutcome::Complete));
        Ok(outcome)
    }

    async fn until_silent(&self, node: usize) {
        if !matches!(self.mishap, Mishap::Away(away) if away == node) {
            pending().await
        }
    }
}

/// Checks that every node but an altered one ends with the owner's files.
async fn staged(mishap: Mishap) -> Cluster {
    let site = Site::new(NODES);
    site.sh("here", TREE);
    let copies = watch::Sender::new(0);
    let cluster = Cluster { site, mishap, sent_by_owner: Cell::new(0), senders: RefCell::default(), copies };
    stage_in(&cluster, &[(cluster.site.path("here/in"), "in".into())]).await.unwrap();

    let owners = cluster.site.sh("here", LISTING);
    for node in (0..NODES).filter(|&node| !matches!(mishap, Mishap::Altered(altered) if altered == node)) {
        assert_eq!(cluster.site.sh(cluster.name(node), LISTING), owners, "on node {node}");
    }
    cluster.site.sh(".", "chmod -R u+w .");
    cluster
}

#[tokio::test]
async fn the_owner_sends_once_and_the_nodes_share_the_rest() {
    let cluster = staged(Mishap::None).await;
    assert_eq!(cluster.sent_by_owner.get(), 1);
    let senders = cluster.senders.take();
    assert_eq!(senders.len(), NODES - 1);
    assert!(senders.iter().any(|&sender| sender != 0));
}

#[tokio::test]
async fn a_sender_that_is_lost_costs_one_attempt() {
    let cluster = staged(Mishap::Lost(1)).await;
    assert_eq!((cluster.sent_by_owner.get(), cluster.senders.borrow().len()), (1, NODES));
    cluster.site.says("could not copy the staged files from n1, so it gets them another way");
}

#[tokio::test]
async fn the_owner_sends_again_if_the_only_copy_is_lost() {
    assert_eq!(staged(Mishap::Lost(0)).await.sent_by_owner.get(), 2);
}

#[tokio::test]
async fn files_that_are_not_the_owners_are_not_passed_on() {
    let cluster = staged(Mishap::Altered(1)).await;
    cluster.site.says("could not copy the staged files from n1");
}

#[tokio::test]
async fn nobody_waits_for_a_silent_receiver() {
    assert_eq!(staged(Mishap::Away(1)).await.sent_by_owner.get(), 1);
}

#[tokio::test]
async fn the_owner_serves_nodes_that_get_nothing_from_each_other() {
    assert_eq!(staged(Mishap::NoNodeReachesAnother).await.sent_by_owner.get(), NODES);
}
