//! `tombolo invite`: a file for each cluster that is to join.

mod address;
mod grant;
mod turn;

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::{Client, ResourceExt};
use tempfile::NamedTempFile;
use tombolo_api::{
    Range,
    broker::Membership,
    invitation::{self, InvalidInvitation, Invitation, Token},
    names, text,
};
use tombolo_controller::broker::Credential;

use self::{address::Address, turn::Turns};
use crate::{
    cluster::{
        membership,
        target::Target,
        topology::{self, Edit, Label},
    },
    commands::broker::{self, Broker},
    ui::{
        new_file,
        terminal::{self, Consent, say},
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The clusters' names in the set
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Where to write it, or - for standard output [default: NAME.invitation]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// How long the invitation can be used
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = terminal::duration)]
    expires: Duration,
    /// The URL at which these clusters reach the broker [default: the broker's own setting]
    #[arg(long, value_parser = broker::parse_url)]
    url: Option<String>,
    /// Where the member's pods appear to clusters that use the same range. Can be repeated. For a
    /// member that has joined, it adds a block [default: a /16 of the broker's pool]
    #[arg(long = "alias", value_name = "RANGE", value_delimiter = ',')]
    aliases: Vec<Range>,
    /// A label by which selectors choose the member, like env=dev. Can be repeated. Only `tombolo label` changes it later
    #[arg(long = "label", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = topology::parse_label)]
    labels: Vec<Label>,
    /// The members that it admits as peers: names, or labels like env=shared. Only `tombolo label` changes it later [default: all]
    #[arg(long, value_name = "SELECTOR", value_parser = topology::parse_selector)]
    peers: Option<String>,
    /// End the member's credentials, and let whichever cluster has the new file take its name
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    consent: Consent,
}

/// An invitation still to be written. Its file is opened before the broker is changed.
struct Pending<'a> {
    member: &'a str,
    file: Option<(NamedTempFile, PathBuf)>,
}

/// The API server grants no shorter token.
const SHORTEST_LIFE: Duration = Duration::from_secs(600);

pub async fn run(args: Args, target: &Target) -> Result<()> {
    let members: BTreeSet<&str> = args.names.iter().map(String::as_str).collect();
    members.iter().try_for_each(|member| names::check_member_name(member))?;
    ensure!(
        args.file.is_none() || members.len() == 1,
        "--file holds one invitation: leave it out, or name one cluster"
    );
    ensure!(
        args.aliases.is_empty() || members.len() == 1,
        "an alias belongs to one cluster: name one"
    );
    ensure!(args.expires >= SHORTEST_LIFE, "--expires must be 10m or more");
    let client = target.connect().await?;
    let broker = Broker::find(&client).await?;
    let (known, _) = membership::list(&client).await?;
    let turns = Turns::of(&known);
    let address = Address::find(&client, target, args.url.as_ref().or(broker.url.as_ref())).await?;

    let edit = Edit { labels: &args.labels, selector: args.peers.as_deref() };
    let [_, after] = edit.preview(&known, &Vec::from_iter(members.iter().copied()))?;
    let (mut pending, mut adds_block) = (Vec::new(), false);
    for &member in &members {
        grant::check_namespace(&client, member).await?;
        ensure!(
            !membership::is_declared(&client, member).await?,
            "{member} is declared in the broker chart's values: change it there. Raising its generation gives it new credentials"
        );
        known
            .iter()
            .filter(|it| it.name_any() == member)
            .try_for_each(|it| keep_labels(&edit, it))?;
        if !args.aliases.is_empty() {
            membership::check_aliases(&client, member, &args.aliases, broker.pools).await?;
            // Addresses in use change only when the user says --replace.
            adds_block = !args.replace && grant::has_joined(&client, member).await?;
        }
        if !adds_block {
            pending.extend(prepare(member, &args, &client, &broker, &address).await?);
        }
    }
    for &member in &members {
        let own =
            membership::find_or_create(&client, member, &args.aliases, &edit, broker.pools).await?;
        // Another command may have made it meanwhile.
        keep_labels(&edit, &own)?;
        if !args.aliases.is_empty() {
            let blocks = membership::pin(&client, own, &args.aliases, adds_block).await?;
            say(&format!("{member}'s alias blocks are {}.", text::list(blocks)));
        }
    }
    for (at, pending) in pending.into_iter().enumerate() {
        let member = pending.member;
        turns.take(&client, member).await?;
        let written = write(pending, &client, (&broker, &address), args.expires, at == 0).await;
        let ended = turn::end(&client, member, written.as_ref().ok().copied()).await;
        written.and(ended)?;
    }
    let doubts = BTreeSet::from_iter(members.iter().flat_map(|it| edit.doubts(it, &after)));
    doubts.iter().for_each(|doubt| say(&format!("warning: {doubt}")));
    Ok(())
}

/// Labels decide who peers and who gets an export, so they never change in passing.
fn keep_labels(edit: &Edit, membership: &Membership) -> Result<()> {
    ensure!(
        !edit.changes(membership),
        "{0} was invited with other labels or peers: change them with `tombolo label {0}`",
        membership.name_any()
    );
    Ok(())
}

