//! What a node's file system relies on. The commands, and through them most damage, are tested in `tests/`.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use secmpi_store::history::History;
use secmpi_store::lock::{self, Holder};
use secmpi_store::*;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

struct Volume {
    directory: tempfile::TempDir,
    repository: Repository,
    ticket: Ticket,
}

impl Volume {
    fn new() -> Self {
        Self::locked_by(Holder::default())
    }

    fn locked_by_job() -> Self {
        Self::locked_by(Holder { is_writing_job: true, name: Some("job 1".into()), ..Holder::default() })
    }

    fn locked_by(holder: Holder) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let address = Location::Directory(directory.path().into()).address().unwrap();
        let repository = Repository::create(address.objects().unwrap(), "password").unwrap();
        let snapshot = upkeep::start(&repository, "test").unwrap().id;
        let writer = Writer { lock: lock::add(&repository, &holder).unwrap(), name: "job 1".into() };
        let ticket = Ticket {
            address,
            key: repository.key().clone(),
            snapshot,
            other_snapshots: Vec::new(),
            staged: None,
            writer: Some(writer),
            readers_lock: None,
        };
        Self { directory, repository, ticket }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.directory.path().join(relative)
    }

    fn location(&self) -> Location {
        Location::Directory(self.directory.path().into())
    }

    fn open(&self, snapshot: Id) -> Store {
        let ticket = Ticket { snapshot, ..self.ticket.clone() };
        Store::open(ticket.reach().unwrap(), &ticket).unwrap()
    }

    fn writer(&self) -> Store {
        self.open(self.ticket.snapshot)
    }

    fn history(&self) -> History {
        History::read(&self.repository, &[history::Pin { snapshot: self.ticket.snapshot, number: 1 }]).unwrap()
    }

    /// Keeps only the newest snapshot.
    fn prune(&self, is_beside_job: bool) {
        let history = self.history();
        let jobs = lock::writing_jobs(&self.repository).unwrap().into_iter().map(|(job, _)| job);
        let jobs: Vec<_> = jobs.filter(|_| is_beside_job).collect();
        let forget = history.older_than_newest(NonZeroUsize::MIN, &jobs);
        let prune = Prune { repository: &self.repository, history: &history, forget: &forget, jobs: &jobs };
        assert_eq!(prune.run().unwrap(), [""; 0]);
    }

    fn packs(&self) -> Vec<PathBuf> {
        let entries = |path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        entries(self.path("data")).flat_map(entries).collect()
    }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    aws_lc_rs::rand::fill(&mut bytes).unwrap();
    bytes
}

fn entry(name: impl Into<Vec<u8>>, kind: Kind) -> Entry {
    let time = UNIX_EPOCH + Duration::new(1_700_000_000, 123_456_789);
    Entry { name: name.into(), kind, mode: 0o644, modified: time, accessed: time, changed: time, hard_link: None }
}

fn snapshot_of(store: &Store, chunks: Vec<Chunk>) -> anyhow::Result<Id> {
    store.save(store.write_directory(&[entry("file", Kind::File(chunks))])?, Retention::UntilPruned)
}

fn contents(store: &Store, chunks: &[Chunk]) -> Vec<u8> {
    chunks.iter().map(|chunk| store.read(chunk).unwrap()).collect::<Vec<_>>().concat()
}

fn cause<T>(result: anyhow::Result<T>) -> String {
    format!("{:#}", result.err().expect("it should fail"))
}

#[test]
fn entries_come_back_as_they_were_written() {
    let volume = Volume::new();
    let store = volume.writer();
    let linked = Entry { hard_link: Some(HardLink { id: u64::MAX, count: 2 }), ..entry("a", Kind::File(vec![])) };
    let entries = [
        entry("empty", Kind::Directory(store.write_directory(&[]).unwrap())),
        Entry { mode: 0o7531, modified: UNIX_EPOCH - Duration::from_millis(1500), ..entry("fifo", Kind::Fifo) },
        entry("hole", Kind::File(store.zeros(3 * CHUNK_SIZE as u64 + 5).unwrap())),
        entry("links", Kind::Directory(store.write_directory(std::slice::from_ref(&linked)).unwrap())),
        entry(b"\xff\n\\\"", Kind::Symlink(b"/\xfe".into())),
    ];
    let snapshot = store.save(store.write_directory(&entries).unwrap(), Retention::UntilPruned).unwrap();
    let store = volume.open(snapshot);
    assert_eq!(store.list(store.root()).unwrap(), entries);
    assert_eq!(store.save(store.root(), Retention::UntilPruned).unwrap(), snapshot);
    let Kind::Directory(tree @ Tree { has_hard_links: true, .. }) = entries[3].kind else { panic!("no links") };
    assert_eq!((store.list(tree).unwrap(), entries[2].size()), (vec![linked], 3 * CHUNK_SIZE as u64 + 5));
    for names in [&["."][..], &[".."], &[""], &["a/b"], &["a", "b", "a"]] {
        let entries: Vec<_> = names.iter().map(|&name| entry(name, Kind::Fifo)).collect();
        assert!(cause(store.write_directory(&entries)).contains("name"));
    }
}

