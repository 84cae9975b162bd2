//! Sets up the directory of a new coordinator or agent.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use crate::cli::args::Global;
use crate::cli::failure::Failure;
use crate::config::tls::{Authority, KeyedCert};
use crate::config::{
    ClientConfig, CoordinatorConfig, JoinToken, Keys, Member, Trust, Tuning, files, new_secret,
};
use crate::raft::{DataDir, Identity};
use crate::wire::api;

/// In an agent's directory, once it has joined.
const AGENT_CONFIG: &str = "client.toml";

#[derive(clap::Args)]
pub struct Place {
    /// The coordinator's directory [default: /var/lib/gpulease/coordinator for root, else ~/.local/state/gpulease-coordinator]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// For a new coordinator: where it listens [default: its port, on all addresses]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
}

/// Where a daemon of this kind keeps its state, unless it is `given`.
pub fn dir_of(kind: &str, given: Option<&PathBuf>) -> Result<PathBuf, Failure> {
    let usual = || match nix::unistd::Uid::effective().is_root() {
        true => Some(Path::new("/var/lib/gpulease").join(kind)),
        false => crate::config::default_dir().map(|dir| dir.with_file_name(format!("gpulease-{kind}"))),
    };
    given.cloned().or_else(usual).ok_or_else(|| Failure::usage("there is no home directory; give --dir"))
}

impl Place {
    pub fn dir(&self) -> Result<PathBuf, Failure> {
        dir_of("coordinator", self.dir.as_ref())
    }