/// Returns when the invitation expires.
async fn write(
    Pending { member, file }: Pending<'_>,
    client: &Client,
    (broker, address): (&Broker, &Address),
    life: Duration,
    is_first: bool,
) -> Result<Timestamp> {
    let namespace = names::member_namespace(member);
    if !grant::is_spent(client, &namespace).await? {
        say(&format!("note: {member}'s earlier invitation no longer works"));
    }
    let mut invitation = Invitation {
        member: member.to_owned(),
        cluster_set: broker.cluster_set.clone(),
        expires: Timestamp::now(),
        broker: address.url.clone(),
        namespace,
        service_account: grant::account(client, member).await?,
        certificate_authority: address.certificate_authority.clone(),
        token: Token(String::new()),
    };
    let seal = grant::seal(client, &invitation.namespace).await?;
    if is_first {
        warn_of_short_tokens(client, &invitation, &seal).await?;
    }
    let granted = Credential::request(client, &invitation, life.try_into()?, Some(&seal)).await?;
    (invitation.token, invitation.expires) = (granted.token, granted.expires);
    let Some((mut file, path)) = file else {
        return terminal::print(&invitation.render()).map(|()| invitation.expires);
    };
    file.write_all(invitation.render().as_bytes())?;
    file.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
    say(&format!(
        "Wrote {}, valid until {}. It holds a credential: keep it secret.",
        path.display(),
        invitation.expires
    ));
    Ok(invitation.expires)
}

/// Asks for as long a token as a member will, and throws it away.
async fn warn_of_short_tokens(
    client: &Client,
    invitation: &Invitation,
    seal: &Secret,
) -> Result<()> {
    let longest = Credential::request(client, invitation, Credential::LIFE, Some(seal)).await?;
    let life = longest.expires.duration_since(Timestamp::now());
    if life < Credential::LIFE / 3 {
        let hours = |life: SignedDuration| (life + SignedDuration::from_mins(30)).as_hours();
        say(&format!(
            "warning: this broker cuts tokens to {} hours, as EKS does. A member that cannot reach it for {} hours may then need a new invitation, though its traffic goes on",
            hours(life),
            hours(longest.expires.duration_since(longest.renew_at))
        ));
    }
    Ok(())
}

/// Nothing, if the file already holds a good invitation.
async fn prepare<'a>(
    member: &'a str,
    args: &Args,
    client: &Client,
    broker: &Broker,
    address: &Address,
) -> Result<Option<Pending<'a>>> {
    let path = args.file.clone().unwrap_or_else(|| format!("{member}.invitation").into());
    let path = Some(path).filter(|path| path != "-");
    let old = path.as_ref().map(|path| invitation_in(path, member)).transpose()?.flatten();
    let kept = path.as_ref().zip(old).filter(|_| !args.replace);
    if let Some((path, _)) = kept.as_ref().filter(|(_, old)| old.cluster_set != broker.cluster_set)
    {
        bail!(
            "{} is an invitation to another set, whose member may need it to upgrade: give another --file, or --replace. If this broker replaces a lost one, run `tombolo broker init --recover-from CONTEXT` instead",
            path.display()
        );
    }
    if let Some((path, old)) = kept
        && old.broker == address.url
        && old.certificate_authority == address.certificate_authority
        && grant::is_current(client, &old).await?
    {
        if grant::has_joined(client, member).await? {
            say(&format!(
                "{member} has joined with {}, which now serves that cluster alone, for upgrades and reinstalls.",
                path.display()
            ));
            return Ok(None);
        }
        if old.expires > Timestamp::now() + SHORTEST_LIFE / 2
            && !grant::is_spent(client, &old.namespace).await?
        {
            say(&format!("{} is still valid, until {}.", path.display(), old.expires));
            return Ok(None);
        }
    }
    if grant::has_joined(client, member).await? {
        ensure!(
            args.replace,
            "the name {member} is taken by a cluster that has joined. Choose another name, or give \
             --replace to hand this one new credentials or to another cluster"
        );
        args.consent.ask(&format!(
            "{member} will get no news from the broker until it joins with the new invitation; its traffic goes on."
        ))?;
    }
    let open = |path: PathBuf| anyhow::Ok((new_file::beside(&path)?, path));
    Ok(Some(Pending { member, file: path.map(open).transpose()? }))
}

/// Refuses a file that writing `member`'s invitation would destroy.
fn invitation_in(path: &Path, member: &str) -> Result<Option<Invitation>> {
    if !path.exists() {
        return Ok(None);
    }
    ensure!(
        path.is_file(),
        "{} is not a plain file: give another --file, or - for standard output",
        path.display()
    );
    let bytes = terminal::read(path, invitation::MAX_BYTES)?;
    match Invitation::parse(&bytes) {
        Ok(old) if old.member == member => Ok(Some(old)),
        // A file of values may hold an invitation among other things.
        Err(InvalidInvitation::Damaged) if Invitation::has_banner(&bytes) => Ok(None),
        _ if bytes.is_empty() => Ok(None),
        _ => bail!(
            "{} holds something other than {member}'s invitation: give another --file",
            path.display()
        ),
    }
}
