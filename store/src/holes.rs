//! The holes of sparse files. restic's format has none, so a hole is a run of chunks that hold only zeros.
//!
//! A few sizes of such chunks are known by their hashes. They are stored for restic's sake, and secmpi never reads them.

use std::io::{self, Read};
use std::sync::{LazyLock, OnceLock};

use crate::id::Id;

pub(crate) struct Zeros {
    pub length: u32,
    pub id: Id,
    compressed: OnceLock<Vec<u8>>,
}

/// The largest comes first.
pub(crate) static ZEROS: LazyLock<[Zeros; 3]> = LazyLock::new(|| {
    let zeros = |length, sha256: &str| Zeros {
        length,
        id: sha256.parse().expect("it has 64 hexadecimal digits"),
        compressed: OnceLock::new(),
    };
    [
        zeros(256 << 20, "a6d72ac7690f53be6ae46ba88506bd97302a093f7108472bd9efc3cefda06484"),
        zeros(16 << 20, "080acf35a507ac9849cfcba47dc2ad83e01b75663a516279c8b9d243b719643e"),
        zeros(1 << 20, "30e14955ebf1352266dc2ff8067e68104607e750abb9d3b36582b8af909fcb58"),
    ]
});

impl Zeros {
    pub fn compressed(&self) -> &[u8] {
        let compress = || zstd::encode_all(io::repeat(0).take(self.length.into()), 1);
        self.compressed.get_or_init(|| compress().expect("zeros can be compressed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_id_is_the_hash_of_what_is_stored() {
        for zeros in ZEROS.iter() {
            let clear = zstd::bulk::decompress(zeros.compressed(), zeros.length as usize).unwrap();
            assert_eq!((clear.len(), Id::of(&clear)), (zeros.length as usize, zeros.id));
        }
    }
}
