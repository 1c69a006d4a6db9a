//! The kernel's requests as the server's, and its answers as the kernel's. A reply that is dropped says `EIO`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags,
    Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLock,
    ReplyOpen, ReplyStatfs, ReplyWrite, Request as Caller, RequestId, TimeOrNow, WriteFlags,
};
use tokio::sync::Semaphore;

use super::ahead::{MAX_WINDOWS, Read, WINDOW};
use super::busy_poll::BusyPoll;
use super::kernel_cache::ttl_without_recall;
use super::link::{Link, Write, WriteReply, locked};
use super::page_cache::PageCache;
use super::reading::{Listing, list, read_from_server, read_from_windows, read_small_file, show, version_if_small};
use super::replies::{BLOCK, GENERATION, expect_reply, file_attr};
use crate::messages::{
    Attributes, Changes, Handle, Ino, Kind, Lock, MAX_FILE, MAX_NAME, PIECE, Place, Replace, Reply, Request, ToServer,
    When, writes,
};

/// A store does not say how much room it has.
const ROOM: u64 = 1 << 50;

pub(super) struct Client {
    link: Arc<Mutex<Link>>,
    owner: Owner,
    page_cache: PageCache,
    windows: Arc<Semaphore>,
    busy_poll: Mutex<BusyPoll>,
    /// Each open directory as it was when it was last read from its beginning.
    listings: Mutex<HashMap<Handle, Listing>>,
    /// The call of each request that waits for a lock.
    lock_waits: Arc<Mutex<HashMap<RequestId, u64>>>,
}

/// When it is dropped at the end of a request that this node has answered by itself, it waits briefly for the next.
struct StayAwake<'a>(&'a Client);

impl Drop for StayAwake<'_> {
    fn drop(&mut self) {
        let has_asked_server = std::mem::take(&mut self.0.link().has_asked_server);
        if !has_asked_server {
            locked(&self.0.busy_poll).await_request();
        }
    }
}

fn place(parent: INodeNo, name: &OsStr) -> Place {
    Place { parent: parent.0, name: name.as_bytes().to_vec().into() }
}

/// With the page cache, a node would write back and believe whole pages, and a file's size, that others are changing.
fn open_flags(
    link: &mut Link,
    handle: Handle,
    flags: i32,
    attributes: &Attributes,
    is_alone: bool,
    has_writers: bool,
) -> FopenFlags {
    link.opened(handle, writes(flags), attributes, is_alone, !has_writers);
    let mut flags = FopenFlags::empty();
    flags.set(FopenFlags::FOPEN_DIRECT_IO, has_writers);
    flags.set(FopenFlags::FOPEN_KEEP_CACHE, !link.has_old_pages(attributes));
    flags
}

impl Client {
    pub fn new(link: Arc<Mutex<Link>>, uid: u32, gid: u32, page_cache: PageCache, busy_poll: BusyPoll) -> Self {
        let (listings, lock_waits) = Default::default();
        let (owner, windows) = (Owner { uid, gid }, Arc::new(Semaphore::new(MAX_WINDOWS)));
        Self { link, owner, page_cache, windows, busy_poll: Mutex::new(busy_poll), listings, lock_waits }
    }

    fn link(&self) -> MutexGuard<'_, Link> {
        locked(&self.link)
    }

    /// A request that makes a name in `parent`.
    fn for_entry(&self, parent: Ino, request: Request, reply: ReplyEntry) {
        let owner = self.owner;
        self.link().call(request, move |link, answer| {
            expect_reply!(answer, reply, Reply::Attributes(made) => {
                if made.kind == Kind::Directory {
                    link.cache.learn_new_directory(made.ino, parent);
                }
                reply.entry(&ttl_without_recall(made.lease), &file_attr(&made, owner), GENERATION)
            })
        });
    }

    fn for_nothing(&self, request: Request, reply: ReplyEmpty) {
        self.link().call(request, |_, answer| expect_reply!(answer, reply, _ => reply.ok()));
    }

    fn make(&self, place: Place, kind: Kind, mode: u32, target: &[u8], reply: ReplyEntry) {
        self.for_entry(place.parent, Request::Make { place, kind, mode, target: target.to_vec().into() }, reply);
    }

    /// What follows a lock or a sync: from here on the program sees what others have written, in its mappings too.
    fn refresh(&self, reply: ReplyEmpty) -> impl FnOnce(&mut Link, Result<Reply, Errno>) + use<> {
        let page_cache = self.page_cache.clone();
        move |link, answer| {
            expect_reply!(answer, reply, Reply::Attributes(found) => {
                if !link.has_old_pages(&found) {
                    return reply.ok();
                }
                page_cache.drop_pages(found.ino, None, || reply.ok());
            })
        }
    }

    /// What the program changed in a mapping under the lock must reach the server before another node gets the lock.
    fn unlock(&self, INodeNo(ino): INodeNo, request: Request, reply: ReplyEmpty) {
        let shares_mapping = self.link().files.get(&ino).is_some_and(|file| file.may_be_mapped && !file.is_alone);
        if !shares_mapping {
            return self.for_nothing(request, reply);
        }
        let link = self.link.clone();
        self.page_cache.drop_pages(ino, None, move || {
            locked(&link).call(request, |_, answer| expect_reply!(answer, reply, _ => reply.ok()));
        });
    }

    fn lock(&self, caller: &Caller, ino: INodeNo, handle: Handle, lock: Lock, waits: bool, reply: ReplyEmpty) {
        let request = Request::Lock { handle, lock, waits };
        if lock.kind == libc::F_UNLCK {
            return self.unlock(ino, request, reply);
        }
        let (mut link, lock_waits, id) = (self.link(), self.lock_waits.clone(), caller.request_id());
        link.files.entry(ino.0).and_modify(|file| file.has_locked = true);
        let refresh = self.refresh(reply);
        let call = link.call(request, move |link, answer| {
            locked(&lock_waits).remove(&id);
            refresh(link, answer);
        });
        locked(&self.lock_waits).insert(id, call);
    }
}

