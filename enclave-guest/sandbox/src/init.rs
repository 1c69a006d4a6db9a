//! The life of init, the sandbox's first process.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result};
use rustix::fs::{Access, access};
use rustix::process::{DumpableBehavior, getpid, set_child_subreaper, set_dumpable_behavior};
use rustix::stdio::stdin;

use crate::bind::Held;
use crate::message::{self, RawPath, Reply};
use crate::plan::Plan;
use crate::serve::Server;
use crate::spec::Isolation;
use crate::{capabilities, directory, fallback, fuse, network, processes, seccomp, spawn, view};

/// The status with which init asks to be started again, without a PID namespace.
pub(crate) const NO_FRESH_PROC: i32 = 3;

/// The host program's socket is standard input. `keeper` closes if the keeper dies.
pub(crate) fn live(plan: &Plan, keeper: &OwnedFd) -> ! {
    let Err(error) = enter(plan, keeper).and_then(|()| serve(plan, keeper));
    end(plan, Some(error))
}

fn enter(plan: &Plan, keeper: &OwnedFd) -> Result<()> {
    rustix::thread::set_name(c"secmpi-init")?;
    set_child_subreaper(Some(getpid()))?;
    // The keeper maps this process's IDs, and `/proc` may number it otherwise than the keeper does.
    message::send(keeper, &RawPath::new(std::fs::canonicalize("/proc/self")?), &[])?;
    message::receive::<()>(keeper)?;
    if plan.isolation != Isolation::Bare {
        view::detach()?;
        // Programs look themselves up in `/proc` by their IDs, so these must agree.
        if getpid().is_init() {
            let has_own_proc = view::renew("proc", "/proc")?;
            if !has_own_proc || processes::randomize_ids().is_err() {
                std::process::exit(NO_FRESH_PROC);
            }
        }
    }
    Ok(())
}

fn serve(plan: &Plan, keeper: &OwnedFd) -> Result<std::convert::Infallible> {
    let network = plan.network.as_ref().map(|network| network::enter(network, plan.user.gid)).transpose()?;
    // The likenesses of the node's interfaces are up for as long as they are open.
    let (tun, _interfaces) = network.unzip();
    capabilities::become_user(&plan.user).context("cannot become the job's user")?;
    let real = |share: &RawPath| share.canonicalize().with_context(|| format!("cannot share {}", share.display()));
    let shares: Vec<PathBuf> = plan.shares.iter().map(real).collect::<Result<_>>()?;
    capabilities::allow_filters()?;
    let works_in_place = plan.in_place.as_deref().is_some_and(|path| access(path, Access::EXEC_OK).is_ok());
    let leaves_nothing = !works_in_place;
    let mut closed = None;
    let store = if plan.isolation == Isolation::Bare {
        directory::fill(plan, &plan.directory)?;
        closed = Some(fallback::close_ways_out(&shares)?);
        if leaves_nothing {
            fallback::close_the_node(plan, &shares)?;
        }
        Held::new(&plan.directory)?
    } else {
        view::build(plan, &shares, leaves_nothing)?
    };
    let fuse = plan.volume.map(|volume| fuse::mount_volume(volume, &plan.user)).transpose()?;
    seccomp::install(plan.isolation)?;
    capabilities::give_up(&plan.user)?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let devices = Vec::from_iter(tun.iter().flatten().chain(fuse.iter().flatten()).map(AsFd::as_fd));
    message::send(stdin(), &Reply::Ok(leaves_nothing), &devices)?;
    drop((tun, fuse));

    let server = &Server { plan, shares, store, leaves_nothing };
    thread::scope(|scope| {
        let watch_keeper = || {
            let _ = message::receive::<()>(keeper);
            end(plan, Some(anyhow::anyhow!("the keeper of the job's sandbox was killed")))
        };
        let run = || -> std::io::Result<std::convert::Infallible> {
            thread::Builder::new().spawn_scoped(scope, spawn::reap_forever)?;
            thread::Builder::new().spawn_scoped(scope, watch_keeper)?;
            if let Some(closed) = &closed {
                thread::Builder::new().spawn_scoped(scope, || end(plan, Some(closed.breach())))?;
            }
            loop {
                let (call, descriptors) = message::receive(stdin())?;
                // A call may hang on a file system, and must not hold up the job's end.
                thread::Builder::new().spawn_scoped(scope, move || server.answer(call, descriptors))?;
            }
        };
        let Err(error) = run();
        let is_asked = error.kind() == std::io::ErrorKind::UnexpectedEof;
        end(plan, (!is_asked).then(|| anyhow::Error::new(error).context("the job's sandbox cannot go on")))
    })
}

/// The keeper does all this again, if it lives.
fn end(plan: &Plan, reason: Option<anyhow::Error>) -> ! {
    if let Some(reason) = reason {
        message::send_failure(stdin(), &reason);
    }
    // The kernel ends a PID namespace with its first process.
    if !getpid().is_init() {
        processes::kill_all(spawn::reap);
    }
    if plan.isolation == Isolation::Bare {
        plan.paths_on_node().for_each(|path| drop(directory::erase(path)));
    }
    std::process::exit(0)
}