#[test]
fn writes_from_many_threads_drain_before_any_snapshot_and_are_readable_throughout() {
    let volume = Volume::new();
    let (store, before) = (volume.writer(), volume.packs().len());
    let write = || {
        let data = noise(12 * CHUNK_SIZE + 1);
        let chunks = store.write(&data).unwrap();
        assert!(contents(&store, &chunks) == data);
        (chunks, data)
    };
    let written = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(write)).map(|thread| thread.join().unwrap()));
    assert_eq!(volume.packs().len(), before + 2);
    let store = volume.open(snapshot_of(&store, vec![]).unwrap());
    assert!(written.iter().all(|(chunks, data)| contents(&store, chunks) == *data));
}

#[test]
fn a_store_that_refuses_for_a_while_loses_nothing() {
    let volume = Volume::new();
    let (store, early, late) = (volume.writer(), noise(1000), noise(17 * CHUNK_SIZE));
    let mut chunks = store.write(&early).unwrap();
    let refuse = |name: &str| {
        fs::rename(volume.path(name), volume.path("aside")).unwrap();
        fs::write(volume.path(name), "").unwrap();
    };
    let accept = |name: &str| {
        fs::remove_file(volume.path(name)).unwrap();
        fs::rename(volume.path("aside"), volume.path(name)).unwrap();
    };
    refuse("data");
    assert!(cause(store.write(&late)).contains("cannot write to the store's data"));
    assert!(store.write(b"more").is_err(), "memory is not bounded");
    assert_eq!(contents(&store, &chunks), early);
    accept("data");
    chunks.extend(store.write(&late).unwrap());
    for name in ["index", "snapshots"] {
        refuse(name);
        assert!(cause(snapshot_of(&store, chunks.clone())).contains(name));
        accept(name);
    }
    let snapshot = snapshot_of(&store, chunks.clone()).unwrap();
    assert!(contents(&volume.open(snapshot), &chunks) == [early, late].concat());
}

#[test]
fn a_chunk_in_the_place_of_another_is_refused_though_its_tag_is_good() {
    let volume = Volume::new();
    let store = volume.writer();
    let chunks = store.write(&noise(2 * CHUNK_SIZE)).unwrap();
    snapshot_of(&store, chunks.clone()).unwrap();
    let pack = volume.packs().into_iter().max_by_key(|pack| pack.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&pack).unwrap();
    bytes[..2 * (CHUNK_SIZE + 32)].rotate_left(CHUNK_SIZE + 32);
    fs::write(&pack, bytes).unwrap();
    let expected = format!("{} has been altered", pack.file_name().unwrap().display());
    assert!(chunks.iter().all(|chunk| cause(store.read(chunk)).contains(&expected)));
}

#[test]
fn a_writer_without_its_lock_writes_no_snapshot_and_a_reader_nothing() {
    let volume = Volume::new();
    let store = volume.writer();
    lock::remove(&volume.repository, volume.ticket.writer.as_ref().unwrap().lock).unwrap();
    assert!(cause(snapshot_of(&store, vec![])).contains("job 1 has lost its lock"));
    // A copy from before the job looks just like this, and is not the owner's store.
    assert!(cause(volume.ticket.reach()).contains("only a copy"));
    let reader = Ticket { writer: None, ..volume.ticket.clone() };
    assert!(cause(Store::open(reader.reach().unwrap(), &reader).unwrap().write(b"x")).contains("only for reading"));
    assert!(cause(Ticket { snapshot: Id::random(), ..reader }.reach()).contains("is not there"));
}

#[test]
fn two_writers_that_did_not_see_each_other_show() {
    let volume = Volume::new();
    let pin = history::Snapshot::read(&volume.repository, volume.ticket.snapshot).unwrap().pin();
    let newest = || History::read(&volume.repository, &[pin]).unwrap().newest(&[pin]).map(|newest| newest.base.id);
    let (one, other) = (volume.writer(), volume.writer());
    snapshot_of(&one, one.write(b"1").unwrap()).unwrap();
    let second = snapshot_of(&one, one.write(b"2").unwrap()).unwrap();
    assert_eq!(newest().unwrap(), second);
    snapshot_of(&other, vec![]).unwrap();
    assert!(cause(newest()).contains("does not follow from"));
}

