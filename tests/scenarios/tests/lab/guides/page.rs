//! Runs the `console` blocks of a page, and holds what each command prints against what the page shows.

use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tombolo_scenarios::{IMAGE, PATIENCE, Set, repository};

/// A command begins with `$`, and goes on in lines that begin with `>`.
struct Step {
    command: String,
    shown: Vec<String>,
}

const ETCD_IMAGE: &str = "localhost/etcd:lab";

/// These change nothing, so a reader would run them again until the change before them has arrived.
const QUESTIONS: [&str; 5] = [" exec ", " status", " services", " diagnose", "curl "];

pub fn follow(set: &Set, page: &str) -> Result<()> {
    let steps = steps(&fs::read_to_string(repository(page))?);
    ensure!(!steps.is_empty(), "{page} has no command");
    for step in steps {
        let outcome = match step.is_question() {
            true => tombolo_lab::wait_for("the answer", PATIENCE, || step.run(set)),
            false => step.run(set),
        };
        outcome.with_context(|| format!("{page}: {}", step.command))?;
    }
    Ok(())
}

fn steps(page: &str) -> Vec<Step> {
    let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
    let mut steps: Vec<Step> = Vec::new();
    for line in blocks.flat_map(str::lines) {
        match (line.strip_prefix("$ "), line.strip_prefix("> "), steps.last_mut()) {
            (Some(command), ..) => steps.push(Step { command: command.into(), shown: Vec::new() }),
            (_, Some(more), Some(step)) => step.command += &format!("\n{more}"),
            (_, _, Some(step)) if !["", "..."].contains(&line) => step.shown.push(line.into()),
            _ => {}
        }
    }
    steps
}

impl Step {
    fn is_question(&self) -> bool {
        QUESTIONS.iter().any(|word| self.command.contains(word)) && !self.command.contains("--set")
    }

    fn run(&self, set: &Set) -> Result<()> {
        let script = self.command.replace("--image busybox", "--image localhost/busybox:lab");
        let path = format!("{}:{}", repository("target/dist").display(), env::var("PATH")?);
        let mut bash = set.lab.command("timeout");
        bash.args([if self.is_question() { "20" } else { "300" }, "bash"]);
        bash.args(["-eo", "pipefail", "-c", &format!("exec 2>&1\n{script}")])
            .current_dir(set.lab.dir());
        let output =
            bash.envs([("PATH", &*path), ("IMAGE", IMAGE), ("ETCD_IMAGE", ETCD_IMAGE)]).output()?;
        let printed = String::from_utf8_lossy(&output.stdout);
        let is_to_fail = self.shown.iter().any(|line| line.starts_with("The first broken hop"));
        ensure!(output.status.success() != is_to_fail, "{}:\n{printed}", output.status);
        // Whether CoreDNS has reloaded yet depends on the reader's pace.
        let is_warning = |line: &str| line.starts_with("warning:") && !line.contains("CoreDNS");
        ensure!(
            !(self.command.contains(" export ") && printed.lines().any(is_warning)),
            "the page shows no warning:\n{printed}"
        );
        let lines = Vec::from_iter(printed.lines().map(gist));
        let missing = self.shown.iter().find(|line| !lines.contains(&gist(line)));
        missing.map_or(Ok(()), |line| Err(anyhow::anyhow!("{line:?} is not in:\n{printed}")))
    }
}

/// A line without what differs between runs: the columns' widths, and every figure but a percentage.
fn gist(line: &str) -> Vec<String> {
    let word = |word: &str| match word {
        "B" | "KiB" | "MiB" => "B".into(),
        _ if word.ends_with('%') => word.into(),
        _ => word.replace(|c: char| c.is_ascii_digit() || c == '.', ""),
    };
    line.split_whitespace().map(word).collect()
}
