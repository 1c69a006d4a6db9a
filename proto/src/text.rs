//! Numbers in messages for people.

use bytesize::ByteSize;

/// `count` with its noun, such as "1 node" or "2 nodes".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A number of bytes, such as "900 bytes", "4 MiB" or "1.6 GiB".
pub fn size(bytes: u64) -> String {
    if bytes < bytesize::KIB {
        return counted(bytes as usize, "byte");
    }
    ByteSize(bytes).display().iec().to_string().replace(".0 ", " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_written_for_people() {
        let sizes = [0, 1, 1023, 1024, 17_336, 4 << 20, 1_717_986_918, u64::MAX].map(size);
        assert_eq!(sizes, ["0 bytes", "1 byte", "1023 bytes", "1 KiB", "16.9 KiB", "4 MiB", "1.6 GiB", "16 EiB"]);
    }
}
