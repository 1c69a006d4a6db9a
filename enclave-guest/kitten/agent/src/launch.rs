//! What mpirun would do, on the first VM: starts a rank in each VM that gets one, and serves them until they end.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use secmpi_proto::control::{Bytes, Output, PeerRequest};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::launch::{FromRank, Launch, ToRank};
use secmpi_proto::mpirun_line;
use secmpi_proto::status::Phase;
use tokio::io::{AsyncRead, AsyncWrite, WriteHalf};
use tokio::sync::mpsc;

use crate::host;
use crate::job::Job;

/// How long, after the job's end, the output of its ranks is awaited.
const LINGER: Duration = Duration::from_secs(5);

trait Io: AsyncRead + AsyncWrite {}
impl<T: AsyncRead + AsyncWrite> Io for T {}
type ToVm = Pin<Box<dyn Io>>;

/// The programs of mpirun's arguments. Each one's `size` is its `-np`, or 0.
pub(crate) fn programs(arguments: &[OsString]) -> Result<Vec<Launch>> {
    let program = |part: mpirun_line::Part| {
        let mut launch = Launch { size: 0, arguments: part.rest, environment: Vec::new() };
        for flag in &part.flags {
            let value = flag.value();
            match (flag.name.as_str(), value.as_bytes().iter().position(|&byte| byte == b'=')) {
                ("n" | "np" | "c", _) => launch.size = value.to_string_lossy().parse().context("-np needs a number")?,
                ("x", Some(at)) => {
                    let [name, value] = [&value.as_bytes()[..at], &value.as_bytes()[at + 1..]].map(OsStr::from_bytes);
                    launch.environment.push((name.into(), value.into()));
                }
                // The whole environment comes along anyway.
                ("x" | "allow-run-as-root", _) => {}
                _ => return Err(unknown(&flag.words[0])),
            }
        }
        match launch.arguments.first().context("name the program to run")? {
            word if word.as_bytes().starts_with(b"-") => Err(unknown(word)),
            _ => Ok(launch),
        }
    };
    mpirun_line::parse(arguments, &|_, _| None).into_iter().map(program).collect()
}

fn unknown(option: &OsStr) -> anyhow::Error {
    anyhow::anyhow!("on Kitten VMs, -np and -x are mpirun's only options, not {}", option.display())
}

/// One for each rank. A program without `-np` gets all the VMs that are left.
fn ranks(arguments: &[OsString], vms: usize) -> Result<Vec<Launch>> {
    let (programs, mut ranks) = (programs(arguments)?, Vec::new());
    let wanted = programs.iter().fold(0usize, |sum, program| sum.saturating_add(program.size.max(1)));
    ensure!(wanted <= vms, "each of the cluster's {vms} VMs holds one rank, so it cannot run {wanted}");
    let mut spare = vms - wanted;
    for program in programs {
        let count = if program.size == 0 { 1 + std::mem::take(&mut spare) } else { program.size };
        ranks.extend(std::iter::repeat_n(program, count));
    }
    let size = ranks.len();
    Ok(ranks.into_iter().map(|launch| Launch { size, ..launch }).collect())
}

pub(crate) async fn start(job: Rc<Job>, arguments: Vec<OsString>, is_detached: bool) -> Result<()> {
    let member = job.member()?;
    ensure!(member.node == 0 && job.phase() == Phase::Joined, "the job already has its program");
    let launches = ranks(&arguments, member.addresses.len())?;
    job.advance(Phase::Running);
    if is_detached {
        job.output.keep_what_was_shown();
    }
    let started = start_ranks(&job, launches).await;
    let failure = started.as_ref().err().map(|error| format!("{error:#}"));
    let served = job.clone();
    job.spawn(async move {
        let status = match started {
            Ok(ranks) => serve(&served, ranks).await,
            Err(error) => Err(error),
        };
        served.end(status.as_ref().err().map(|error| format!("{error:#}")));
        served.until(Phase::Over).await;
        served.output.push(Output::Exit(status.unwrap_or(1))).await;
    });
    failure.map_or(Ok(()), |why| bail!(why))
}

