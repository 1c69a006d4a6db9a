//! Everything that NCCL is told. Between nodes it uses its own sockets, which take the private network.

use super::needs::Needs;

/// The sandbox hides the devices of the other ways. If NCCL is told to use one of them, it stops with an error.
const SETTINGS: [(&str, &str); 3] = [
    // NVLink between nodes would carry data in clear.
    ("NCCL_MNNVL_ENABLE", "0"),
    // Sites and clouds name InfiniBand here, or their own plug-in.
    ("NCCL_NET", "Socket"),
    // A plug-in might reach an adapter by a way that the sandbox does not know.
    ("NCCL_NET_PLUGIN", "none"),
];

pub(super) fn needs() -> Needs {
    Needs { forced: SETTINGS.map(|(name, value)| (name.into(), value.into())).into(), ..Needs::default() }
}