#[test]
fn prune_tells_a_file_from_a_directory_with_the_same_bytes() {
    let volume = Volume::new();
    let store = volume.writer();
    let chunk = store.write_chunk(b"{\"nodes\":[]}\n \t\t \r\t  \r\t\n").unwrap();
    assert_eq!(chunk.id, store.root().id);
    let snapshot = snapshot_of(&store, vec![chunk]).unwrap();
    volume.prune(false);
    assert_eq!(volume.open(snapshot).read(&chunk).unwrap().len(), chunk.length as usize);
}

#[test]
fn prune_beside_a_job_leaves_what_it_wrote_during_its_last_snapshot_or_used_again() {
    let volume = Volume::locked_by_job();
    let store = volume.writer();
    let [reused, dropped, early, rewritten] = [(); 4].map(|()| noise(1000));
    for data in [&reused, &dropped, &rewritten] {
        snapshot_of(&store, store.write(data).unwrap()).unwrap();
    }
    let mut chunks = store.write(&early).unwrap();
    snapshot_of(&store, vec![]).unwrap();
    chunks.extend(store.write(&reused).unwrap());

    let prunes_lock =
        lock::add(&volume.repository, &Holder { exclusive: true, token: Id::random(), ..Holder::default() });
    // A prune that is running has read the claims already, and misses this one.
    let claims = || fs::read_dir(volume.path("claims")).unwrap().map(|claim| claim.unwrap().path());
    let seen: Vec<_> = claims().collect();
    chunks.extend(store.write(&rewritten).unwrap());
    claims().filter(|claim| !seen.contains(claim)).for_each(|claim| fs::remove_file(claim).unwrap());
    volume.prune(true);
    lock::remove(&volume.repository, prunes_lock.unwrap()).unwrap();
    // Those of `reused`, of `early`, and of the last directory.
    assert_eq!(volume.packs().len(), 3);

    chunks.extend(store.write(&dropped).unwrap());
    let snapshot = snapshot_of(&store, chunks.clone()).unwrap();
    assert_eq!(store.find_missing_data().unwrap(), None);
    assert!(contents(&volume.open(snapshot), &chunks) == [early, reused, rewritten, dropped].concat());
    assert_eq!(
        volume.history().newest(&[history::Pin { snapshot: volume.ticket.snapshot, number: 1 }]).unwrap().base.id,
        snapshot
    );
}

#[test]
fn a_lock_that_is_refreshed_stays_its_holders_and_one_that_was_removed_stays_away() {
    let volume = Volume::locked_by_job();
    let store = volume.writer();
    let (old_id, old) = lock::all(&volume.repository).unwrap().remove(0);
    store.refresh_lock().unwrap();
    let [(new_id, new)] = &lock::all(&volume.repository).unwrap()[..] else { panic!("there must be one lock") };
    assert!(*new_id != old_id && new.time > old.time && new.since == Some(old.time));
    let in_line = snapshot_of(&store, vec![]).unwrap();
    assert_eq!(store.snapshot_set_aside(), None);

    // A lock that cannot be read at present is not lost.
    let file = volume.path(&format!("locks/{new_id}"));
    let sealed = fs::read(&file).unwrap();
    fs::write(&file, "").unwrap();
    assert!(cause(snapshot_of(&store, store.write(b"late").unwrap())).contains("has been altered"));
    fs::write(&file, sealed).unwrap();

    lock::release(&volume.repository, old.token).unwrap();
    store.refresh_lock().unwrap();
    assert!(lock::all(&volume.repository).unwrap().is_empty());
    let aside = snapshot_of(&store, store.write(b"late").unwrap()).unwrap();
    assert_eq!(store.snapshot_set_aside(), Some(aside));
    assert_eq!(volume.history().newest_lasting().unwrap().base.id, in_line);
}

/// A job that writes one directory, in which it keeps one file.
struct DirectoryJob {
    store: Store,
    token: Id,
    directory: &'static str,
}

impl DirectoryJob {
    fn start(volume: &Volume, directory: &'static str) -> Self {
        let (token, name) = (Id::random(), format!("job {:.8}", Id::random()));
        let newest = volume.newest(&[]);
        let holder = Holder {
            writes: true,
            is_writing_job: true,
            directory: Some(directory.into()),
            start: Some(lock::Start { snapshot: newest.base.id, tree: newest.base.root.id }),
            name: Some(name.clone()),
            token,
            ..Holder::default()
        };
        let writer = Writer { lock: lock::add(&volume.repository, &holder).unwrap(), name };
        Self { store: Store::at(&volume.repository, newest, Some(writer)).unwrap(), token, directory }
    }