impl Filesystem for Client {
    fn init(&mut self, _: &Caller, config: &mut KernelConfig) -> io::Result<()> {
        let needed = InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS | InitFlags::FUSE_AUTO_INVAL_DATA;
        // Before Linux 6.6, a file that is open for writing cannot be mapped shared.
        let wanted =
            InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP | InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_CACHE_SYMLINKS;
        let unfit = || io::Error::from_raw_os_error(libc::ENOSYS);
        config
            .add_capabilities(needed | InitFlags::FUSE_MAX_PAGES | wanted & config.capabilities())
            .map_err(|_| unfit())?;
        config.set_max_write(PIECE as u32).map_err(|_| unfit())?;
        config.set_max_background(64).map(drop).map_err(|_| unfit())
    }

    fn interrupt(&self, _: &Caller, id: RequestId) -> Result<(), Errno> {
        let mut link = self.link();
        locked(&self.lock_waits).remove(&id).into_iter().for_each(|call| link.tell(&ToServer::Cancel(call)));
        Ok(())
    }

    fn lookup(&self, caller: &Caller, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _awake = StayAwake(self);
        self.link().look_up(place(parent, name), caller.pid(), self.owner, reply);
    }

    fn getattr(&self, _: &Caller, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _awake = StayAwake(self);
        self.link().get_attributes(ino.0, self.owner, reply);
    }

    /// No owner is stored. The kernel lets only root give a file away, and `tar` must not fail for that.
    fn setattr(
        &self,
        _: &Caller,
        ino: INodeNo,
        mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let when = |time| if let TimeOrNow::SpecificTime(time) = time { When::At(time.into()) } else { When::Now };
        let changes = Changes { mode, size, accessed: accessed.map(when), modified: modified.map(when) };
        let owner = self.owner;
        // The kernel takes these attributes even if a recall has overtaken them.
        self.link().call(Request::Change(ino.0, changes), move |_, answer| {
            expect_reply!(answer, reply, Reply::Attributes(changed) => {
                reply.attr(&ttl_without_recall(changed.lease), &file_attr(&changed, owner))
            })
        });
    }

    fn readlink(&self, _: &Caller, ino: INodeNo, reply: ReplyData) {
        self.link().call(
            Request::ReadLink(ino.0),
            |_, answer| expect_reply!(answer, reply, Reply::Data(to) => reply.data(&to)),
        );
    }

    fn mknod(&self, _: &Caller, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        let kind = match mode & libc::S_IFMT {
            libc::S_IFREG => Kind::File,
            libc::S_IFIFO => Kind::Fifo,
            libc::S_IFSOCK => Kind::Socket,
            _ => return reply.error(Errno::EPERM),
        };
        self.make(place(parent, name), kind, mode, &[], reply);
    }

    fn mkdir(&self, _: &Caller, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner, reply: ReplyEntry) {
        self.make(place(parent, name), Kind::Directory, mode, &[], reply);
    }

    fn symlink(&self, _: &Caller, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        self.make(place(parent, name), Kind::Symlink, 0o777, target.as_os_str().as_bytes(), reply);
    }

    fn link(&self, _: &Caller, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.link().end_privacy();
        self.for_entry(parent.0, Request::Link(ino.0, place(parent, name)), reply);
    }

    fn unlink(&self, _: &Caller, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.for_nothing(Request::Remove { place: place(parent, name), is_directory: false }, reply);
    }

