//! A node's end of staging, for files that are in memory.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use secmpi_proto::frame::{receive, send};
use secmpi_stage::protocol::{Entry, Kind, MAX_PIECE, Piece, Request, Time, answer, receive_list, send_list};
use secmpi_stage::{File, Tally, admit};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::files::{Body, Content, Files, Inode, Outcome, Shared, WORK};
use crate::launch;
use crate::pool::PAGE;

/// Between two of these, the agent's sessions get a turn.
const STEP: usize = 64 << 10;

pub(crate) async fn serve(files: &RefCell<Files>, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<()> {
    match receive(stream).await? {
        Request::Store { bytes } => {
            let free = files.borrow().pool.free_bytes();
            let (needed, has) = (bytes.div_ceil(1 << 20), free >> 20);
            let lack = || format!("staging needs {needed} MiB, and the VM has {has} free: give it more memory");
            send(stream, &(bytes <= free).then_some(()).ok_or_else(lack)).await?;
            if bytes <= free {
                let stored = answer(store(files, stream).await);
                send(stream, &stored).await?;
                if stored.is_err() {
                    // The owner is still writing, and must see the cause before it sees a broken stream.
                    tokio::io::copy(stream, &mut tokio::io::sink()).await?;
                }
            }
        }
        Request::Survey { .. } => {
            let all =
                Vec::from_iter(files.borrow().below(WORK.as_ref()).map(|(path, inode)| entry(path, &inode.borrow())));
            send_list(stream, all).await?;
            for name in receive_list::<OsString>(stream).await? {
                send(stream, &answer(measure(files, &admit(&name)?).await)).await?;
            }
        }
        Request::Read => {
            for name in receive_list::<OsString>(stream).await? {
                match open(files, &admit(&name)?) {
                    Ok(file) => send_pieces(&file, stream).await?,
                    Err(error) => send(stream, &Piece::Failed(format!("{error:#}"))).await?,
                }
            }
        }
        Request::Programs { arguments, .. } => {
            let mut found = Vec::new();
            for program in launch::programs(&arguments).iter().flatten() {
                found.extend(
                    measure(files, program.arguments[0].as_ref()).await.ok().filter(|new| !found.contains(new)),
                );
            }
            send(stream, &answer(Ok(found))).await?;
        }
    }
    Ok(stream.shutdown().await?)
}

fn entry(path: &Path, inode: &Inode) -> Entry {
    let kind = match &inode.body {
        Body::File(content) => {
            Kind::File { size: content.size, stored: content.size.min((content.pages.len() * PAGE) as u64) }
        }
        Body::Directory => Kind::Directory,
        Body::Link(target) => Kind::Link(target.into()),
        Body::Null => Kind::Special,
    };
    let modified = Time { seconds: inode.modified.as_secs() as i64, nanoseconds: inode.modified.subsec_nanos() };
    Entry { path: path.strip_prefix(WORK).unwrap_or(path).into(), kind, mode: inode.mode, modified }
}

fn explained<T>(outcome: Outcome<T>) -> Result<T> {
    Ok(outcome.map_err(io::Error::from_raw_os_error)?)
}

pub(crate) fn open(files: &RefCell<Files>, name: &Path) -> Result<Shared> {
    let files = files.borrow();
    let file = explained(files.resolve(&Path::new(WORK).join(name), true).and_then(|path| files.get(&path)))?;
    ensure!(matches!(file.borrow().body, Body::File(_)), "it is not a file");
    Ok(file)
}

fn with<T>(file: &Shared, action: impl FnOnce(&mut Content) -> T) -> T {
    let Body::File(content) = &mut file.borrow_mut().body else { unreachable!("a file stays a file") };
    action(content)
}

async fn measure(files: &RefCell<Files>, name: &Path) -> Result<File> {
    let (file, mut tally) = (open(files, name)?, Tally::default());
    while let data @ [_, ..] = &with(&file, |content| content.read(tally.size, STEP))[..] {
        tally.add(data);
        tokio::task::consume_budget().await;
    }
    Ok(tally.named(name))
}

async fn send_pieces(file: &Shared, output: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let (mut offset, size) = (0, with(file, |content| content.size));
    while offset < size {
        let next = with(file, |content| content.pages.range(offset..).next().map_or(size, |(&at, _)| at.min(size)));
        if next > offset {
            send(output, &Piece::Hole(next - std::mem::replace(&mut offset, next))).await?;
            continue;
        }
        let mut data = with(file, |content| content.read(offset, STEP));
        // A rank that still runs may have shortened it.
        data.resize((size - offset).min(STEP as u64) as usize, 0);
        send(output, &Piece::Data(data.len() as u32)).await?;
        output.write_all(&data).await?;
        offset += data.len() as u64;
    }
    Ok(send(output, &Piece::End).await?)
}

async fn store(files: &RefCell<Files>, input: &mut (impl AsyncRead + Unpin)) -> Result<()> {
    let mut times = Vec::new();
    while let Some(Entry { path, kind, mode, modified }) = receive(input).await? {
        let name = admit(&path)?;
        let failed = || format!("cannot write {name:?}");
        let (body, modified) = match kind {
            Kind::File { .. } => (Body::File(receive_pieces(files, input).await.with_context(failed)?), modified),
            Kind::Directory => (Body::Directory, Time::STAGED),
            Kind::Link(target) => (Body::Link(target.into()), Time::STAGED),
            Kind::Special | Kind::Unfit(_) => continue,
        };
        let made = explained(place(&mut files.borrow_mut(), &name, body, mode)).with_context(failed)?;
        times.push((made, Duration::new(modified.seconds.max(0) as u64, modified.nanoseconds % 1_000_000_000)));
    }
    times.into_iter().for_each(|(inode, time)| inode.borrow_mut().modified = time);
    Ok(())
}

/// Makes the directories above it too, and follows no link.
fn place(files: &mut Files, name: &Path, body: Body, mode: u32) -> Outcome<Shared> {
    let mut path = PathBuf::from(WORK);
    for step in name.parent().into_iter().flatten() {
        path.push(step);
        let above = files.get(&path).or_else(|_| files.make(&path, Body::Directory, 0o700))?;
        crate::files::require(above.borrow().is_directory(), libc::ENOTDIR)?;
    }
    let path = Path::new(WORK).join(name);
    match files.get(&path) {
        Ok(old) if old.borrow().is_directory() && matches!(body, Body::Directory) => Ok(old),
        Ok(_) => files.remove(&path, false).and_then(|()| files.make(&path, body, mode)),
        Err(_) => files.make(&path, body, mode),
    }
}

async fn receive_pieces(files: &RefCell<Files>, input: &mut (impl AsyncRead + Unpin)) -> Result<Content> {
    let (mut content, pool) = (Content::default(), files.borrow().pool);
    loop {
        match receive(input).await? {
            Piece::Data(length) => {
                ensure!(length as usize <= MAX_PIECE, "a piece of {length} bytes");
                let mut data = vec![0; length as usize];
                input.read_exact(&mut data).await?;
                let written = content.write(pool, content.size, &data).ok().filter(|&written| written == data.len());
                written.ok_or_else(|| anyhow!("the VM's memory is full: give it more"))?;
            }
            Piece::Hole(length) => explained(content.resize(content.size.saturating_add(length)))?,
            Piece::End => return Ok(content),
            Piece::Failed(why) => bail!(why),
        }
    }
}
