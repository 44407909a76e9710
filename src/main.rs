//! The command line. Each verb has a file; `run` holds the daemons' entry points.

mod broker;
mod export;
mod helm;
mod installation;
mod invite;
mod join;
mod leave;
mod revoke;
mod run;
mod scrub;
mod status;
mod target;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tombolo_api::VERSION;
use tombolo_daemon::api;

use self::target::Target;

/// Joins Kubernetes clusters into one network.
#[derive(Parser)]
#[command(version, after_help = FIRST_STEPS)]
struct Cli {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    verb: Verb,
}

const FIRST_STEPS: &str = "First steps:
  tombolo --context hub broker init
  tombolo --context hub invite east west
  tombolo --context east join east.invitation --image IMAGE
  tombolo --context west join west.invitation --image IMAGE
  tombolo --context east status";

#[derive(Subcommand)]
enum Verb {
    /// Set up the broker, where members find each other
    #[command(subcommand)]
    Broker(broker::Verb),
    /// On the broker: write an invitation for each named cluster
    Invite(invite::Args),
    /// Install Tombolo in this cluster, and join the set
    Join(join::Args),
    /// Show the clusters, gateways and tunnels
    Status,
    /// Offer a Service to every cluster of the set
    #[command(subcommand)]
    Export(export::Export),
    /// Withdraw an exported Service
    #[command(subcommand)]
    Unexport(export::Unexport),
    /// Take this cluster out of the set, clean its nodes and uninstall
    Leave(leave::Args),
    /// On the broker: end a membership and its credentials
    Revoke(revoke::Args),
    /// On a node that missed a leave, as root: remove what Tombolo made there
    Scrub(scrub::Args),
    /// Show this command's version
    Version,
    /// What the chart's pods run
    #[command(subcommand, hide = true)]
    Run(run::Role),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { target, verb } = Cli::parse();
    match perform(verb, &target).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(&format!("error: {}", api::describe(&error)));
            ExitCode::FAILURE
        }
    }
}

async fn perform(verb: Verb, target: &Target) -> Result<()> {
    match verb {
        Verb::Broker(verb) => broker::run(verb, target).await,
        Verb::Invite(args) => invite::run(args, target).await,
        Verb::Join(args) => join::run(args, target).await,
        Verb::Status => status::run(target).await,
        Verb::Export(what) => export::export(what, target).await,
        Verb::Unexport(what) => export::unexport(what, target).await,
        Verb::Leave(args) => leave::run(args, target).await,
        Verb::Revoke(args) => revoke::run(args, target).await,
        Verb::Scrub(args) => scrub::run(args).await,
        Verb::Version => terminal::print(&format!("tombolo {VERSION}\n")),
        Verb::Run(role) => run::run(role, target).await,
    }
}
