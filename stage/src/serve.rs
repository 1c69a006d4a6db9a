//! A node's end of an exchange.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use secmpi_proto::frame::{receive, send};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use crate::disk::{self, blocking, cannot};
use crate::file::File;
use crate::paths::admit;
use crate::protocol::{Request, answer, receive_list, send_list};
use crate::store::store;
use crate::walk::walk;
use crate::{content, program};

/// Serves one exchange, with the rights and the environment of the job, whose working directory is `base`.
pub async fn serve(base: &Path, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let stream = &mut BufReader::new(stream);
    match receive(stream).await? {
        Request::Store { bytes } => {
            let room = answer(disk::check_room(base, bytes));
            send(stream, &room).await?;
            if room.is_ok() {
                let stored = answer(store(base, stream).await);
                send(stream, &stored).await?;
                if stored.is_err() {
                    // The owner is still writing, and must see the cause before it sees a broken stream.
                    tokio::io::copy(stream, &mut tokio::io::sink()).await?;
                }
            }
        }
        Request::Survey { named } => {
            let (top, named) = (base.to_owned(), named.into_iter().map(PathBuf::from).collect::<Vec<_>>());
            let found = blocking(move || walk(&top, Path::new(""), &named)).await;
            let found = found.with_context(|| cannot("read", base))?;
            send_list(stream, Vec::from_iter(found.into_iter().map(|found| found.entry))).await?;
            for name in receive_list::<OsString>(stream).await? {
                let path = base.join(admit(&name)?);
                let measured = blocking(move || File::measure(&path, name.as_ref())).await;
                send(stream, &measured.map_err(|error| error.to_string())).await?;
            }
        }
        Request::Read => {
            for name in receive_list::<OsString>(stream).await? {
                // The owner is told of a file that cannot be read, and decides.
                let _ = content::send(stream, base.join(admit(&name)?), name.as_ref(), |_| {}).await?;
            }
        }
        Request::Programs { directory, arguments } => {
            let base = directory.map(PathBuf::from).filter(|path| path.is_dir()).unwrap_or_else(|| base.to_owned());
            send(stream, &answer(blocking(move || program::find(&base, &arguments)).await)).await?;
        }
    }
    // The owner may have all that it wanted, and be gone.
    let _ = stream.shutdown().await;
    Ok(())
}
