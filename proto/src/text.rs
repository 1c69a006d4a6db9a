//! Numbers in messages for people.

/// `count` with its noun, such as "1 node" or "2 nodes".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A number of bytes, such as "900 bytes" or "1.6 GiB".
pub fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog2() / 10;
    if power == 0 {
        return format!("{bytes} bytes");
    }
    let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
    format!("{:.1} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64)
}
