//! A sandbox, and shell lines in it.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use secmpi_sandbox::{Command, Devices, Isolation, Network, Process, Sandbox, Spec, User, Workplace};

pub const DIRECTORY: &str = "/dev/shm/secmpi-test";
pub const ALL: [Isolation; 3] = [Isolation::Full, Isolation::NoNetwork, Isolation::Bare];
pub const IN_NAMESPACES: [Isolation; 2] = [Isolation::Full, Isolation::NoNetwork];

pub fn here(name: &str) -> PathBuf {
    std::env::current_dir().unwrap().join(name)
}

pub fn spec(isolation: Isolation) -> Spec {
    let network = (isolation == Isolation::Full).then(|| Network {
        address: [198, 18, 0, 1].into(),
        prefix: 16,
        hostname: "first".into(),
        hosts: vec![([198, 18, 0, 1].into(), "first".into()), ([198, 18, 0, 2].into(), "second".into())],
        aliases: vec![[198, 19, 0, 1].into()],
        interfaces: Vec::new(),
        resolver: [198, 18, 255, 254].into(),
    });
    Spec {
        user: User::current(),
        isolation,
        directory: DIRECTORY.into(),
        backing: None,
        shares: Vec::new(),
        automounts: Vec::new(),
        network,
        volume: None,
        limits: Default::default(),
        workplace: Workplace { in_place: Some(here("")), ..Workplace::default() },
    }
}

pub async fn refusal(spec: Spec) -> String {
    format!("{:#}", Sandbox::start(spec).await.err().expect("a refusal"))
}

pub async fn eventually(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn shell(line: &str, stream: OwnedFd) -> Command {
    Command {
        program: "sh".into(),
        arguments: vec!["-ec".into(), line.into()],
        environment: [("PATH".into(), "/usr/bin:/bin:/usr/sbin".into()), ("D".into(), DIRECTORY.into())].into(),
        directory: here(""),
        umask: 0o027,
        streams: [stream.try_clone().unwrap(), stream.try_clone().unwrap(), stream],
        terminal: false,
    }
}

pub struct Job {
    pub sandbox: Sandbox,
    pub tun: Option<Vec<OwnedFd>>,
    isolation: Isolation,
}

impl Job {
    pub async fn new(isolation: Isolation) -> Self {
        Self::of(spec(isolation)).await
    }

    pub async fn of(spec: Spec) -> Self {
        let isolation = spec.isolation;
        let (sandbox, Devices { tun, .. }) = Sandbox::start(spec).await.unwrap();
        Self { sandbox, tun, isolation }
    }

    pub async fn start(&self, line: &str) -> Process {
        let null = std::fs::File::options().read(true).write(true).open("/dev/null").unwrap();
        self.sandbox.spawn(shell(line, null.into())).await.unwrap()
    }

    async fn run(&self, line: &str) -> (u8, String) {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let status = self.sandbox.spawn(shell(line, writer.into())).await.unwrap().wait().await;
        let mut output = String::new();
        reader.read_to_string(&mut output).unwrap();
        (status, output.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// The words of a line that succeeds.
    pub async fn says(&self, line: &str) -> String {
        let (status, output) = self.run(line).await;
        assert_eq!(status, 0, "{:?}: {line}: {output}", self.isolation);
        output
    }

    pub async fn refuses(&self, line: &str, reason: &str) {
        let (status, output) = self.run(line).await;
        assert!(status != 0 && output.contains(reason), "{:?}: {line}: {status}: {output}", self.isolation);
    }

    pub async fn end(self) {
        self.sandbox.destroy().await;
    }
}