    pub fn config(
        &self,
        cluster_id: String,
        id: u64,
        address: &str,
        founder: [u8; 32],
        tuning: Tuning,
    ) -> Result<CoordinatorConfig, Failure> {
        let port = address.rsplit_once(':').and_then(|(_, port)| port.parse().ok()).unwrap_or(0);
        let ip = match address.parse::<SocketAddr>().map(|it| it.ip()) {
            Ok(ip) if ip.is_loopback() => ip,
            Ok(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let (listen, members) =
            (self.listen.unwrap_or((ip, port).into()), vec![Member { id, address: address.into() }]);
        let config = CoordinatorConfig {
            cluster_id,
            id,
            listen,
            founder,
            members,
            tuning,
            backup: None,
            dashboard: None,
            webhooks: Vec::new(),
            notify: None,
        };
        config.check().map_err(Failure::usage).map(|()| config)
    }
}

/// The config comes last, and marks the directory as complete.
pub fn settle(
    dir: &Path,
    config: &CoordinatorConfig,
    trust: &Trust,
    ca_key: &str,
    prepare: impl FnOnce(&DataDir) -> io::Result<()>,
) -> Result<(), Failure> {
    if CoordinatorConfig::exists_in(dir) {
        return Err(Failure::new(format!(
            "{} has a coordinator already; choose another --dir",
            dir.display()
        )));
    }
    files::create_dir(dir)?;
    let data = DataDir::lock(&dir.join("data"), Identity::new(&config.cluster_id, config.id))?;
    if !data.is_blank()?
        && Trust::read(&dir.join("ca.pem")).is_none_or(|found| found.issuer() != trust.issuer())
    {
        return Err(Failure::new(format!(
            "{} has another cluster's data; choose another --dir",
            dir.display()
        )));
    }
    Keys::found(dir, trust, ca_key)?;
    Keys::load(dir, config, None)?;
    prepare(&data)?;
    Ok(config.save(dir)?)
}

/// Does nothing for one that has joined, so that the same command line can start it again.
pub async fn coordinator(
    global: &Global,
    place: &Place,
    JoinToken(invited): JoinToken,
) -> Result<(), Failure> {
    let dir = place.dir()?;
    if CoordinatorConfig::exists_in(&dir) {
        return same_cluster(&dir, &CoordinatorConfig::load_certs(&dir)?.0, &invited);
    }
    let welcome = global
        .connect(&invited)?
        .join(api::JoinRequest { format: crate::model::FORMAT.into(), ..Default::default() })
        .await?;
    let api::JoinResponse { heartbeat_ms, snapshot_entries, certificate_seconds, id, .. } = welcome;
    let (founder, address) = (welcome.founder.try_into().ok(), welcome.members.get(&id));
    let (founder, address) =
        founder.zip(address).ok_or_else(|| Failure::new("the cluster's answer is not whole"))?;
    let tuning = Tuning { heartbeat_ms, snapshot_entries, certificate_seconds, ..Tuning::default() };
    let config = place.config(welcome.cluster_id, id, address, founder, tuning)?;
    // A leader of an earlier version names no CA. A later one's may be newer than the join token's.
    let trust = Trust::new(if welcome.ca.is_empty() { &invited.ca } else { &welcome.ca });
    let authority =
        Authority::load(KeyedCert { cert: trust.issuer(), key: welcome.ca_key }).map_err(Failure::new)?;
    settle(&dir, &config, &trust, &authority.own.key, |data| {
        data.prepare_to_learn().and_then(|()| CoordinatorConfig::save_roll(&dir, &welcome.members))
    })
}

fn same_cluster(dir: &Path, ca: &str, invited: &ClientConfig) -> Result<(), Failure> {
    match Trust::new(ca).lineage() == Trust::new(&invited.ca).lineage() {
        true => Ok(()),
        false => Err(Failure::new(format!(
            "{} is of another cluster than the join token; choose another --dir",
            dir.display()
        ))),
    }
}

/// The agent's config: the one that is named, or the one that it gets by joining, or else a client's.
pub async fn agent(
    global: &Global,
    dir: &Path,
    node: &str,
    token: Option<JoinToken>,
) -> Result<ClientConfig, Failure> {
    let (file, pending) = (dir.join(AGENT_CONFIG), dir.join(AGENT_CONFIG).with_extension("pending"));
    if let Some(JoinToken(invited)) = &token.as_ref().filter(|_| !file.exists()) {
        if dir.join(crate::agent::IDENTITY).exists() {
            let advice = "start it without --join, or choose another --dir";
            return Err(Failure::new(format!(
                "{} is that of an agent that has not joined; {advice}",
                dir.display()
            )));
        }
        files::create_dir(dir)?;
        // On disk first: after a crash, only the same secret can have the node's name again.
        let token = ClientConfig::load(&pending).map_or_else(|_| new_secret(), |earlier| earlier.token);
        ClientConfig { token: token.clone(), ..invited.clone() }.save(&pending)?;
        global
            .connect(invited)?
            .join(api::JoinRequest { node: Some(node.into()), secret: token, format: 0 })
            .await?;
        std::fs::rename(&pending, &file).map_err(files::at(&file))?;
    }
    let config = if file.exists() && global.config.is_none() {
        ClientConfig::load(&file)?
    } else {
        global.client_config()?
    };
    let config = ClientConfig { memory: Some(dir.join("coordinators")), ..config };
    if let Some(JoinToken(invited)) = &token {
        same_cluster(dir, &config.ca, invited)?;
        // A new join token brings back an agent that has missed a rotation.
        let offered = Trust::new(&invited.ca);
        if let Some(learned) =
            config.learned_ca_file().filter(|_| offered.revision() > config.trust().revision())
        {
            offered.save_unless_older(&learned)?;
        }
        // A cluster from an older backup has not heard of it. Only in this directory are its jobs found.
        let own =
            crate::Client::new(&config)?.with_timeout(std::time::Duration::from_secs(1)).who_am_i().await;
        if let Err(refused) = own
            && refused.refusal() == Some(crate::RefusalKind::Unauthenticated)
        {
            let call = api::JoinRequest { node: Some(node.into()), secret: config.token.clone(), format: 0 };
            // The ledger never takes a secret twice, so a token that was revoked stays so.
            let joined = global.connect(invited)?.join(call).await;
            joined.map_err(|error| refused.after_progress(&format!("joining again has failed: {error}")))?;
        }
    }
    Ok(ClientConfig { receipt_file: Some(dir.join("receipt")), ..config })
}
