//! A program that runs in the background.

use std::{
    fs::File,
    os::unix::{fs::FileExt, process::CommandExt},
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use crate::{command::describe, wait_for};

/// A background program. Dropping it kills the program and its children.
#[derive(Debug)]
pub struct Process {
    description: String,
    child: Child,
    status: Option<ExitStatus>,
    stdout: File,
    stderr: File,
}

impl Process {
    /// Starts a command, such as one from [`Host::command`](crate::Host::command), and records its output.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let description = describe(command);
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .process_group(0);
        let child = command.spawn().with_context(|| format!("cannot start `{description}`"))?;
        Ok(Self { description, child, status: None, stdout, stderr })
    }

    /// The program's process id or, on a node, that of the `nsenter` that waits for it.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Signals the program and its children.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        // Once the child is reaped, its id may belong to another process.
        ensure!(self.status.is_none(), "`{}` has already ended", self.description);
        Ok(killpg(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    pub fn is_running(&mut self) -> bool {
        self.status = self.child.try_wait().ok().flatten();
        self.status.is_none()
    }

    /// Waits for the program to end.
    pub fn wait(&mut self, timeout: Duration) -> Result<ExitStatus> {
        wait_for(&format!("`{}` to end", self.description), timeout, || {
            self.status = self.child.try_wait()?;
            self.status.with_context(|| format!("it has printed: {}", self.output()))
        })
    }

    /// Waits until the program has printed `text`, on either stream.
    pub fn wait_for_output(&self, text: &str, timeout: Duration) -> Result<()> {
        wait_for(&format!("`{}` to print {text:?}", self.description), timeout, || {
            let output = self.output();
            ensure!(output.contains(text), "it has printed: {output}");
            Ok(())
        })
    }

    /// Standard output so far, followed by standard error so far.
    pub fn output(&self) -> String {
        self.stdout() + &self.stderr()
    }

    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    pub fn stdout_bytes(&self) -> Result<Vec<u8>> {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.signal(Signal::SIGKILL).is_ok() {
            let _ = self.child.wait();
        }
    }
}

fn text(file: &File) -> String {
    match contents(file) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => format!("(the output cannot be read: {error})"),
    }
}

/// Reads without moving the file's offset, which the program shares.
fn contents(file: &File) -> Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().try_into()?];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}
