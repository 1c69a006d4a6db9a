//! A node's writes: which are answered early, which wait for a snapshot, and which are taken back.

use std::time::Instant;

use fuser::{Errno, LockOwner};

use super::link::{Link, Pause, Write, WriteReply};
use super::write_call::{MIN_CUT_PIECE, Piece, WriteCall};
use crate::messages::{Handle, PIECE, Reply, Request, ToServer};

/// The most bytes of writes that were answered early and that the server has not confirmed.
const MAX_BEHIND: usize = 8 << 20;
/// What a write costs beyond its bytes.
const OVERHEAD: usize = 256;
/// A new file is closed without waiting for the server only if no more than this was written to it.
const MAX_PROMISED: usize = 64 << 10;

impl Link {
    /// Takes a piece of a program's `write`, and holds it back if it begins a new call during a pause.
    pub fn write(&mut self, mut write: Write) {
        let WriteReply { handle, thread, .. } = write.reply;
        let length = write.data.len();
        // A kill can cut a piece short, so that it looks like the last. And processes may share a handle.
        let killed = self.abandon_if_killed(handle, |writer, _| (writer != thread || length < PIECE).then_some(writer));
        if killed == Some(thread) {
            self.write_calls.remove(&handle);
            return write.reply.kernel.error(Errno::EINTR);
        }

        let earlier = self.write_calls.remove(&handle);
        let needs_count = length >= MIN_CUT_PIECE || (earlier.is_some() && self.pause.is_some());
        let finished_calls = if needs_count { self.threads.finished_writes(thread) } else { None };
        let piece = Piece { thread, finished_calls, offset: write.offset, length };
        let earlier = earlier.filter(|call| call.is_continued_by(&piece));
        if earlier.is_none()
            && let Some(pause) = &mut self.pause
        {
            return pause.held.push(write);
        }

        // Only the last piece of a synchronous write needs a commit, which then has all of the write.
        if write.is_synchronous && length == PIECE {
            let more_follows = self.threads.length_of_write(thread).is_some_and(|total| total % PIECE as u64 != 0);
            write.is_synchronous = !more_follows;
        }
        // A synchronous piece waits for a commit, so that commit cannot wait for the rest of its call.
        if !write.is_synchronous {
            self.write_calls.extend(WriteCall::after(earlier, piece).map(|call| (handle, call)));
        }
        if let Some(opened) = self.handles.get_mut(&handle) {
            opened.long_writer = (length == PIECE).then_some((thread, write.process));
        }
        self.send_write(write);
    }

    fn send_write(&mut self, Write { offset, data, appends, is_synchronous, reply, .. }: Write) {
        let WriteReply { handle, thread, .. } = reply;
        let Some(opened) = self.handles.get_mut(&handle) else { return self.answer_write(reply, Err(Errno::EBADF)) };
        if let Some(error) = opened.error {
            return self.answer_write(reply, Err(error));
        }
        let ino = opened.ino;
        let cost = data.len() + OVERHEAD;
        opened.private.take_if(|private| {
            private.written += data.len();
            private.written > MAX_PROMISED
        });
        let is_promised = opened.private.is_some();
        let request = Request::Write { handle, offset: (!appends).then_some(offset), data: data.into(), is_promised };

        let is_alone = self.files.get(&ino).is_some_and(|file| file.is_alone);
        if is_synchronous || !is_alone {
            self.call_for(thread, request, move |link, answer| {
                if is_synchronous && answer.is_ok() {
                    link.call_for(thread, Request::Sync(ino), move |link, answer| {
                        // An earlier piece of this write may have been answered early, and have failed.
                        link.answer_write(reply, answer.and(link.error_of(handle)))
                    });
                } else {
                    link.answer_write(reply, answer.map(drop));
                }
            });
            return;
        }

        opened.unconfirmed += 1;
        self.bytes_behind += cost;
        self.throttled.push(reply);
        self.answer_throttled();
        let confirm = move |link: &mut Self, answer: Result<Reply, Errno>| {
            if let Some(opened) = link.handles.get_mut(&handle) {
                opened.unconfirmed -= 1;
                opened.error = opened.error.or(answer.err());
            }
            link.bytes_behind -= cost;
            link.answer_throttled();
        };
        if is_promised {
            self.call_soon(request, confirm);
        } else {
            self.call(request, confirm);
        }
    }

    fn answer_throttled(&mut self) {
        if self.bytes_behind <= MAX_BEHIND {
            for reply in std::mem::take(&mut self.throttled) {
                self.answer_write(reply, Ok(()));
            }
        }
    }

    fn answer_write(&mut self, reply: WriteReply, outcome: Result<(), Errno>) {
        if let Some(call) = self.write_calls.get_mut(&reply.handle) {
            call.answered = Some(Instant::now());
        }
        match outcome {
            Ok(()) => reply.kernel.written(reply.length),
            Err(error) => reply.kernel.error(error),
        }
    }

    /// Has the handle's unfinished write taken back if its writer was killed, and then returns that thread.
    ///
    /// `witness` gets the writing thread and its process, and names a thread that would die with them.
    pub fn abandon_if_killed(
        &mut self,
        handle: Handle,
        witness: impl FnOnce(u32, Option<LockOwner>) -> Option<u32>,
    ) -> Option<u32> {
        let opened = self.handles.get_mut(&handle)?;
        let (thread, process) = opened.long_writer?;
        if !self.threads.is_being_killed(witness(thread, process)?) {
            return None;
        }
        opened.long_writer = None;
        self.call(Request::Abandon(handle), |_, _| {});
        Some(thread)
    }

    pub fn begin_pause(&mut self, number: u64) {
        self.pause = Some(Pause { unconfirmed: Some(number), held: Vec::new() });
        self.confirm_pause();
    }

    pub fn owes_confirmation(&self) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.unconfirmed.is_some())
    }

    /// Confirms the pause to the server if every write that had begun is over.
    pub fn confirm_pause(&mut self) {
        if !self.owes_confirmation() {
            return;
        }
        self.write_calls.retain(|_, call| !call.is_over(self.threads.finished_writes(call.thread())));
        if !self.write_calls.is_empty() {
            return;
        }
        let long_writes = self.handles.iter().filter(|(_, opened)| opened.long_writer.is_some());
        for handle in long_writes.map(|(handle, _)| *handle).collect::<Vec<_>>() {
            self.abandon_if_killed(handle, |writer, _| Some(writer));
        }
        if let Some(number) = self.pause.as_mut().and_then(|pause| pause.unconfirmed.take()) {
            self.tell(&ToServer::Paused(number));
        }
    }

    pub fn end_pause(&mut self) {
        for write in self.pause.take().into_iter().flat_map(|pause| pause.held) {
            self.write(write);
        }
    }

    /// Answers the writes whose threads are being killed, which cannot die until then.
    pub fn release_killed_writers(&mut self) {
        let is_killed = |reply: &WriteReply| self.threads.is_being_killed(reply.thread);
        let held = self.pause.iter_mut().flat_map(|pause| pause.held.extract_if(.., |write| is_killed(&write.reply)));
        for write in held {
            write.reply.kernel.error(Errno::EINTR);
        }
        for reply in self.throttled.extract_if(.., |reply| is_killed(reply)).collect::<Vec<_>>() {
            self.answer_write(reply, Ok(()));
        }
    }
}
