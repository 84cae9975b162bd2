//! The files that tell clients and coordinators how to reach and trust each other.

mod authority;
pub mod ca_keys;
mod client;
mod coordinator;
mod dashboard;
mod extras;
pub mod files;
mod join;
mod keys;
pub mod machine;
mod notify;
pub mod tls;
mod trust;

pub use authority::life_left;
pub use client::{
    ClientConfig, JOB_CONFIG_VARIABLE, SUBMITTED_CONFIG_VARIABLE, default_dir, login_file, origin_of,
};
pub use coordinator::{CoordinatorConfig, Member, Roll, Tuning, check_address, host_of};
pub use dashboard::DashboardCertificate;
pub use extras::{BackupPlan, Dashboard, Webhook};
pub use join::JoinToken;
pub use keys::Keys;
pub use notify::{ChatFormat, Mail, NotifyConfig, Security};
pub use trust::{Trust, ca_id};

use ring::rand::{SecureRandom, SystemRandom};

/// `bytes` random bytes, in hexadecimal.
pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    SystemRandom::new().fill(&mut random).expect("the system has a source of randomness");
    hex::encode(random)
}

/// By this machine's wall clock.
pub fn unix_ms() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

pub fn random_number() -> u64 {
    let random = ring::rand::generate(&SystemRandom::new()).expect("the system has a source of randomness");
    u64::from_le_bytes(random.expose())
}

/// A new bearer token.
pub fn new_secret() -> String {
    format!("gpl_{}", random_hex(32))
}

/// Runs this very program, even if its file has been replaced since.
pub fn own_program(command: &str) -> std::process::Command {
    let mut program = std::process::Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut program, "gpulease").arg(command);
    program
}

/// The path of this program's file, for other programs to run. After an upgrade, the new version is there.
pub fn own_path() -> std::io::Result<std::path::PathBuf> {
    let path = std::env::current_exe()?;
    Ok(path.to_str().and_then(|text| text.strip_suffix(" (deleted)")).map_or(path.clone(), Into::into))
}
