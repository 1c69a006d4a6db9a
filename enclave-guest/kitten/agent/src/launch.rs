//! What mpirun would do, on the first VM: starts a rank in each VM that gets one, and serves them until they end.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use secmpi_node::Event;
use secmpi_node_runtime::Input;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::launch::{FromRank, Launch, ToRank};
use secmpi_proto::mpirun_line;
use secmpi_proto::status::Phase;
use secmpi_proto::stdio::{Bytes, Output};
use tokio::io::{AsyncRead, AsyncWrite, ReadHalf, WriteHalf};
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

pub(crate) async fn start(job: &Rc<Job>, arguments: &[OsString], input: Input) -> Result<()> {
    let admission = job.admission()?;
    let mut launches = ranks(arguments, admission.plan.nodes.len())?.into_iter();
    let own_launch = launches.next().context("name the program to run")?;
    let own_rank = host::start(job, own_launch, Some(input))?;
    let (near, far) = tokio::io::duplex(64 << 10);
    job.spawn("rank", host::attend(job.clone(), own_rank, far));

    let start_remote = async |(node, launch): (usize, Launch)| -> Result<ToVm> {
        let name = admission.name(node);
        let link = job.link(node).with_context(|| format!("there is no link to {name}"))?;
        let stream = link.open(launch).await.with_context(|| name.to_owned())?;
        Ok(Box::pin(stream) as ToVm)
    };
    let mut vms: Vec<ToVm> = vec![Box::pin(near)];
    vms.extend(try_join_all((1..).zip(launches).map(start_remote)).await?);

    let served = job.clone();
    job.spawn("launcher", async move {
        let status = serve(&served, vms).await;
        served.until(Phase::Over).await;
        served.write_output(Output::Exit(status)).await;
        Ok(())
    });
    Ok(())
}

/// Serves the ranks until they have all ended, or the job has. Returns the status of the first that fails, or 0.
async fn serve(job: &Rc<Job>, vms: Vec<ToVm>) -> u8 {
    let (sender, mut messages) = mpsc::channel(1);
    let mut writers = Vec::new();
    for (rank, stream) in vms.into_iter().enumerate() {
        let (reader, writer) = tokio::io::split(stream);
        writers.push(writer);
        job.spawn("rank's messages", collect(rank, reader, sender.clone()));
    }
    drop(sender);

    let mut signals = job.local.signals.subscribe();
    let mut entries = vec![None::<Bytes>; writers.len()];
    let mut ended = Vec::new();
    let mut status = None;
    let mut is_over = std::pin::pin!(async {
        job.until(Phase::Over).await;
        tokio::time::sleep(LINGER).await;
    });
    loop {
        let message = tokio::select! {
            biased;
            Ok(()) = signals.changed() => {
                let order = ToRank::Signal(*signals.borrow());
                tell_all(&mut writers, &order).await;
                continue;
            }
            message = messages.recv() => message,
            () = &mut is_over => None,
        };
        let Some((rank, message)) = message else { break };
        match message {
            FromRank::Output(Output::Exit(code)) => {
                ended.push(rank);
                let decides_the_job = code != 0 || ended.len() == writers.len();
                if decides_the_job && status.is_none() {
                    status = Some(code);
                    job.handle(Event::OutputClosed);
                    job.handle(Event::ProgramExited(code));
                }
            }
            FromRank::Output(piece) => job.write_output(piece).await,
            FromRank::Exchange(entry) => entries[rank] = Some(entry),
        }

        let is_exchanging = entries.iter().any(Option::is_some);
        if is_exchanging
            && status.is_none()
            && let Some(&gone) = ended.first()
        {
            let name = job.admission().map_or("a rank", |admission| admission.name(gone));
            job.fail(format!("{name} exited while other ranks wait for it"));
        } else if entries.iter().all(Option::is_some) {
            let exchanged = entries.iter_mut().filter_map(Option::take).collect();
            tell_all(&mut writers, &ToRank::Exchanged(exchanged)).await;
        }
    }
    status.unwrap_or(1)
}

async fn collect(rank: usize, mut reader: ReadHalf<ToVm>, messages: mpsc::Sender<(usize, FromRank)>) -> Result<()> {
    loop {
        let message = receive(&mut reader).await?;
        let is_last = matches!(message, FromRank::Output(Output::Exit(_)));
        let is_wanted = messages.send((rank, message)).await.is_ok();
        if is_last || !is_wanted {
            return Ok(());
        }
    }
}

async fn tell_all(ranks: &mut [WriteHalf<ToVm>], order: &ToRank) {
    for rank in ranks {
        // A rank that has ended takes no orders.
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
