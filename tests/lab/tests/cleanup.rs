//! The lab leaves the machine as it found it, however its owner ends.

use std::{
    collections::BTreeSet, fs, os::unix::fs::symlink, path::PathBuf, process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{sys::signal::killpg, unistd::Pid};
use tempfile::TempDir;
use tombolo_lab::{ClusterSpec, Lab, Network, Process, Run, Signal, tools, wait_for};

const PATIENCE: Duration = Duration::from_secs(120);

#[test]
fn a_running_lab_changes_no_link_route_rule_or_sysctl_of_the_machine() -> Result<()> {
    let before = machine_state()?;
    let lab = Lab::start(&[ClusterSpec::new("east").nodes(1)])?;
    let east = lab.cluster("east");
    east.web_pod("web", 1)?;
    east.node(1).sh("ip route add blackhole 192.0.2.0/24; echo kept >/var/lib/note")?;

    east.reboot_node(1)?;
    assert_eq!(east.node(1).sh("ip route show 192.0.2.0/24; cat /var/lib/note")?, "kept\n");
    assert_eq!(east.pod("web")?.exec(&["wget", "-qO-", "127.0.0.1"])?, "east/web");
    let after = machine_state()?;
    let [before, after] = [&before, &after].map(|state| BTreeSet::from_iter(state.lines()));
    assert_eq!(&before ^ &after, BTreeSet::new());

    let traces = Traces::of(lab.dir().parent().context("the lab has no folder")?.to_owned())?;
    drop(lab);
    traces.are_gone()
}

#[test]
fn a_lab_is_removed_when_its_owner_is_killed() -> Result<()> {
    let home = Home::new()?;
    let (owner, traces) = home.start_lab()?;
    owner.signal(Signal::SIGKILL)?;
    wait_for("the lab to go", PATIENCE, || traces.are_gone())
}

#[test]
fn the_next_run_removes_a_lab_whose_janitor_was_killed_too() -> Result<()> {
    let home = Home::new()?;
    let (mut owner, traces) = home.start_lab()?;
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", owner.pid()))?;
    let janitor = children.split_whitespace().next().context("the owner has no janitor")?;
    killpg(Pid::from_raw(janitor.parse()?), Signal::SIGKILL)?;
    owner.signal(Signal::SIGKILL)?;
    owner.wait(PATIENCE)?;
    assert!(traces.are_gone().is_err());

    home.lab().arg("down").run()?;
    traces.are_gone()
}

#[test]
fn a_network_in_use_is_not_taken_for_abandoned() -> Result<()> {
    let network = Network::new()?;
    let host = network.add_host("a")?;
    drop(Network::new()?);
    host.run(&["true"]).map(drop)
}

/// A lab home with the usual tools, where no other test's run can remove anything.
struct Home(TempDir);

impl Home {
    fn new() -> Result<Self> {
        let home = tempfile::tempdir_in(tools::home())?;
        symlink(tools::home().join("tools"), home.path().join("tools"))?;
        Ok(Self(home))
    }

    fn lab(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lab"));
        command.env("TOMBOLO_LAB_HOME", self.0.path());
        command
    }

    /// Returns as soon as a node has booted, long before the lab would be kept.
    fn start_lab(&self) -> Result<(Process, Traces)> {
        let owner = Process::spawn(self.lab().args(["up", "east:1"]))?;
        let traces = wait_for("a node to boot", PATIENCE, || {
            Traces::of(
                fs::read_dir(self.0.path().join("run"))?
                    .next()
                    .context("there is no lab yet")??
                    .path(),
            )
        })?;
        Ok((owner, traces))
    }
}

/// A lab's folder, and the process, namespace and cgroups of its node `east-1`.
struct Traces(Vec<PathBuf>);

impl Traces {
    fn of(folder: PathBuf) -> Result<Self> {
        let read = |file| fs::read_to_string(folder.join("machines/east-1").join(file));
        let id = folder.file_name().unwrap_or_default().display();
        let mut paths = vec![
            PathBuf::from(format!("/proc/{}/ns/net", read("pid")?.trim())),
            PathBuf::from(format!("/run/netns/tombolo-{id}-east-1")),
        ];
        paths.extend(read("cgroups")?.lines().map(PathBuf::from));
        paths.push(folder);
        ensure!(paths.iter().all(|path| path.exists()), "not all of {paths:?} exist");
        Ok(Self(paths))
    }

    fn are_gone(&self) -> Result<()> {
        let left: Vec<_> = self.0.iter().filter(|path| path.exists()).collect();
        ensure!(left.is_empty(), "left behind: {left:?}");
        Ok(())
    }
}

fn machine_state() -> Result<String> {
    // The sysctls that are left out change by themselves.
    let script = r"
        ip -brief link; ip route show table all | sed 's/expires [0-9]*sec//'; ip rule; nft --stateless list ruleset
        sysctl -a 2>/dev/null |
            grep -vE '^(fs\.(.*-state|.*-nr|quota)|kernel\.(ns_last_pid|perf_event|pty\.nr|random)|.*conntrack_count)'";
    Command::new("sh").args(["-ec", script]).run()
}
