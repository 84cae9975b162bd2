//! The command line.

mod admin;
mod args;
mod csv;
mod daemons;
mod doctor;
mod failure;
mod fleet;
mod jobs;
mod leases;
pub mod manual;
mod output;
mod request;
mod signals;
mod sim;
mod slurm;
mod tunnels;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use args::{Cli, Command, Global, NodeCommand};
use failure::{Failure, Outcome};

use crate::client::Client;
use crate::config::ClientConfig;
use crate::wire::json;
use crate::{device, server, shim};

/// The helpers that an agent starts, which need neither the parser nor a runtime.
fn run_helper() -> Option<std::io::Result<()>> {
    let args: Vec<_> =
        std::env::args_os().skip(1).take(3).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let named = |name: &std::ffi::CStr| nix::sys::prctl::set_name(name).map_err(std::io::Error::from);
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["shim"] => Some(named(c"gpulease-shims").and_then(|()| shim::fork::server::main())),
        ["trial", task] => Some(doctor::trial::main(task)),
        ["enter", descriptor] => Some(shim::enter::main(descriptor)),
        ["detach", clients] => Some(shim::mps::main(clients)),
        ["probe-cuda"] => Some(device::fabric::main()),
        ["probe", sources] => Some(named(c"gpulease-probe").and_then(|()| device::probe::main(sources))),
        _ => None,
    }
}

pub fn main() -> ExitCode {
    if let Some(invocation) = crate::slurm::Invocation::of_process() {
        return invocation.main();
    }
    if let Some(result) = run_helper() {
        return result.map_or_else(|error| Failure::new(error).report(false), |()| ExitCode::SUCCESS);
    }
    let Cli { global, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return failure::report_usage(&error),
    };
    if let Command::Slurm(command) = &command
        && let Some(invocation) = command.invocation(&global)
    {
        return invocation.main();
    }
    if matches!(command, Command::Serve(_) | Command::Agent(_)) {
        // SAFETY: no thread has been started yet.
        unsafe { admin::join_token::erase() };
    }
    let runtime = match command {
        Command::Serve(_) => server::runtime(),
        _ => tokio::runtime::Builder::new_current_thread().enable_all().build(),
    };
    let outcome = runtime.map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(&global, command));
        // A snapshot that is being written, or a read of stdin, must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.map_or_else(|failure| failure.report(global.json), |()| ExitCode::SUCCESS)
}

async fn run(global: &Global, command: Command) -> Outcome {
    match command {
        Command::Up(args) => daemons::up::run(global, args).await,
        Command::Serve(args) => daemons::serve::run(global, args).await,
        Command::Cluster(command) => admin::cluster::run(global, command).await,
        Command::Agent(args) => daemons::agent::run(global, args).await,
        Command::Run(args) => jobs::run::run(global, args).await,
        Command::Submit(args) => jobs::submit::submit(global, args).await,
        Command::Logs { id, follow, rank, tail } => jobs::follow::logs(global, id, follow, rank, tail).await,
        Command::Wait(jobs) => jobs::submit::wait(global, &jobs).await,
        Command::Cancel { jobs, now } => jobs::control::cancel(global, &jobs, now).await,
        Command::Pause(jobs) => jobs::control::pause(global, &jobs).await,
        Command::Update(args) => jobs::change::update(global, args).await,
        Command::Requeue(args) => jobs::change::requeue(global, args).await,
        Command::Resume(args) => jobs::control::resume(global, &args).await,
        Command::Exec { id, rank, command } => jobs::run::exec(global, id, rank, command).await,
        Command::Step(args) => jobs::step::run(global, args).await,
        Command::Steps(args) => jobs::steps::run(global, args).await,
        Command::PortForward(args) => tunnels::port_forward::run(global, args).await,
        Command::Ssh(args) => tunnels::ssh::run(global, args).await,
        Command::SshConfig => tunnels::ssh::print_config(global).await,
        Command::SshProxy(args) => tunnels::ssh::proxy(global, args).await,
        Command::Checkpointed => jobs::submit::checkpointed(global),
        Command::Doctor(args) => doctor::run(global, args).await,
        Command::Gpu(command) => fleet::maintenance::gpu(global, command).await,
        Command::Health { command } => fleet::health::run(global, command).await,
        Command::Node(NodeCommand::Drain(args)) => fleet::maintenance::drain(global, args).await,
        Command::Node(NodeCommand::Resume(nodes)) => fleet::maintenance::resume(global, &nodes).await,
        Command::Node(NodeCommand::Remove { name }) => fleet::nodes::remove(global, &name).await,
        Command::Acquire(args) => leases::acquire::acquire(global, &args).await,
        Command::Renew { id, token } => leases::acquire::renew(global, id, token).await,
        Command::Release { id, token, force } => leases::acquire::release(global, id, token, force).await,
        Command::Check { id, token } => leases::acquire::check(global, id, token).await,
        Command::Hold(args) => leases::hold::run(global, args).await,
        Command::Guard(args) => leases::guard::run(args).await,
        Command::Ls(args) => jobs::list::ls(global, args).await,
        Command::Show { id } => jobs::show::show(global, id).await,
        Command::Why { id: Some(id) } => jobs::why::run(global, id).await,
        Command::Why { id: None } => fleet::why_idle::run(global).await,
        Command::Queues(format) => fleet::queues::run(global, &format).await,
        Command::Usage(args) => fleet::usage::run(global, &args).await,
        Command::Top => fleet::top::run(global).await,
        Command::Dashboard => fleet::dashboard::run(global).await,
        Command::Gpus => fleet::nodes::gpus(global).await,
        Command::Nodes => fleet::nodes::nodes(global).await,
        Command::Events { follow, after } => fleet::nodes::events(global, after, follow).await,
        Command::Status => fleet::nodes::status(global).await,
        Command::Node(NodeCommand::Import { file, dry_run }) => {
            fleet::nodes::import(global, &file, dry_run).await
        }
        Command::Policy(command) => admin::policy::run(global, command).await,
        Command::Token(command) => admin::tokens::run(global, command).await,
        Command::User(command) => admin::users::run(global, command).await,
        Command::Login(socket) => admin::login::login(global, socket).await,
        Command::LoginServer(args) => admin::login::serve(global, args).await,
        Command::Whoami => admin::tokens::who_am_i(global).await,
        Command::History(args) => jobs::history::history(global, args).await,
        Command::Audit(args) => jobs::history::audit(global, args).await,
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { dir } => manual::man(&dir),
        Command::Replay(args) => leases::replay::run(global, args).await,
        Command::Bench(args) => admin::bench::run(global, args).await,
        Command::Slurm(command) => slurm::run(global, command),
        Command::Sim(command) => sim::run(global, command),
    }
}

impl Global {
    fn client_config(&self) -> Result<ClientConfig, Failure> {
        Ok(self.config.as_ref().map_or_else(ClientConfig::find, ClientConfig::load)?)
    }

    fn connect(&self, config: &ClientConfig) -> Result<Client, Failure> {
        let receipt_file = config.memory.as_ref().map(|memory| memory.with_added_extension("receipt"));
        let client = Client::new(&ClientConfig { receipt_file, ..config.clone() })?;
        Ok(self.timeout.map_or(client.clone(), |timeout: Duration| client.with_timeout(timeout)))
    }

    fn client(&self) -> Result<Client, Failure> {
        self.connect(&self.client_config()?)
    }
}
