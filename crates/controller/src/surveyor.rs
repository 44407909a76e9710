//! Keeps the leader's survey of its cluster recent.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::Client;
use tokio::time::Instant;
use tombolo_api::{Range, names::NAMESPACE};
use tombolo_daemon::{Mirror, OnBreak, Wakeup, api};

use crate::survey::Survey;

#[derive(Default)]
pub struct Surveyor {
    last: Option<(Survey, Instant)>,
    service_cidrs: Option<Mirror<ServiceCIDR>>,
}

pub const RESURVEY: Duration = Duration::from_secs(60);

impl Surveyor {
    pub async fn current(&mut self, client: &Client, wakeup: &Wakeup) -> Result<Survey> {
        let last = match self.last.take() {
            Some((recent, at)) if at.elapsed() < RESURVEY => (recent, at),
            Some((old, _)) => (again(client, old).await, Instant::now()),
            None => (Survey::take(client, NAMESPACE).await?, Instant::now()),
        };
        let mut survey = self.last.insert(last).0.clone();
        if survey.has_service_cidrs {
            let watch = || Mirror::all(client, wakeup, OnBreak::Reload);
            let watched = self.service_cidrs.get_or_insert_with(watch).list();
            let cidrs =
                watched.iter().filter_map(|object| object.spec.as_ref()?.cidrs.as_ref()).flatten();
            let ranges: Vec<Range> = cidrs.filter_map(|cidr| cidr.parse().ok()).collect();
            if !ranges.is_empty() {
                survey.service_ranges = ranges;
            }
        }
        Ok(survey)
    }
}

/// One API that is down must neither hold up the leader, nor take a range out of the set.
async fn again(client: &Client, old: Survey) -> Survey {
    match Survey::take(client, NAMESPACE).await {
        Ok(mut new) => {
            if new.service_ranges.is_empty() {
                new.service_ranges = old.service_ranges;
            }
            new
        }
        Err(error) => {
            tracing::warn!("keeping the last survey: {}", api::describe(&error));
            old
        }
    }
}
