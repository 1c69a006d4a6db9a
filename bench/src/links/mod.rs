//! The links that are compared, and the user's choice among them.

mod tunnel;

use anyhow::{Result, ensure};
use secmpi_proto::fabric::SOFTWARE_PROVIDERS;
use serde::Serialize;

use self::tunnel::Vpn;
pub(crate) use self::tunnel::{ADDRESSES as TUNNEL_ADDRESSES, Tunnel};
use crate::nodes::Nodes;
use crate::options::Options;

pub(crate) const STOCK: &str = "tcp";
const TUNED: &str = "tcp-tuned";
pub(crate) const PRIVATE: &str = "private";
pub(crate) const BASELINE: &str = "baseline";
const DEFAULT: &str = "sectcp-default";
pub(crate) const GCM_SUITE: &str = "sectcp-aes-256-gcm";

const SUITES: [&str; 4] = ["aegis-128x2", "aegis-128x4", "aes-256-gcm", "chacha20-poly1305"];
const TCP_TUNING: [&str; 3] = ["UCX_RNDV_SCHEME=put_zcopy", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k"];
/// Leaves ranks what those without sectcp have: UCX tcp as it ships, on the job's private network.
const WITHOUT_SECTCP: [&str; 2] = ["UCX_SECTCP_CONNECTIONS=0", "UCX_WARN_UNUSED_ENV_VARS=n"];
const VPNS: [(&str, Vpn); 4] = [
    ("openvpn-cbc", Vpn::OpenVpn { cipher: "AES-128-CBC", options: "--auth SHA256" }),
    ("openvpn-gcm", Vpn::OpenVpn { cipher: "AES-256-GCM", options: "" }),
    (
        "openvpn-tuned",
        Vpn::OpenVpn {
            cipher: "AES-256-GCM",
            options: "--tun-mtu 60000 --mssfix 0 --sndbuf 8388608 --rcvbuf 8388608 --txqueuelen 1000 --fast-io",
        },
    ),
    ("wireguard", Vpn::WireGuard),
];

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Plaintext,
    /// Open MPI's own TCP, without UCX.
    Btl,
    Sectcp {
        /// `None` leaves the choice to `secmpi run`.
        suite: Option<&'static str>,
    },
    Private,
    /// The default suite of another installation.
    Baseline,
    /// The default suite, through the carriers of `secmpi run --fabric`.
    Fabric {
        provider: &'static str,
    },
    /// Stock UCX on the fabric of that provider.
    PlainFabric {
        provider: &'static str,
    },
    /// Stock UCX tcp inside a tunnel.
    Tunnel(Vpn),
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Family {
    Plaintext,
    Sectcp,
    Private,
    Vpn,
}

pub(crate) struct Link {
    pub name: String,
    pub transport: Transport,
    /// `NAME=VALUE`, for the ranks' environment.
    pub settings: Vec<String>,
    /// Whether the user asked for it, so that its absence is a failure.
    pub required: bool,
    /// Whether the targets are about this link. One link of sectcp is: the default suite, if it takes part.
    pub is_judged: bool,
    pub runs_osu: bool,
    pub runs_apps: bool,
}

impl Link {
    fn new(name: &str, transport: Transport, settings: Vec<String>) -> Self {
        Self {
            name: name.into(),
            transport,
            settings,
            required: false,
            is_judged: false,
            runs_osu: false,
            runs_apps: false,
        }
    }

    pub(crate) fn family(&self) -> Family {
        match self.transport {
            Transport::Plaintext | Transport::Btl | Transport::PlainFabric { .. } => Family::Plaintext,
            Transport::Sectcp { .. } | Transport::Baseline | Transport::Fabric { .. } => Family::Sectcp,
            Transport::Private => Family::Private,
            Transport::Tunnel(_) => Family::Vpn,
        }
    }

    pub(crate) fn is_tunnel(&self) -> bool {
        self.family() == Family::Vpn
    }

    fn fabric(&self) -> Option<&str> {
        match self.transport {
            Transport::Fabric { provider } | Transport::PlainFabric { provider } => Some(provider),
            _ => None,
        }
    }

    /// Whether its data goes through an adapter, past the kernel's network devices and their counters.
    pub(crate) fn uses_adapter(&self) -> bool {
        self.fabric().is_some_and(|provider| !SOFTWARE_PROVIDERS.contains(&provider))
    }

    /// Whether `secmpi run` starts its jobs.
    pub(crate) fn is_secmpi(&self) -> bool {
        matches!(self.family(), Family::Sectcp | Family::Private)
    }

    /// Whether programs with sockets of their own run on it. The other links differ only in how MPI sends.
    pub(crate) fn carries_sockets(&self) -> bool {
        self.name == STOCK || matches!(self.family(), Family::Private | Family::Vpn)
    }

    /// Whether it is compared with plaintext closely: the judged link, and those that the user has added.
    pub(crate) fn needs_precision(&self) -> bool {
        self.is_judged
            || matches!(
                self.transport,
                Transport::Baseline | Transport::Sectcp { suite: None } | Transport::Fabric { .. }
            )
    }

    pub(crate) fn first_address<'a>(&self, nodes: &'a Nodes) -> &'a str {
        if self.is_tunnel() { TUNNEL_ADDRESSES[0] } else { &nodes.addresses[0] }
    }

    pub(crate) fn devices(&self, nodes: &Nodes) -> [String; 2] {
        if self.is_tunnel() { tunnel::DEVICES.map(String::from) } else { nodes.devices.clone() }
    }

    /// Brings up the link's tunnel, if it has one. It lives for one turn, so that no other link can route through it.
    pub(crate) fn open(&self, nodes: &Nodes) -> Result<Option<Tunnel>> {
        match self.transport {
            Transport::Tunnel(vpn) => Tunnel::open(vpn, nodes).map(Some),
            _ => Ok(None),
        }
    }

    fn is_called(&self, word: &str) -> bool {
        match word {
            "plaintext" => self.family() == Family::Plaintext,
            "sectcp" => self.family() == Family::Sectcp,
            "vpn" => self.is_tunnel(),
            "openvpn" => matches!(self.transport, Transport::Tunnel(Vpn::OpenVpn { .. })),
            _ => self.name == word,
        }
    }
}