async fn start_ranks(job: &Rc<Job>, launches: Vec<Launch>) -> Result<Vec<ToVm>> {
    // From here on the other nodes must keep the job too, whatever becomes of the owner.
    let (member, links) = (job.member()?, job.links.borrow().clone());
    try_join_all(links.values().map(async |link| link.call::<()>(&PeerRequest::Start).await.map(drop))).await?;
    let start = async |(node, launch): (usize, Launch)| -> Result<ToVm> {
        if node > 0 {
            let link = links.get(&node).with_context(|| format!("there is no link to {}", member.name(node)))?;
            let called = link.call::<()>(&PeerRequest::Rank(launch)).await;
            return Ok(Box::pin(called.with_context(|| member.name(node).to_owned())?.1) as ToVm);
        }
        let (near, far) = tokio::io::duplex(64 << 10);
        job.spawn(host::attend(job.clone(), host::start(job, launch)?, far));
        Ok(Box::pin(near))
    };
    try_join_all(launches.into_iter().enumerate().map(start)).await
}

/// Gives the status of the first rank that fails, or 0.
async fn serve(job: &Rc<Job>, ranks: Vec<ToVm>) -> Result<u8> {
    let ((heard, mut words), mut writers) = (mpsc::channel(1), Vec::new());
    for (rank, stream) in ranks.into_iter().enumerate() {
        let ((mut reader, writer), heard) = (tokio::io::split(stream), heard.clone());
        writers.push(writer);
        job.spawn(async move {
            while let Ok(word) = receive::<FromRank>(&mut reader).await
                && heard.send((rank, word)).await.is_ok()
            {}
        });
    }
    drop(heard);
    let (mut signals, mut entries) = (job.signals.subscribe(), vec![None::<Bytes>; writers.len()]);
    let (mut ended, mut status) = (Vec::new(), 0);
    let mut is_over = std::pin::pin!(async {
        job.until(Phase::Over).await;
        tokio::time::sleep(LINGER).await;
    });
    loop {
        let (rank, word) = tokio::select! {
            biased;
            Ok(()) = signals.changed() => {
                let order = ToRank::Signal(*signals.borrow());
                tell_all(&mut writers, &order).await;
                continue;
            }
            word = words.recv() => match word {
                Some(word) => word,
                None => break,
            },
            () = &mut is_over => break,
        };
        match word {
            FromRank::Output(Output::Exit(code)) => {
                ended.push(rank);
                if job.phase() == Phase::Running && (code != 0 || ended.len() == writers.len()) {
                    status = code;
                    job.status.send_modify(|job| job.exit = Some(code));
                    job.end(None);
                }
            }
            FromRank::Output(piece) => job.output.push(piece).await,
            FromRank::Exchange(entry) => entries[rank] = Some(entry),
        }
        if let Some(&gone) = ended.first().filter(|_| entries.iter().any(Option::is_some)) {
            job.end(Some(format!("{} exited while other ranks wait for it", job.member()?.name(gone))));
        } else if entries.iter().all(Option::is_some) {
            tell_all(&mut writers, &ToRank::Exchanged(entries.iter_mut().filter_map(Option::take).collect())).await;
        }
    }
    Ok(status)
}

/// A rank that has ended takes no orders.
async fn tell_all(ranks: &mut [WriteHalf<ToVm>], order: &ToRank) {
    for rank in ranks {
        let _ = send(rank, order).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(line: &str, vms: usize) -> Result<Vec<Launch>, String> {
        ranks(&Vec::from_iter(line.split(' ').map(OsString::from)), vms).map_err(|error| error.to_string())
    }

    #[test]
    fn options_end_at_the_program_and_one_without_a_count_gets_the_rest() {
        let ranks = placed("-np 1 -x A=b=c ./first -np 9 : ./second", 3).unwrap();
        assert_eq!(Vec::from_iter(ranks.iter().map(|rank| &rank.arguments[0])), ["./first", "./second", "./second"]);
        assert_eq!((ranks[0].size, ranks[0].arguments.len()), (3, 3));
        assert_eq!(ranks[0].environment, [("A".into(), "b=c".into())]);
    }

    #[test]
    fn other_options_missing_words_and_too_many_ranks_are_refused() {
        assert!(placed("--map-by node ./solver", 2).unwrap_err().ends_with("not --map-by"));
        assert!(placed("--novel ./solver", 2).unwrap_err().ends_with("not --novel"));
        assert_eq!(placed("-np two ./solver", 2).unwrap_err(), "-np needs a number");
        assert_eq!(placed("-np 2", 2).unwrap_err(), "name the program to run");
        assert!(placed("-np 3 ./solver", 2).unwrap_err().ends_with("cannot run 3"));
    }
}
