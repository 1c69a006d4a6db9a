//! The old binary cpio format, which Hafnium reads its initrd in.

pub(crate) fn archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    const MAGIC: u16 = 0o070707;
    const READ_ONLY_FILE: u16 = 0o100444;
    let mut out = Vec::new();
    for (inode, (name, data)) in (1..).zip(files.iter().chain([&("TRAILER!!!", &[][..])])) {
        let (name_size, high, low) = (name.len() as u16 + 1, (data.len() >> 16) as u16, data.len() as u16);
        // The zeros are device, owner, group, special device and time: equal inputs give an equal measurement.
        let header = [MAGIC, 0, inode, READ_ONLY_FILE, 0, 0, 1, 0, 0, 0, name_size, high, low];
        out.extend(header.iter().flat_map(|word| word.to_le_bytes()));
        for field in [&[name.as_bytes(), b"\0"].concat()[..], data] {
            out.extend(field);
            out.resize(out.len().next_multiple_of(2), 0);
        }
    }
    out
}
