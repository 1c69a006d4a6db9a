//! Answering the kernel's questions about names and attributes, from the cache where it can.

use fuser::{Owner, ReplyAttr, ReplyEntry};

use super::link::Link;
use super::replies::{GENERATION, absent, expect_reply, file_attr};
use crate::messages::{Attributes, Ino, Place, Reply, Request};

impl Link {
    pub fn look_up(&mut self, place: Place, thread: u32, owner: Owner, reply: ReplyEntry) {
        let cached = match self.cache.target(&place) {
            Some(Some((ino, _))) => self.cache.attributes(ino).map(Some),
            Some(None) => Some(None),
            None => None,
        };
        if let Some(found) = cached {
            return self.answer_lookup(place, found, owner, reply);
        }
        let request = Request::Lookup { place: place.clone(), wants_neighbours: self.cache.lacks_neighbours(&place) };
        self.call_for(thread, request, move |link, answer| {
            expect_reply!(answer, reply, Reply::Found(found, listing) => {
                link.cache.learn_listing(&listing);
                link.cache.learn_name(&place, found.map(|found| (found.ino, found.kind)));
                link.answer_lookup(place, found, owner, reply);
            })
        });
    }

    fn answer_lookup(&mut self, place: Place, found: Option<Attributes>, owner: Owner, reply: ReplyEntry) {
        let name_ttl = self.kernel_cache.tell_name(&place, found.is_none(), self.cache.lease(place.parent));
        let attributes = found.unwrap_or_else(absent);
        let attributes_ttl = self.kernel_cache.tell_attributes_with_name(&attributes);
        self.cache.note_place(attributes.ino, place);
        reply.entry_with_ttls(&attributes_ttl, &name_ttl, &file_attr(&attributes, owner), GENERATION);
    }

    pub fn get_attributes(&mut self, ino: Ino, owner: Owner, reply: ReplyAttr) {
        if let Some(attributes) = self.cache.attributes(ino) {
            return self.answer_attributes(&attributes, owner, reply);
        }
        self.call(Request::Attributes(ino), move |link, answer| {
            expect_reply!(answer, reply, Reply::Attributes(found) => {
                // The cache is ahead of the answer if files were made early meanwhile.
                let attributes = link.cache.attributes(ino).unwrap_or(found);
                link.answer_attributes(&attributes, owner, reply);
            })
        });
    }

    fn answer_attributes(&mut self, attributes: &Attributes, owner: Owner, reply: ReplyAttr) {
        reply.attr(&self.kernel_cache.tell_attributes(attributes), &file_attr(attributes, owner));
    }
}
