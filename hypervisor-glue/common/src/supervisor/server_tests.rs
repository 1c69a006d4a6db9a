//! The real client against the real server, with nodes that only record what they are told.

use std::io::{BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Result, anyhow};

use super::{Event, Listen, Supervisor, answer_until_end, run};
use crate::supervisor::client::SupervisorClient;
use crate::supervisor::error::SupervisorError;
use crate::supervisor::framing;
use crate::supervisor::messages::{CaptureSummary, NodeState, NodeStatus, Refusal, SupervisorReply, SupervisorRequest};

struct Recorder(Sender<String>);

impl Supervisor for Recorder {
    fn nodes(&self) -> Vec<NodeStatus> {
        let state = NodeState::booted(7, std::time::Duration::from_millis(1500));
        vec![NodeStatus { name: "node0".into(), agent: None, address: Ipv4Addr::LOCALHOST, state }]
    }

    fn reset(&mut self, names: &[String]) -> Result<(), Refusal> {
        self.0.send(format!("reset {}", names.join(" "))).unwrap();
        Ok(())
    }

    fn tpm_authority(&self) -> Option<Vec<u8>> {
        Some(vec![1, 2])
    }

    fn stop(self) -> Result<Option<CaptureSummary>> {
        self.0.send("stop".into()).unwrap();
        Ok(Some(CaptureSummary { packets: 3, dropped: 0 }))
    }
}

/// The starter's connection, and what the nodes are told. That ends when the server does.
fn start() -> (SupervisorClient, Receiver<String>) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (recorder, told) = channel();
    thread::spawn(move || run(theirs, Listen::StarterOnly, || Ok(Recorder(recorder))).unwrap());
    let mut client = SupervisorClient::over(ours);
    assert_eq!(client.await_start().unwrap()[0].name, "node0");
    (client, told)
}

#[test]
fn each_request_gets_its_reply_and_an_unknown_node_resets_nothing() {
    let (mut client, told) = start();
    assert!(matches!(client.nodes().unwrap()[0].state, NodeState::Ready { pid: 7, start_seconds: 1.5, .. }));
    assert_eq!(client.tpm_authority().unwrap(), Some(vec![1, 2]));
    let refused = client.reset(vec!["node0".into(), "node9".into()]).unwrap_err();
    assert!(matches!(refused, SupervisorError::Refused(Refusal::UnknownNode(name)) if name == "node9"));
    client.reset(vec!["node0".into()]).unwrap();
    assert_eq!(client.down().unwrap().unwrap().packets, 3);
    assert_eq!(Vec::from_iter(told), ["reset node0", "stop"]);
}

#[test]
fn the_nodes_end_with_their_starter() {
    let (client, told) = start();
    drop(client);
    assert_eq!(Vec::from_iter(told), ["stop"]);
}

#[test]
fn kept_nodes_outlive_their_starter() {
    let (_ours, theirs) = UnixStream::pair().unwrap();
    let client = std::sync::Arc::new(theirs);
    let (sender, events) = channel();
    sender.send(Event::Request(client.clone(), Ok(SupervisorRequest::Keep))).unwrap();
    sender.send(Event::StarterGone).unwrap();
    sender.send(Event::Request(client, Ok(SupervisorRequest::Down))).unwrap();
    let asked_to_end = answer_until_end(&mut Recorder(channel().0), &events);
    assert!(asked_to_end.is_some());
}

#[test]
fn a_failed_start_tells_its_cause() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    assert!(run::<Recorder>(theirs, Listen::StarterOnly, || Err(anyhow!("no swtpm"))).is_err());
    let mut client = SupervisorClient::over(ours);
    assert_eq!(client.await_start().unwrap_err().to_string(), "no swtpm");
    assert!(matches!(client.nodes(), Err(SupervisorError::Vanished)));
}

#[test]
fn a_request_that_is_unknown_or_endless_is_refused() {
    for request in [b"\"Explode\"\n".to_vec(), vec![b' '; 1 << 20]] {
        let (client, told) = start();
        client.socket().write_all(&request).unwrap();
        let answer = framing::receive(BufReader::new(client.socket())).unwrap();
        assert!(matches!(answer, Some(SupervisorReply::Refused(Refusal::Malformed(_)))), "{answer:?}");
        assert_eq!(told.recv().unwrap(), "stop");
    }
}