    fn save(&self, data: &[u8], retention: Retention) -> Id {
        let mut child = entry("file", Kind::File(self.store.write(data).unwrap()));
        for name in self.directory.rsplit('/') {
            child = entry(name, Kind::Directory(self.store.write_directory(&[child]).unwrap()));
        }
        self.store.save(child.tree().unwrap(), retention).unwrap()
    }
}

impl Volume {
    fn unlocked() -> Self {
        let volume = Self::new();
        lock::remove(&volume.repository, volume.ticket.writer.as_ref().unwrap().lock).unwrap();
        volume
    }

    fn check_pins(&self, pins: &[history::Pin]) -> anyhow::Result<history::Newest> {
        let pins = [pins, &[history::Pin { snapshot: self.ticket.snapshot, number: 1 }]].concat();
        History::read(&self.repository, &pins)?.newest(&pins)
    }

    fn newest(&self, pins: &[history::Pin]) -> history::Newest {
        self.check_pins(pins).unwrap()
    }

    fn pin(&self, snapshot: Id) -> history::Pin {
        history::Snapshot::read(&self.repository, snapshot).unwrap().pin()
    }

    /// What a reader finds in the file of a [`DirectoryJob`].
    fn file_in(&self, directory: &str) -> Vec<u8> {
        let store = Store::at(&self.repository, self.newest(&[]), None).unwrap();
        let mut found = entry("", Kind::Directory(store.root()));
        for name in directory.split('/').skip(1).chain(["file"]) {
            let entries = store.list(found.tree().unwrap()).unwrap();
            found = entries.into_iter().find(|entry| entry.name == name.as_bytes()).expect(directory);
        }
        let Kind::File(chunks) = found.kind else { panic!("it is no file") };
        contents(&store, &chunks)
    }

    /// Does `work` as if this snapshot were still on its way to the store.
    fn without<T>(&self, snapshot: Id, work: impl FnOnce() -> T) -> T {
        let file = self.path(&format!("snapshots/{snapshot}"));
        fs::rename(&file, self.path("hidden")).unwrap();
        let result = work();
        fs::rename(self.path("hidden"), file).unwrap();
        result
    }
}

#[test]
fn jobs_whose_snapshots_race_lose_nothing_whatever_ends_or_is_pruned() {
    let volume = Volume::unlocked();
    let mut jobs = ["/a", "/b/1", "/b/2", "/c/d/e"].map(|directory| DirectoryJob::start(&volume, directory));
    let mut expected = std::collections::BTreeMap::new();
    let mut pins = Vec::new();
    let mut seed = 1u64;
    let mut choose = |count: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % count
    };
    for _ in 0..40 {
        let first = choose(4);
        let second = (first + 1 + choose(3)) % 4;
        let mut save = |job: &DirectoryJob| {
            let retention = [Retention::UntilPruned, Retention::UntilReplaced][choose(2)];
            let data = noise(100);
            let snapshot = job.save(&data, retention);
            expected.insert(job.directory, data);
            pins.extend((retention == Retention::UntilPruned).then(|| volume.pin(snapshot)));
            snapshot
        };
        let missed = save(&jobs[first]);
        volume.without(missed, || save(&jobs[second]));
        assert!(!volume.newest(&pins).others.is_empty());

        match choose(5) {
            0 => volume.prune(true),
            1 => {
                lock::release(&volume.repository, jobs[first].token).unwrap();
                jobs[first] = DirectoryJob::start(&volume, jobs[first].directory);
                jobs[first].store.settle().unwrap();
            }
            _ => {}
        }
        for (directory, data) in &expected {
            assert!(volume.file_in(directory) == *data, "{directory} has lost its last change");
        }
        let findings = upkeep::check(&volume.repository, &volume.history().snapshots).unwrap();
        assert_eq!(findings.faults, [""; 0]);
    }
}

#[test]
fn a_store_can_neither_drop_one_of_two_racing_snapshots_nor_bring_an_old_commit_back() {
    let volume = Volume::unlocked();
    let [one, other] = ["/one", "/other"].map(|directory| DirectoryJob::start(&volume, directory));
    let commit = volume.path(&format!("snapshots/{}", one.save(b"old", Retention::UntilReplaced)));
    let old_file = fs::read(&commit).unwrap();
    let first = one.save(b"new", Retention::UntilPruned);
    let second = volume.without(first, || other.save(b"1", Retention::UntilPruned));
    let pins = [first, second].map(|snapshot| volume.pin(snapshot));
    volume.newest(&pins);
    for dropped in [first, second] {
        assert!(cause(volume.without(dropped, || volume.check_pins(&pins))).contains("rolled back"));
    }

    lock::release(&volume.repository, one.token).unwrap();
    for data in [b"2", b"3", b"4"] {
        other.save(data, Retention::UntilPruned);
    }
    volume.prune(true);
    fs::write(&commit, old_file).unwrap();
    assert_eq!(volume.file_in("/one"), b"new");
}

