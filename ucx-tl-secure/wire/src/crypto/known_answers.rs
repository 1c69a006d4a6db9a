//! Each cipher's published test vectors, which are also run at start: emulators have computed vector AES wrongly.

use super::{Aead, KeyMemoryError, NONCE};
use crate::Suite;

/// All in hex; `sealed` is the ciphertext, then the tag.
struct Vector {
    suite: Suite,
    key: &'static str,
    nonce: &'static str,
    ad: &'static str,
    plain: &'static str,
    sealed: &'static str,
}

const VECTORS: [Vector; 7] = [
    // draft-irtf-cfrg-aegis-aead, AEGIS-128X2, test vectors 1 and 2.
    Vector {
        suite: Suite::Aegis128X2,
        key: "000102030405060708090a0b0c0d0e0f",
        nonce: "101112131415161718191a1b1c1d1e1f",
        ad: "",
        plain: "",
        sealed: "63117dc57756e402819a82e13eca8379",
    },
    Vector {
        suite: Suite::Aegis128X2,
        key: "000102030405060708090a0b0c0d0e0f",
        nonce: "101112131415161718191a1b1c1d1e1f",
        ad: "0102030401020304",
        plain: "04050607040506070405060704050607040506070405060704050607040506070405060704050607\
                04050607040506070405060704050607040506070405060704050607040506070405060704050607\
                04050607040506070405060704050607040506070405060704050607040506070405060704050607",
        sealed: "5795544301997f93621b278809d6331b3bfa6f18e90db12c4aa35965b5e98c5fc6fb4e54bcb61118\
                 42c20637252eff747cb3a8f85b37de80919a589fe0f24872bc926360696739e05520647e390989e1\
                 eb5fd42f99678a0276a498f8c454761c9d6aacb647ad56be62b29c22cd4b5761b38f43d5a5ee062f\
                 1aebc200804f405cab637f2adebb6d77",
    },
    // The same draft, AEGIS-128X4, test vector 2.
    Vector {
        suite: Suite::Aegis128X4,
        key: "000102030405060708090a0b0c0d0e0f",
        nonce: "101112131415161718191a1b1c1d1e1f",
        ad: "0102030401020304",
        plain: "04050607040506070405060704050607040506070405060704050607040506070405060704050607\
                04050607040506070405060704050607040506070405060704050607040506070405060704050607\
                04050607040506070405060704050607040506070405060704050607040506070405060704050607",
        sealed: "e836118562f4479c9d35c17356a833114c21f9aa39e4dda5e5c87f4152a00fce9a7c38f832eafe8b\
                 1c12f8a7cf12a81a1ad8a9c24ba9dedfbdaa586ffea67ddc801ea97d9ab4a872f42d0e352e2713da\
                 cd609f9442c17517c5a29daf3e2a3fac4ff6b1380c4e46df7b086af6ce6bc1ed594b8dd64aed2a7e\
                 0e56ab94e2e85db80f9d54010caabfb4",
    },
    // McGrew and Viega, "The Galois/Counter Mode of Operation", test cases 13, 14 and 16.
    Vector {
        suite: Suite::Aes256Gcm,
        key: "00",
        nonce: "00",
        ad: "",
        plain: "",
        sealed: "530f8afbc74536b9a963b4f1c4cb738b",
    },
    Vector {
        suite: Suite::Aes256Gcm,
        key: "00",
        nonce: "00",
        ad: "",
        plain: "00000000000000000000000000000000",
        sealed: "cea7403d4d606b6e074ec5d3baf39d18d0d1c8a799996bf0265b98b5d48ab919",
    },
    Vector {
        suite: Suite::Aes256Gcm,
        key: "feffe9928665731c6d6a8f9467308308feffe9928665731c6d6a8f9467308308",
        nonce: "cafebabefacedbaddecaf888",
        ad: "feedfacedeadbeeffeedfacedeadbeefabaddad2",
        plain: "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
                1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39",
        sealed: "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa\
                 8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662\
                 76fc6ece0f4e1768cddf8853bb2d551b",
    },
    // RFC 8439, section 2.8.2.
    Vector {
        suite: Suite::ChaCha20Poly1305,
        key: "808182838485868788898a8b8c8d8e8f909192939495969798999a9b9c9d9e9f",
        nonce: "070000004041424344454647",
        ad: "50515253c0c1c2c3c4c5c6c7",
        plain: "4c616469657320616e642047656e746c656d656e206f662074686520636c617373206f6620273939\
                3a204966204920636f756c64206f6666657220796f75206f6e6c79206f6e652074697020666f7220\
                746865206675747572652c2073756e73637265656e20776f756c642062652069742e",
        sealed: "d31a8d34648e60db7b86afbc53ef7ec2a4aded51296e08fea9e2b5a736ee62d63dbea45e8ca96712\
                 82fafb69da92728b1a71de0a9e060b2905d6a5b67ecd3b3692ddbd7f2d778b8c9803aee328091b58\
                 fab324e4fad675945585808b4831d7bc3ff4def08e4b7a9de576d26586cec64b6116\
                 1ae10b594f09e26a7e902ecbd0600691",
    },
];

/// Whether this processor computes `suite` correctly.
pub(crate) fn self_test(suite: Suite) -> Result<bool, KeyMemoryError> {
    let mut correct = true;
    for vector in VECTORS.iter().filter(|vector| vector.suite == suite) {
        let aead = Aead::new(suite, &padded(vector.key))?;
        correct &= vector.holds_for(&aead) && wide_path_agrees(&aead);
    }
    Ok(correct)
}

impl Vector {
    fn holds_for(&self, aead: &Aead) -> bool {
        let (nonce, ad, plain) = (padded(self.nonce), bytes(self.ad), bytes(self.plain));
        let mut text = vec![0; plain.len()];
        aead.seal(&nonce, &ad, Some(&plain), &mut text).is_some_and(|tag| {
            [&text, &tag[..]].concat() == bytes(self.sealed)
                && aead.open(&nonce, &ad, None, &mut text, &tag)
                && text == plain
        })
    }
}

/// The vectors are too short to reach a cipher's widest instructions, but a long text must start as a short one does.
fn wide_path_agrees(aead: &Aead) -> bool {
    let (mut short, mut long) = ([0; 60], [0; 2048]);
    let sealed = aead.seal(&[0; NONCE], &[], None, &mut short).and(aead.seal(&[0; NONCE], &[], None, &mut long));
    sealed.is_some() && long.starts_with(&short)
}

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text).expect("the vectors are hex")
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = bytes(text);
    bytes.resize(N, 0);
    bytes.try_into().expect("just resized")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cipher_passes_its_published_vectors() {
        for suite in Suite::ALL {
            assert!(VECTORS.iter().any(|vector| vector.suite == suite));
            assert!(self_test(suite).unwrap(), "{suite}");
        }
    }

    #[test]
    fn a_cipher_that_computes_something_else_fails() {
        for vector in &VECTORS {
            assert!(!vector.holds_for(&Aead::new(vector.suite, &[1; 32]).unwrap()));
        }
    }
}
