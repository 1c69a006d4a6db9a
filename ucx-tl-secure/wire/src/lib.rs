//! Keys, roster, handshake and records of sectcp. Nothing here does I/O.
