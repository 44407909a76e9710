//! Keeps a session with the broker, in a task of its own: local work never waits for the broker.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use kube::Client;
use tokio::{
    sync::watch,
    time::{Instant, interval_at, sleep},
};
use tombolo_api::{
    broker::AdvertisementSpec,
    condition::{Verdict, reason},
    invitation::Invitation,
};
use tombolo_daemon::{Task, Wakeup, api};

use super::{Credential, Roster, Session, session::failed};

pub struct Link {
    pub invitation: Invitation,
    intent: watch::Sender<Intent>,
    roster: watch::Receiver<Result<Roster, Verdict>>,
    _task: Task,
}

/// What the broker should hold of this member.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Intent {
    Unchanged,
    /// `basis` is what the broker held when this was planned.
    Advertise {
        spec: AdvertisementSpec,
        basis: Option<AdvertisementSpec>,
        shares_services: bool,
    },
    Withdraw,
}

struct Keeper {
    local: Client,
    invitation: Invitation,
    cluster_uid: String,
    intent: watch::Receiver<Intent>,
    roster: watch::Sender<Result<Roster, Verdict>>,
    wakeup: Wakeup,
}

const HEARTBEAT: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(2);

impl Link {
    pub fn start(
        local: &Client,
        invitation: Invitation,
        cluster_uid: &str,
        wakeup: &Wakeup,
    ) -> Self {
        let (intent, intents) = watch::channel(Intent::Unchanged);
        let (rosters, roster) =
            watch::channel(Err(Verdict::bad(reason::PENDING, "asking the broker")));
        let keeper = Keeper {
            local: local.clone(),
            invitation: invitation.clone(),
            cluster_uid: cluster_uid.to_owned(),
            intent: intents,
            roster: rosters,
            wakeup: wakeup.clone(),
        };
        Self { invitation, intent, roster, _task: Task::spawn(keeper.run()) }
    }

    /// The set, or why it is not known. Not knowing means: hold everything.
    pub fn roster(&self) -> Result<Roster, Verdict> {
        self.roster.borrow().clone()
    }

    pub fn intend(&self, intent: Intent) {
        self.intent
            .send_if_modified(|current| std::mem::replace(current, intent.clone()) != intent);
    }
}

impl Keeper {
    async fn run(mut self) {
        loop {
            let mut has_lasted = false;
            let Err(problem) = self.serve(&mut has_lasted).await;
            // A long session also ends when its token runs out, which a new one cures.
            if !has_lasted {
                self.publish(Err(problem));
                sleep(RETRY).await;
            }
        }
    }

    async fn serve(&mut self, has_lasted: &mut bool) -> Result<Infallible, Verdict> {
        let mut credential =
            Credential::load(&self.local, &self.invitation).await.map_err(|error| {
                Verdict::bad(
                    reason::PENDING,
                    format!("reading the credential: {}", api::describe(&error)),
                )
            })?;
        let session = Session::open(&self.invitation, credential.as_ref()).await?;
        let mut heartbeat = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        session.roster(&self.cluster_uid)?;
        credential.take_if(|_| session.is_by_invitation);
        self.renew(&session, &mut credential).await;
        let (mut services_are_withdrawn, mut is_spent) = (false, session.is_by_invitation);
        loop {
            // This session would end with the invitation, so it makes way for one that does not.
            if session.is_by_invitation && credential.is_some() {
                sleep(RETRY / 20).await;
                *has_lasted = true;
                return Err(Verdict::bad(
                    reason::PENDING,
                    "changing to the member's own credential",
                ));
            }
            if session.roster(&self.cluster_uid)?.listing.claimed().is_some() && !is_spent {
                let spent = session.spend_invitation().await;
                is_spent = spent
                    .inspect_err(|error| {
                        tracing::warn!("cannot spend the invitation: {}", api::describe(error))
                    })
                    .is_ok();
            }
            let intent = self.intent.borrow_and_update().clone();
            let advertises = matches!(intent, Intent::Advertise { .. });
            let refusal = match carry_out(intent, &session, &mut services_are_withdrawn).await {
                Ok(()) => None,
                // The session must last, since only a roster lets the leader correct what was refused.
                Err(error) if advertises && api::is_refusal(&error) => {
                    session.check().await?;
                    Some(api::describe(&error))
                }
                Err(error) => return Err(failed(&self.invitation, &error)),
            };
            let is_refused = refusal.is_some();
            self.publish(
                session.roster(&self.cluster_uid).map(|roster| Roster { refusal, ..roster }),
            );
            tokio::select! {
                () = sleep(RETRY), if is_refused => {}
                () = session.changed.notified() => {}
                Ok(()) = self.intent.changed() => {}
                _ = heartbeat.tick() => {
                    session.check().await?;
                    *has_lasted = true;
                    self.renew(&session, &mut credential).await;
                }
            }
        }
    }

    async fn renew(&self, session: &Session, credential: &mut Option<Credential>) {
        if credential.as_ref().is_none_or(|credential| credential.renew_at <= Timestamp::now()) {
            match Credential::renew(&session.broker.client, &self.local, &self.invitation).await {
                Ok(renewed) => *credential = Some(renewed),
                Err(error) => {
                    tracing::warn!("cannot renew the credential: {}", api::describe(&error))
                }
            }
        }
    }

    fn publish(&self, roster: Result<Roster, Verdict>) {
        if *self.roster.borrow() != roster {
            if let Err(problem) = &roster {
                tracing::warn!("{problem}");
            }
            drop(self.roster.send_replace(roster));
            self.wakeup.notify_one();
        }
    }
}

async fn carry_out(
    intent: Intent,
    session: &Session,
    services_are_withdrawn: &mut bool,
) -> anyhow::Result<()> {
    let no_services =
        matches!(intent, Intent::Withdraw | Intent::Advertise { shares_services: false, .. });
    if no_services && !*services_are_withdrawn {
        session.withdraw_services().await?;
    }
    *services_are_withdrawn = no_services;
    match intent {
        Intent::Unchanged => Ok(()),
        Intent::Advertise { spec, basis, .. } => session.advertise(spec, basis).await,
        Intent::Withdraw => session.withdraw().await,
    }
}
