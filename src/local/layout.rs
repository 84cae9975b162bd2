//! The directory of a local cluster.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::Port;
use crate::config::files::{self, at};
use crate::config::tls::Authority;
use crate::config::{ClientConfig, CoordinatorConfig, Member, Tuning, new_secret, random_hex};
use crate::raft::{DataDir, Identity};
use crate::wire::hash_secret;

const DEFAULT_PORT: u16 = 7700;
const DEFAULT_COORDINATORS: usize = 3;
/// The first admin's token. It is written last, and marks the cluster as complete.
const TOKEN: &str = "admin.token";
/// Present while a cluster is being made, so that what a crash leaves can be told from a user's files.
const CREATING: &str = "creating";

pub fn coordinator_dir(dir: &Path, id: u64) -> PathBuf {
    dir.join(format!("coordinator-{id}"))
}

fn members(ports: &[u16]) -> Vec<Member> {
    (1..).zip(ports).map(|(id, &port)| Member { id, address: Port::address(port).to_string() }).collect()
}

/// Makes a new cluster in `dir`, with one coordinator on each port, and returns its admin's config.
pub fn create(dir: &Path, ports: &[u16]) -> io::Result<ClientConfig> {
    files::create_dir(dir)?;
    let (cluster_id, token) = (random_hex(8), new_secret());
    let authority = Authority::generate(&cluster_id).map_err(io::Error::other)?;
    files::write(&dir.join("ca.pem"), &authority.own.cert)?;
    files::write(&dir.join("ca-key.pem"), &authority.own.key)?;
    for (id, &port) in (1..).zip(ports) {
        let home = coordinator_dir(dir, id);
        files::create_dir(&home)?;
        let own = authority.coordinator(id).map_err(io::Error::other)?;
        CoordinatorConfig::save_certs(&home, &authority.own.cert, &own)?;
        DataDir::lock(&home.join("data"), Identity::new(&cluster_id, id))?.found()?;
        let (cluster_id, listen, founder) = (cluster_id.clone(), Port::address(port), hash_secret(&token).0);
        CoordinatorConfig {
            cluster_id,
            id,
            listen,
            founder,
            members: members(ports),
            tuning: Tuning::default(),
            backup: None,
            dashboard: None,
            webhooks: Vec::new(),
            notify: None,
        }
        .save(&home)?;
    }
    files::write(&dir.join(TOKEN), &token)?;
    let endpoints = members(ports).into_iter().map(|member| member.address).collect();
    Ok(ClientConfig::new(endpoints, token, authority.own.cert))
}

/// A local cluster that this process has locked, with its ports reserved.
pub struct Site {
    pub dir: PathBuf,
    pub admin: ClientConfig,
    pub is_new: bool,
    _ports: Vec<Port>,
    _lock: File,
}

fn reserve(numbers: impl IntoIterator<Item = u16>) -> io::Result<Vec<Port>> {
    let taken = |number, error: io::Error| {
        io::Error::other(format!(
            "port {number} cannot be used: {error}; choose another with --port, or --port 0"
        ))
    };
    numbers.into_iter().map(|number| Port::reserve(number).map_err(|error| taken(number, error))).collect()
}

fn reserve_from(first: u16, count: usize) -> io::Result<Vec<Port>> {
    let numbers = (0..count as u16).map(|at| if first == 0 { Some(0) } else { first.checked_add(at) });
    let too_high = || usage(format!("--port {first} leaves no room for {count} coordinators"));
    reserve(numbers.collect::<Option<Vec<_>>>().ok_or_else(too_high)?)
}

fn usage(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}

impl Site {
    /// Resumes the cluster in `dir`, or makes one. What is not given stays as it was.
    pub fn open(dir: &Path, coordinators: Option<usize>, port: Option<u16>) -> io::Result<Site> {
        if !dir.exists() {
            files::create_dir(dir)?;
        }
        let (dir, lock) = (std::path::absolute(dir)?, files::lock(dir)?);
        let is_new = !dir.join(TOKEN).exists();
        let (admin, ports) = match is_new {
            true => found(&dir, coordinators.unwrap_or(DEFAULT_COORDINATORS), port.unwrap_or(DEFAULT_PORT))?,
            false => resume(&dir, coordinators, port)?,
        };
        let _absent = fs::remove_file(dir.join(CREATING));
        Ok(Site { dir, admin, is_new, _ports: ports, _lock: lock })
    }

    pub fn coordinators(&self) -> u64 {
        self.admin.endpoints.len() as u64
    }

    pub fn client_file(&self) -> PathBuf {
        self.dir.join("client.toml")
    }
}

fn found(dir: &Path, count: usize, port: u16) -> io::Result<(ClientConfig, Vec<Port>)> {
    let homes = (1..=5).map(|id| coordinator_dir(dir, id));
    if dir.join(CREATING).exists() {
        homes
            .filter(|home| home.exists())
            .try_for_each(|home| fs::remove_dir_all(&home).map_err(at(&home)))?;
    } else if let Some(ours) = homes
        .chain(["client.toml", "ca.pem", "ca-key.pem"].map(|name| dir.join(name)))
        .find(|path| path.exists())
    {
        return Err(io::Error::other(format!(
            "{} exists, but {} does not; put that back, or choose another --dir",
            ours.display(),
            dir.join(TOKEN).display()
        )));
    }
    let ports = reserve_from(port, count)?;
    files::write(&dir.join(CREATING), "")?;
    Ok((create(dir, &ports.iter().map(Port::number).collect::<Vec<_>>())?, ports))
}

fn resume(dir: &Path, count: Option<usize>, port: Option<u16>) -> io::Result<(ClientConfig, Vec<Port>)> {
    let load = |id| CoordinatorConfig::load(&coordinator_dir(dir, id)).map_err(io::Error::other);
    let configs = load(1)?.members.iter().map(|member| load(member.id)).collect::<io::Result<Vec<_>>>()?;
    if count.is_some_and(|count| count != configs.len()) {
        let (dir, has) = (dir.display(), configs.len());
        return Err(usage(format!(
            "{dir} holds a cluster of {has}; drop --coordinators, or choose another --dir"
        )));
    }
    let before: Vec<_> = configs.iter().map(|config| config.listen.port()).collect();
    let ports = match (port, reserve(before.clone())) {
        // The old ports are kept if they are free, since users' configs name them.
        (None | Some(0), Ok(ports)) => ports,
        (None, Err(error)) => return Err(error),
        (Some(first), _) => reserve_from(first, configs.len())?,
    };
    let numbers: Vec<_> = ports.iter().map(Port::number).collect();
    for (config, &number) in configs.into_iter().zip(&numbers).filter(|_| numbers != before) {
        let home = coordinator_dir(dir, config.id);
        CoordinatorConfig { listen: Port::address(number), members: members(&numbers), ..config }
            .save(&home)?;
    }
    let read = |name| fs::read_to_string(dir.join(name)).map_err(at(&dir.join(name)));
    let endpoints = members(&numbers).into_iter().map(|member| member.address).collect();
    Ok((ClientConfig::new(endpoints, read(TOKEN)?.trim().into(), read("ca.pem")?), ports))
}