    fn rmdir(&self, _: &Caller, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.for_nothing(Request::Remove { place: place(parent, name), is_directory: true }, reply);
    }

    fn rename(
        &self,
        _: &Caller,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let replace = match flags.bits() {
            0 => Replace::Remove,
            libc::RENAME_NOREPLACE => Replace::Refuse,
            libc::RENAME_EXCHANGE => Replace::Exchange,
            _ => return reply.error(Errno::EINVAL),
        };
        let (from, to) = (place(parent, name), place(new_parent, new_name));
        let mut link = self.link();
        link.end_privacy();
        link.call(Request::Rename(from.clone(), to.clone(), replace), move |link, answer| {
            expect_reply!(answer, reply, _ => {
                link.kernel_cache.note_rename(&from, &to);
                if replace == Replace::Exchange {
                    link.kernel_cache.note_rename(&to, &from);
                }
                reply.ok()
            })
        });
    }

    fn open(&self, _: &Caller, ino: INodeNo, OpenFlags(flags): OpenFlags, _: bool, reply: ReplyOpen) {
        let _awake = StayAwake(self);
        let mut link = self.link();
        let handle = link.new_id();
        if !writes(flags)
            && let Some(attributes) = link.open_early(ino.0, handle)
        {
            // With a lease there is no writer, and nobody has the file to themselves.
            return reply.opened(FileHandle(handle), open_flags(&mut link, handle, flags, &attributes, false, false));
        }
        link.call(Request::Open { ino: ino.0, handle, flags }, move |link, answer| {
            expect_reply!(answer, reply, Reply::Opened { attributes, is_alone, has_writers } => {
                reply.opened(FileHandle(handle), open_flags(link, handle, flags, &attributes, is_alone, has_writers))
            })
        });
    }

    fn create(
        &self,
        _: &Caller,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let _awake = StayAwake(self);
        let (mut link, owner) = (self.link(), self.owner);
        let handle = link.new_id();
        let place = place(parent, name);
        let name_ttl = ttl_without_recall(link.cache.lease(parent.0));
        let created = move |reply: ReplyCreate, attributes: &Attributes, flags| {
            let attributes_ttl = ttl_without_recall(attributes.lease);
            let attributes = file_attr(attributes, owner);
            reply.created_with_ttls(&attributes_ttl, &name_ttl, &attributes, GENERATION, FileHandle(handle), flags);
        };
        if writes(flags)
            && let Some(attributes) = link.create_early(&place, mode, handle)
        {
            return created(reply, &attributes, FopenFlags::FOPEN_DIRECT_IO);
        }
        link.call(Request::Create { place, mode, handle, flags }, move |link, answer| {
            expect_reply!(answer, reply, Reply::Opened { attributes, is_alone, has_writers } => {
                created(reply, &attributes, open_flags(link, handle, flags, &attributes, is_alone, has_writers))
            })
        });
    }

    fn read(
        &self,
        caller: &Caller,
        INodeNo(ino): INodeNo,
        FileHandle(handle): FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        process: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let _awake = StayAwake(self);
        let (link, read) = (&mut *self.link(), Read { offset, size, reply });
        // Only a read that bypasses the page cache is made for a process.
        let fills_page_cache = process.is_none();
        if fills_page_cache && let Some(file) = link.files.get_mut(&ino).filter(|file| file.writable_handles > 0) {
            file.may_be_mapped = true;
            read_from_server(link, ino, read, true);
            return;
        }
        if version_if_small(link, ino).is_some() {
            return read_small_file(link, ino, read, caller.pid());
        }
        let ahead = link.handles.get_mut(&handle).and_then(|opened| opened.ahead.as_mut());
        let Some((ahead, file)) = ahead.zip(link.files.get(&ino)) else {
            let call = read_from_server(link, ino, read, false);
            return link.set_caller(call, caller.pid());
        };
        for index in ahead.add(read, file.size, &self.windows) {
            let request = Request::Read { ino, offset: index * WINDOW, size: WINDOW as u32, may_be_mapped: false };
            link.call(request, move |link, answer| {
                let data = if let Ok(Reply::Data(data)) = answer { Some(data.into_vec()) } else { None };
                read_from_windows(link, ino, handle, Some((index, data)));
            });
        }
        read_from_windows(link, ino, handle, None);
    }

