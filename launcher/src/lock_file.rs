//! Files that the owner's commands lock, to take turns. A lock ends with its process, however that ends.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

const PAUSE: Duration = Duration::from_millis(50);

/// A directory in the owner's home, which is made if need be.
pub(crate) fn private_directory(name: &str) -> Result<PathBuf> {
    let directory = secmpi_config::home()?.join(name);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
    made.with_context(|| format!("cannot make {}: set SECMPI_HOME to another place", directory.display()))?;
    Ok(directory)
}

pub(crate) fn open(path: &Path) -> Result<File> {
    let opened = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    opened.with_context(|| format!("cannot open {}", path.display()))
}

/// False if another holds the lock.
pub(crate) fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// It asks again and again, since a call that blocks could not be interrupted.
pub(crate) async fn lock(file: &File) -> io::Result<()> {
    while !try_lock(file)? {
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}
