//! What happens on a login until its agent speaks: login scripts print and read, and the node may ask for the agent.

use std::time::Duration;

use secmpi_proto::control::{BANNER, NO_AGENT};
use secmpi_proto::liveness::Loss;
use secmpi_proto::login::Announcement;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use super::agent_sources::AgentSources;
use super::bootstrap;

/// Time for a password to be typed, or for an emulated guest on a busy host.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(120);
/// The most that login scripts may print before the agent starts.
const MAX_GREETING: u64 = 1 << 20;
/// A script that asks questions gets an empty line this often.
const FEED_PAUSE: Duration = Duration::from_millis(250);
/// From then on it gets as many as it takes.
const FLOOD_AFTER: Duration = Duration::from_secs(3);
/// Twice what ssh and its pipes hold for a command that reads nothing.
const FLOOD: usize = 5 << 20;

pub(super) enum Greeting {
    /// TLS follows.
    Banner,
    Announced(Announcement),
    /// The login has started `secmpi-qemu serve` and not an agent. This is its first line.
    VmHelper(String),
    /// A login script reads its input to the end, so that no agent starts while the input is open.
    Drained,
}

pub(super) fn no_answer() -> Loss {
    Loss::Unreachable(format!("the agent did not answer within {} s", ANSWER_LIMIT.as_secs()))
}

/// `on_contact` is called when the node shows that the login is through.
pub(super) async fn await_agent(
    output: &mut (impl AsyncBufRead + Unpin),
    input: Option<&mut (impl AsyncWrite + Unpin)>,
    on_contact: impl FnMut(),
) -> Result<Greeting, Loss> {
    await_agent_among(None, output, input, on_contact).await
}

/// The same for a node, given by its name, that may copy the agent from one of these sources.
pub(super) async fn await_agent_among(
    others: Option<(&AgentSources, &str)>,
    output: &mut (impl AsyncBufRead + Unpin),
    mut input: Option<&mut (impl AsyncWrite + Unpin)>,
    mut on_contact: impl FnMut(),
) -> Result<Greeting, Loss> {
    let (mut output, mut has_asked) = (output.take(MAX_GREETING), false);
    loop {
        let line = tokio::select! {
            biased;
            line = timeout(ANSWER_LIMIT, next_of_ours(&mut output)) => line.map_err(|_| no_answer())?,
            Some(()) = async { feed(input.as_mut().filter(|_| !has_asked)?).await } => return Ok(Greeting::Drained),
        };
        let Some(line) = line else {
            return Err(Loss::Unreachable(
                if output.limit() == 0 {
                    "the login keeps printing, and the agent never answered: check the node's login scripts"
                } else {
                    "it ended"
                }
                .into(),
            ));
        };
        on_contact();
        if line.as_bytes() == BANNER.trim_ascii() {
            return Ok(Greeting::Banner);
        } else if line.as_bytes() == NO_AGENT.trim_ascii() {
            return Err(Loss::Gone("its agent has ended".into()));
        } else if let Some(announcement) = Announcement::parse(&line) {
            return Ok(Greeting::Announced(announcement));
        } else if line.starts_with(secmpi_qemu::GREETING_START) {
            return Ok(Greeting::VmHelper(line));
        } else if let Some(file) = bootstrap::wanted(&line) {
            let no_input = "a login script reads all of its input, so the agent cannot be sent: install secmpi there";
            let input = input.as_mut().ok_or_else(|| Loss::Unreachable(no_input.into()))?;
            bootstrap::answer(file, others, input).await.map_err(|error| Loss::Unreachable(format!("{error:#}")))?;
            has_asked = true;
        }
    }
}

/// The next line that may be the agent's or the bootstrap's.
pub(super) async fn next_of_ours(output: &mut (impl AsyncBufRead + Unpin)) -> Option<String> {
    let mut line = Vec::new();
    while !line.starts_with(b"secmpi-") {
        line.clear();
        (&mut *output).take(MAX_GREETING).read_until(b'\n', &mut line).await.ok().filter(|&length| length > 0)?;
    }
    Some(String::from_utf8_lossy(line.trim_ascii()).into())
}

/// Under mpirun a login script finds its input at its end. Here it gets line ends, which the agent passes over.
/// This returns once a script has taken more of them than it can want.
async fn feed(input: &mut (impl AsyncWrite + Unpin)) -> Option<()> {
    let start = Instant::now();
    while start.elapsed() < FLOOD_AFTER {
        sleep(FEED_PAUSE).await;
        input.write_all(b"\n").await.ok()?;
    }
    tokio::io::copy(&mut tokio::io::repeat(b'\n').take(FLOOD as u64), input).await.ok().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn greeted(mut output: &[u8]) -> Result<&[u8], Loss> {
        await_agent(&mut output, Some(&mut Vec::new()), || {}).await.map(|_| output)
    }

    #[tokio::test]
    async fn what_a_login_script_prints_is_skipped() {
        assert_eq!(greeted(&[b"Welcome!\nno newline", BANNER, b"TLS"].concat()).await.unwrap(), b"TLS");
        assert!(matches!(greeted(b"command not found\n").await, Err(Loss::Unreachable(_))));
        assert!(matches!(greeted(&[b"Welcome!", NO_AGENT].concat()).await, Err(Loss::Gone(_))));
        assert_eq!(
            greeted(&vec![b'x'; 2 << 20]).await.unwrap_err().to_string(),
            "the login keeps printing, and the agent never answered: check the node's login scripts"
        );
    }
}