    fn write(
        &self,
        caller: &Caller,
        INodeNo(ino): INodeNo,
        FileHandle(handle): FileHandle,
        offset: u64,
        data: &[u8],
        origin: WriteFlags,
        OpenFlags(flags): OpenFlags,
        process: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let _awake = StayAwake(self);
        if offset + data.len() as u64 > MAX_FILE {
            return reply.error(Errno::EFBIG);
        }
        let length = data.len() as u32;
        if origin.contains(WriteFlags::FUSE_WRITE_CACHE) {
            let request = Request::WriteBack { ino, offset, pages: data.to_vec().into() };
            self.link().call(request, move |_, answer| expect_reply!(answer, reply, _ => reply.written(length)));
            return;
        }
        self.link().write(Write {
            offset,
            data: data.to_vec(),
            appends: flags & libc::O_APPEND != 0,
            is_synchronous: flags & libc::O_DSYNC != 0,
            process,
            reply: WriteReply { handle, thread: caller.pid(), length, kernel: reply },
        });
    }

    fn fallocate(
        &self,
        _: &Caller,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        match mode {
            0 => self.for_nothing(Request::Extend(ino.0, offset + length), reply),
            libc::FALLOC_FL_KEEP_SIZE => reply.ok(),
            _ => reply.error(Errno::EOPNOTSUPP),
        }
    }

    fn flush(
        &self,
        caller: &Caller,
        ino: INodeNo,
        FileHandle(handle): FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        let _awake = StayAwake(self);
        let conclude = move |link: &mut Link, answer: Result<Reply, Errno>| expect_reply!(answer.and(link.error_of(handle)), reply, () => reply.ok());
        let mut link = self.link();
        link.abandon_if_killed(handle, |_, process| (process == Some(owner)).then_some(caller.pid()));
        let is_behind =
            link.handles.get(&handle).is_some_and(|opened| opened.unconfirmed > 0 && opened.private.is_none());
        if is_behind || link.files.get(&ino.0).is_some_and(|file| file.has_locked) {
            link.call_for(caller.pid(), Request::Close { handle, owner: owner.0 }, conclude);
        } else {
            conclude(&mut link, Ok(Reply::Done));
        }
    }

    fn fsync(&self, caller: &Caller, ino: INodeNo, FileHandle(handle): FileHandle, _: bool, reply: ReplyEmpty) {
        let refresh = self.refresh(reply);
        let mut link = self.link();
        // The kernel lets no write to the file run during an `fsync`.
        link.write_calls.remove(&handle);
        link.call_for(caller.pid(), Request::Sync(ino.0), move |link, answer| {
            refresh(link, link.error_of(handle).and(answer))
        });
    }

    fn fsyncdir(&self, caller: &Caller, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let request = Request::Sync(ino.0);
        self.link().call_for(caller.pid(), request, |_, answer| expect_reply!(answer, reply, _ => reply.ok()));
    }

    fn release(
        &self,
        _: &Caller,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _awake = StayAwake(self);
        self.link().release(handle.0);
        reply.ok();
    }

    fn opendir(&self, _: &Caller, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let _awake = StayAwake(self);
        reply.opened(FileHandle(self.link().new_id()), FopenFlags::empty());
    }

    fn readdir(&self, caller: &Caller, ino: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectory) {
        let _awake = StayAwake(self);
        let known = locked(&self.listings).get(&handle.0).cloned();
        match known.filter(|_| offset > 0) {
            Some(listing) => show(&listing, offset, reply),
            None => {
                let listing = Listing::default();
                locked(&self.listings).insert(handle.0, listing.clone());
                list(&mut self.link(), ino.0, listing, offset, caller.pid(), reply);
            }
        }
    }

    fn releasedir(&self, _: &Caller, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        let _awake = StayAwake(self);
        locked(&self.listings).remove(&handle.0);
        reply.ok();
    }

    fn statfs(&self, _: &Caller, _: INodeNo, reply: ReplyStatfs) {
        let blocks = ROOM / u64::from(BLOCK);
        reply.statfs(blocks, blocks, blocks, blocks, blocks, BLOCK, MAX_NAME as u32, BLOCK);
    }

    fn getlk(
        &self,
        _: &Caller,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let lock = Lock { kind, is_flock: false, owner: owner.0, pid, first, last };
        self.link().call(Request::TestLock(handle.0, lock), move |_, answer| match answer {
            Ok(Reply::Conflict(held)) => reply.locked(held.first, held.last, held.kind, held.pid),
            Ok(_) => reply.locked(first, last, libc::F_UNLCK, 0),
            Err(error) => reply.error(error),
        });
    }

    fn setlk(
        &self,
        caller: &Caller,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.lock(
            caller,
            ino,
            handle.0,
            Lock { kind, is_flock: false, owner: owner.0, pid, first, last },
            waits,
            reply,
        );
    }

    fn flock(
        &self,
        caller: &Caller,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock = Lock { kind, is_flock: true, owner: owner.0, pid, first: 0, last: u64::MAX };
        self.lock(caller, ino, handle.0, lock, waits, reply);
    }
}