fn catalogue(options: &Options) -> Vec<Link> {
    let mut links = vec![
        Link::new(STOCK, Transport::Plaintext, Vec::new()),
        Link::new(TUNED, Transport::Plaintext, TCP_TUNING.map(String::from).to_vec()),
        Link::new("btl-tcp", Transport::Btl, Vec::new()),
    ];
    let sectcp = |name: &str, suite, settings| Link::new(name, Transport::Sectcp { suite }, settings);
    links.push(sectcp(DEFAULT, None, Vec::new()));
    links.extend(SUITES.map(|suite| sectcp(&format!("sectcp-{suite}"), Some(suite), Vec::new())));
    links.extend(options.variant.iter().map(|variant| sectcp(&variant.name, None, variant.settings.clone())));
    links.extend(options.baseline.as_ref().map(|_| Link::new(BASELINE, Transport::Baseline, Vec::new())));
    if let Some(provider) = &options.fabric {
        let provider = provider.clone().leak();
        links.push(Link::new("ucx-fabric", Transport::PlainFabric { provider }, Vec::new()));
        links.push(Link::new("sectcp-fabric", Transport::Fabric { provider }, Vec::new()));
    }
    links.push(Link::new(PRIVATE, Transport::Private, WITHOUT_SECTCP.map(String::from).to_vec()));
    links.extend(VPNS.map(|(name, vpn)| Link::new(name, Transport::Tunnel(vpn), Vec::new())));
    links
}

fn check_names(flag: &str, words: &[String], links: &[Link]) -> Result<()> {
    for word in words {
        let names = || links.iter().map(|link| link.name.as_str()).collect::<Vec<_>>().join(", ");
        ensure!(links.iter().any(|link| link.is_called(word)), "{flag} names `{word}`: choose from {}", names());
    }
    Ok(())
}

pub(crate) fn select(options: &Options) -> Result<Vec<Link>> {
    let variants = |link: &Link| options.variant.iter().filter(|variant| variant.name == link.name).count();
    let among = |link: &Link, words: &[String]| words.iter().any(|word| link.is_called(word));
    ensure!(
        options.fabric.as_deref() != Some("auto"),
        "--fabric needs the name of a provider: `secmpi doctor` lists them"
    );
    let mut links = catalogue(options);
    check_names("--links", &options.links, &links)?;
    for link in &mut links {
        ensure!(variants(link) < 2, "two variants are called {}: rename one", link.name);
        link.required =
            among(link, &options.links) || variants(link) == 1 || link.name == BASELINE || link.fabric().is_some();
    }
    let wants_all = options.links.is_empty() && options.fabric.is_none();
    links.retain(|link| link.required || wants_all);
    if let Some(link) = links.iter_mut().find(|link| matches!(link.transport, Transport::Sectcp { .. })) {
        link.is_judged = true;
    }
    for link in &mut links {
        if options.app_links.is_empty() {
            link.runs_apps = link.name == STOCK || link.is_judged || variants(link) == 1 || link.fabric().is_some();
            link.runs_osu = link.runs_apps || link.family() == Family::Plaintext;
        } else {
            link.runs_apps = among(link, &options.app_links);
            link.runs_osu = link.runs_apps;
        }
    }
    check_names("--app-links", &options.app_links, &links)?;
    links.iter_mut().for_each(|link| link.required |= among(link, &options.app_links));
    Ok(links)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn chosen(args: &str) -> Result<Vec<Link>> {
        select(&Options::try_parse_from(["bench"].into_iter().chain(args.split_whitespace()))?)
    }

    #[test]
    fn groups_and_variants_select_links() {
        let links = chosen("--links tcp,openvpn --variant two:UCX_SECTCP_A=1,2,UCX_B=x").unwrap();
        let names: Vec<_> = links.iter().map(|link| link.name.as_str()).collect();
        assert_eq!(names, ["tcp", "sectcp+two", "openvpn-cbc", "openvpn-gcm", "openvpn-tuned"]);
        assert_eq!(links[1].settings, ["UCX_SECTCP_A=1,2", "UCX_B=x"]);
        assert_eq!(links.iter().filter(|link| link.runs_apps).count(), 2);
    }

    #[test]
    fn a_link_named_for_the_applications_may_not_be_left_out() {
        let required = |args| chosen(args).unwrap().iter().any(|link| link.name == "wireguard" && link.required);
        assert!(required("--app-links wireguard") && !required(""));
    }

    #[test]
    fn bad_choices_are_refused() {
        for (args, message) in [
            ("--links ipsec", "choose from tcp, tcp-tuned"),
            ("--links tcp --app-links wireguard", "--app-links names `wireguard`"),
            ("--variant a:LD_PRELOAD=x", "give NAME:UCX_SETTING"),
            ("--variant a:UCX_A", "give NAME:UCX_SETTING"),
            ("--variant a:UCX_A=1 --variant a:UCX_A=2", "two variants"),
        ] {
            let error = chosen(args).err().unwrap().to_string();
            assert!(error.contains(message), "{args}: {error}");
        }
    }
}
