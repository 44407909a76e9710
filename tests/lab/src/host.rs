//! A place to run things.

use std::{
    ffi::OsStr,
    fs::{self, File},
    net::Ipv4Addr,
    path::PathBuf,
    process::Command,
    thread,
};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

use crate::{
    Capture, Process,
    command::{Run, local},
    wait,
};

/// A network namespace, or a whole node. The handle stays valid when the node reboots.
#[derive(Clone, Debug)]
pub struct Host {
    name: String,
    namespace: String,
    address: Ipv4Addr,
    /// Where a host with processes and mounts of its own records its PID 1.
    pid_file: Option<PathBuf>,
}

impl Host {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address that the lab gave this host. A bare host has none, and answers 0.0.0.0.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// The name that `ip netns` knows this host by.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// A command that runs on this host, with the lab's programs on its `PATH` and no proxy.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let Some(pid_file) = &self.pid_file else { return self.network_command(program) };
        let Ok(pid) = fs::read_to_string(pid_file) else {
            let mut refusal = local("sh");
            refusal
                .args(["-c", r#"echo "$0 is powered off" >&2; exit 1"#, &self.name])
                .arg(program);
            return refusal;
        };
        let mut command = local("nsenter");
        command.arg(format!("--net={}", self.namespace_file().display()));
        command.args(["-t", pid.trim(), "-m", "-u", "-i", "-p"]).arg(program);
        command
    }

    /// Runs a program and returns its standard output.
    pub fn run(&self, words: &[&str]) -> Result<String> {
        self.command_from(words)?.run()
    }

    /// Runs a shell script, which stops at the first command that fails, and returns its standard output.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.run(&["sh", "-ec", script])
    }

    /// Starts a program in the background.
    pub fn spawn(&self, words: &[&str]) -> Result<Process> {
        Process::spawn(&mut self.command_from(words)?)
    }

    /// Runs `work` on a thread in this host's network namespace. Sockets and threads that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let namespace = File::open(self.namespace_file())
            .with_context(|| format!("{} is not up", self.name))?;
        thread::scope(|scope| {
            wait::join(scope.spawn(|| {
                setns(&namespace, CloneFlags::CLONE_NEWNET)
                    .with_context(|| format!("cannot enter {}", self.name))?;
                work()
            }))
        })
    }

    /// Starts recording the packets on `device` that match a tcpdump filter, which may be empty.
    pub fn capture(&self, device: &str, filter: &str) -> Result<Capture> {
        Capture::start(self, device, filter)
    }

    pub(crate) fn new(name: &str, namespace: String) -> Self {
        Self { name: name.to_owned(), namespace, address: Ipv4Addr::UNSPECIFIED, pid_file: None }
    }

    pub(crate) fn with_address(self, address: Ipv4Addr) -> Self {
        Self { address, ..self }
    }

    pub(crate) fn with_pid_file(self, pid_file: PathBuf) -> Self {
        Self { pid_file: Some(pid_file), ..self }
    }

    /// A command in this host's network namespace that sees this machine's files and processes.
    pub(crate) fn network_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = local("ip");
        command.args(["netns", "exec", &self.namespace]).arg(program);
        command
    }

    /// Runs `ip` commands, one a line.
    pub(crate) fn ip(&self, lines: &str) -> Result<()> {
        let result =
            local("ip").args(["-netns", &self.namespace, "-batch", "-"]).run_with_input(lines);
        result.map(drop).with_context(|| format!("on {}: {lines}", self.name))
    }

    pub(crate) fn namespace_file(&self) -> PathBuf {
        PathBuf::from("/run/netns").join(&self.namespace)
    }

    fn command_from(&self, words: &[&str]) -> Result<Command> {
        let (program, arguments) = words.split_first().context("the command is empty")?;
        let mut command = self.command(program);
        command.args(arguments);
        Ok(command)
    }
}
