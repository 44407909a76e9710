//! Finding the processes of a node's containers.

use std::{collections::HashMap, fs};

use anyhow::{Context, Result, bail};

use crate::Host;

/// The id of the one running container whose pod's name has this prefix.
pub(super) fn find(node: &Host, pod_prefix: &str) -> Result<String> {
    let filter = format!(
        r#"labels."io.cri-containerd.kind"==container,labels."io.kubernetes.pod.name"~="^{pod_prefix}""#
    );
    let ids = node.run(&["ctr", "-n", "k8s.io", "containers", "list", "--quiet", &filter])?;
    let running = running(node)?;
    match ids.lines().filter(|id| running.contains_key(*id)).collect::<Vec<_>>()[..] {
        [id] => Ok(id.to_owned()),
        ref found => {
            bail!("{} runs {} containers of pods named {pod_prefix}*", node.name(), found.len())
        }
    }
}

/// The id that this machine knows a running container's main process by.
pub(super) fn pid(node: &Host, container: &str) -> Result<u32> {
    let not_running = || format!("{} does not run container {container}", node.name());
    let pid_on_node = running(node)?.remove(container).with_context(not_running)?;
    let is_main_process = |pid: &u32| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        // NSpid lists a process's ids from the outside in: here, on the node, in the container.
        let is_on_node = |line: &str| {
            line.starts_with("NSpid:") && line.split_whitespace().nth(2) == Some(&pid_on_node)
        };
        read("cgroup").contains(container) && read("status").lines().any(is_on_node)
    };
    let mut pids = fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(is_main_process).with_context(not_running)
}

/// The running containers, each with the node's id for its main process.
fn running(node: &Host) -> Result<HashMap<String, String>> {
    let table = node.run(&["ctr", "-n", "k8s.io", "tasks", "list"])?;
    let parse = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [container, pid, "RUNNING"] => Some((container.to_owned(), pid.to_owned())),
        _ => None,
    };
    Ok(table.lines().filter_map(parse).collect())
}
