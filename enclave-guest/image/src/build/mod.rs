//! `secmpi image build`: from Debian packages to firmware, a kernel and its initramfs, and a disk that holds those two.

mod added;
mod cmdline;
mod cpio;
mod disk;
mod firmware;
mod libraries;
mod modules;
mod options;
mod packages;
mod root;
mod tool;
mod tree;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use secmpi_proto::text::{counted, size};
use sev::measurement::sev_hashes::SevHashes;

use crate::hash::sha256;
use crate::manifest::{self, Manifest};
use crate::pe::Pe;
pub(crate) use options::Args;
use packages::{Apt, Lock};
use tree::Tree;

const STUB: &str = "/usr/lib/systemd/boot/efi/linuxx64.efi.stub";
const OS_RELEASE: &str = "ID=secmpi\nNAME=\"secmpi guest\"\n";

pub(crate) fn run(args: &Args) -> Result<()> {
    prepare_output(&args.out)?;
    let program = env::current_exe()?;
    let prefix = program.ancestors().nth(3).context("secmpi-image must be in libexec/secmpi")?;
    let mut files = added::read(&args.add)?;
    for (path, entry) in root::own_files(prefix, args)?.0 {
        let clash = files.0.insert(path.clone(), entry).is_some();
        ensure!(!clash, "{} belongs to the guest itself: add your file under another name", path.display());
    }

    eprintln!("secmpi: choosing packages");
    let cache = cache_directory()?;
    let apt = Apt::new(cache.join("packages"))?;
    let lock = args.lock.as_deref().map_or_else(|| apt.resolve(&args.package), Lock::read)?;
    let pool = unpack(&lock, &apt.fetch(&lock)?)?;
    let archive = cpio::pack(&root::assemble(&pool, &lock, files, &args.module)?)?;
    let firmware = firmware::build(&apt, &cache.join("firmware"))?;

    eprintln!("secmpi: compressing {}", size(archive.len() as u64));
    let initrd = tool::filter(Command::new("zstd").args(["-9", "--single-thread", "--check", "-c"]), &archive)?;
    let kernel = pool.0.keys().find(|path| path.to_string_lossy().starts_with("/boot/vmlinuz-"));
    let kernel = kernel.and_then(|path| pool.read(path)).context("the packages include no kernel")?;
    let cmdline = cmdline::direct();
    let uki = stub(&pool)?.with_sections(&[
        (".osrel", OS_RELEASE.as_bytes()),
        (".cmdline", cmdline::for_disk().as_bytes()),
        (".initrd", &initrd),
        (".linux", kernel),
    ])?;
    write_output(
        args,
        firmware.compilers,
        &[
            (manifest::FIRMWARE, &firmware.rom),
            (manifest::HASHES, &hashes(kernel, &initrd, &cmdline)?),
            (manifest::UKI, &uki),
            (manifest::DISK, &disk::build(&uki)?),
            (manifest::KERNEL, kernel),
            (manifest::INITRD, &initrd),
            (manifest::CMDLINE, cmdline.as_bytes()),
            (manifest::LOCK, lock.to_toml()?.as_bytes()),
        ],
    )?;
    eprintln!("secmpi: built {} ({} to boot)", args.out.display(), size(uki.len() as u64));
    Ok(())
}

fn cache_directory() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = chosen
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no directory for the build's cache: set HOME or XDG_CACHE_HOME")?;
    Ok(base.join("secmpi"))
}

fn unpack(lock: &Lock, files: &[PathBuf]) -> Result<Tree> {
    eprintln!("secmpi: unpacking {}", counted(files.len(), "package"));
    let mut pool = Tree::default();
    for (package, file) in lock.packages.iter().zip(files) {
        tool::output(Command::new("dpkg-deb").arg("--fsys-tarfile").arg(file))
            .and_then(|archive| pool.unpack(&package.name, &archive))
            .with_context(|| format!("cannot unpack {}", package.name))?;
    }
    Ok(pool)
}

fn stub(pool: &Tree) -> Result<Pe<'_>> {
    let stub = Pe::parse(pool.read(Path::new(STUB)).context("the packages include no EFI stub")?)?;
    // Other versions measure other things, and `measure` would predict wrongly.
    let known = String::from_utf8_lossy(stub.section(".sdmagic")?).contains("systemd-stub 252");
    ensure!(known, "images need systemd-boot-efi 252: build from Debian 12's sources");
    Ok(stub)
}

/// The table that QEMU makes for an SEV-SNP launch, from the library that predicts that launch.
fn hashes(kernel: &[u8], initrd: &[u8], cmdline: &str) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let [kernel_file, initrd_file] = [manifest::KERNEL, manifest::INITRD].map(|name| scratch.path().join(name));
    fs::write(&kernel_file, kernel)?;
    fs::write(&initrd_file, initrd)?;
    Ok(SevHashes::new(kernel_file, Some(initrd_file), Some(cmdline))?.construct_table()?.to_vec())
}

fn prepare_output(out: &Path) -> Result<()> {
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    ensure!(
        out.join(manifest::MANIFEST).exists() || fs::read_dir(out)?.next().is_none(),
        "{} holds files that are not an image's: name a new or empty directory",
        out.display()
    );
    Ok(())
}

/// Replaces files only once all are written, and by renaming, so that a running guest keeps its old disk.
fn write_output(args: &Args, compilers: Vec<String>, files: &[(&str, &[u8])]) -> Result<()> {
    let digests: BTreeMap<_, _> =
        files.iter().map(|(name, data)| (name.to_string(), hex::encode(sha256(data)))).collect();
    let manifest = Manifest {
        version: manifest::VERSION,
        root_jobs: args.root_jobs,
        owners: args.owners(),
        firmware: Some(secmpi_attest::GUEST_FIRMWARE.into()),
        firmware_compilers: compilers,
        files: digests,
    };
    let manifest = toml::to_string(&manifest)?;
    let files = [&[(manifest::MANIFEST, manifest.as_bytes())], files].concat();
    let write = || -> std::io::Result<()> {
        let staging = tempfile::tempdir_in(&args.out)?;
        files.iter().try_for_each(|(name, data)| fs::write(staging.path().join(name), data))?;
        files.iter().try_for_each(|(name, _)| fs::rename(staging.path().join(name), args.out.join(name)))
    };
    write().with_context(|| format!("cannot write to {}", args.out.display()))
}
