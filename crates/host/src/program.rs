//! Runs the firewall's programs, with no shell.

use std::{
    io::ErrorKind,
    process::{Output, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

/// Beside a very large kube-proxy rule set, a call takes a few seconds.
const TIME_LIMIT: Duration = Duration::from_secs(30);

pub async fn output(program: &str, arguments: &[&str], input: &str) -> Result<Output> {
    let run = async {
        let mut child = Command::new(program)
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            match stdin.write_all(input.as_bytes()).await {
                // It has ended early, and its own complaint says why.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                written => written?,
            }
        }
        child.wait_with_output().await
    };
    let finished = timeout(TIME_LIMIT, run).await.with_context(|| format!("{program} hangs"))?;
    finished.with_context(|| format!("cannot run {program}"))
}

/// What the program prints, if it succeeds.
pub async fn run(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let output = output(program, arguments, input).await?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} {}: {}", arguments.join(" "), complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
