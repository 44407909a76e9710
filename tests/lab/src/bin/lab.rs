//! The lab, by hand.

use std::{env, os::unix::process::CommandExt, process::ExitCode};

use anyhow::{Context, Result, bail};
use tombolo_lab::{ClusterSpec, KeptLab, Lab, Network, ProxyMode};

const USAGE: &str = "\
lab up NAME[:NODES[:nftables]]...   start clusters and leave them up
lab run COMMAND...                  run a command on the workstation, which has kubectl and helm
lab exec HOST COMMAND...            run a command on a host: east-1, east-cp, east-router, wan
lab load ARCHIVE                    import an OCI archive on every node
lab down                            remove the lab, and whatever killed runs have left";

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("lab: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    let kept = || KeptLab::find().context("no lab is up: start one with `lab up east:2 west:2`");
    match arguments {
        ["up", clusters @ ..] if !clusters.is_empty() => up(clusters),
        ["run", program, rest @ ..] => Err(kept()?.command(program).args(rest).exec().into()),
        ["exec", host, program, rest @ ..] => {
            Err(kept()?.host(host)?.command(program).args(rest).exec().into())
        }
        ["load", archive] => kept()?.load_image(archive),
        ["down"] => down(),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("usage:\n{USAGE}"),
    }
}

fn up(clusters: &[&str]) -> Result<()> {
    let specs = clusters.iter().map(|text| parse_cluster(text)).collect::<Result<Vec<_>>>()?;
    let lab = Lab::start(&specs)?;
    lab.keep()?;
    println!("{}", lab.how_to_enter());
    Ok(())
}

fn down() -> Result<()> {
    while let Some(lab) = KeptLab::find() {
        lab.remove()?;
    }
    Network::remove_abandoned()
}

fn parse_cluster(text: &str) -> Result<ClusterSpec> {
    let mut parts = text.splitn(3, ':');
    let mut spec = ClusterSpec::new(parts.next().unwrap_or_default());
    if let Some(nodes) = parts.next() {
        spec = spec
            .nodes(nodes.parse().with_context(|| format!("{nodes:?} is not a number of nodes"))?);
    }
    match parts.next() {
        None | Some("iptables") => Ok(spec),
        Some("nftables") => Ok(spec.proxy(ProxyMode::Nftables)),
        Some(other) => bail!("{other:?} is not a kube-proxy mode: use iptables or nftables"),
    }
}
