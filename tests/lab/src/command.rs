//! Running a command to its end.

use std::{
    ffi::OsStr,
    io::{Seek, Write},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::tools;

/// Runs a [`Command`] for its standard output. An error holds the command and all that it printed.
pub trait Run {
    fn run(&mut self) -> Result<String>;

    fn run_with_input(&mut self, input: &str) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<String> {
        let started = std::time::Instant::now();
        let output = self.output().with_context(|| format!("cannot start `{}`", describe(self)))?;
        crate::trace(started, || describe(self));
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{}` failed ({}): {}",
            describe(self),
            output.status,
            format!("{stderr}{stdout}").trim_end()
        );
        Ok(stdout)
    }

    fn run_with_input(&mut self, input: &str) -> Result<String> {
        // Unlike a pipe, a file cannot fill up while nobody reads the output.
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        self.stdin(file).run()
    }
}

/// A command on this machine that finds the lab's programs, and uses no proxy: the lab could not reach one.
pub(crate) fn local(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", tools::search_path());
    for variable in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(variable).env_remove(variable.to_uppercase());
    }
    command
}

pub(crate) fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