#[test]
fn a_job_in_a_directory_makes_no_snapshot_while_prune_runs_and_none_that_counts_without_its_lock() {
    let volume = Volume::unlocked();
    let job = DirectoryJob::start(&volume, "/own");
    let prune = Holder { exclusive: true, token: Id::random(), ..Holder::default() };
    let prunes_lock = lock::add(&volume.repository, &prune).unwrap();
    let locks_changed = || fs::metadata(volume.path("locks")).unwrap().modified().unwrap();
    std::thread::scope(|scope| {
        let saving = scope.spawn(|| job.save(b"kept", Retention::UntilPruned));
        // Each attempt adds a marker and removes it.
        let mut changes = std::collections::HashSet::new();
        while changes.len() < 4 && !saving.is_finished() {
            changes.insert(locks_changed());
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(volume.history().snapshots.len(), 1);
        lock::remove(&volume.repository, prunes_lock).unwrap();
    });

    lock::release(&volume.repository, job.token).unwrap();
    let aside = job.save(b"late", Retention::UntilPruned);
    assert_eq!(job.store.snapshot_set_aside(), Some(aside));
    assert_eq!(volume.file_in("/own"), b"kept");
}

#[tokio::test]
async fn a_node_works_through_its_owner_across_a_broken_stream() {
    let (volume, relay, data) = (Volume::new(), Relay::default(), noise(CHUNK_SIZE + 1));
    let (objects, ticket, written) = (relay.objects(), volume.ticket.clone(), data.clone());
    let node = spawn_blocking(move || {
        let store = Store::open(objects, &ticket).unwrap();
        let chunks = store.write(&written).unwrap();
        let snapshot = snapshot_of(&store, chunks.clone()).unwrap();
        assert!(contents(&store, &chunks) == written);
        (snapshot, chunks)
    });
    let (near, mut far) = tokio::io::duplex(4096);
    let (carried, _) = tokio::join!(relay.carry(near), async move { far.read_u8().await });
    assert!(carried.is_err());

    let ((near, far), carrier) = (tokio::io::duplex(1 << 16), relay.clone());
    tokio::spawn(async move { carrier.carry(near).await });
    tokio::spawn(serve(far, volume.location(), volume.repository.clone(), "job 1".into(), Access::Write));
    let (snapshot, chunks) = node.await.unwrap();
    assert!(contents(&volume.open(snapshot), &chunks) == data);
}

#[tokio::test]
async fn the_owner_lets_a_reader_only_refresh_its_lock_and_no_job_remove_that_of_another() {
    let volume = Volume::locked_by_job();
    for access in [Access::Read, Access::Write] {
        let own = Holder { name: Some("job 2".into()), token: Id::random(), ..Holder::default() };
        let old_lock = lock::add(&volume.repository, &own).unwrap();
        let (relay, (near, far)) = (Relay::default(), tokio::io::duplex(4096));
        let (objects, ticket) = (relay.objects(), volume.ticket.clone());
        tokio::spawn(async move { relay.carry(near).await });
        tokio::spawn(serve(far, volume.location(), volume.repository.clone(), "job 2".into(), access));
        let node = spawn_blocking(move || {
            let reader = Ticket { writer: None, readers_lock: Some(old_lock), ..ticket.clone() };
            Store::open(objects.clone(), &reader).unwrap().refresh_lock().unwrap();

            let repository = Repository::open(objects.clone(), &ticket.key).unwrap();
            let others_lock = ticket.writer.as_ref().unwrap().lock;
            assert!(cause(lock::remove(&repository, others_lock)).contains("its job's own lock"));
            let store = Store::open(objects, &ticket).unwrap();
            let saved = snapshot_of(&store, store.write(&noise(10)).unwrap());
            match access {
                Access::Read => assert!(cause(saved).contains("may only read")),
                Access::Write => _ = saved.unwrap(),
            }
        });
        node.await.unwrap();
        let locks = lock::all(&volume.repository).unwrap();
        let (new_lock, refreshed) = locks.iter().find(|(_, holder)| holder.token == own.token).unwrap();
        assert!(*new_lock != old_lock && refreshed.time > own.time);
    }
}
