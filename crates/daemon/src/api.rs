//! Small helpers for talking to an API server.

use std::{error::Error, time::Duration};

use kube::{Api, Client, Resource, core::NamespaceResourceScope};
use tombolo_api::names;

/// How long one request may take. A dead link would otherwise hold it for minutes.
pub const TIME_LIMIT: Duration = Duration::from_secs(8);

/// The objects of one kind in Tombolo's namespace.
pub fn ours<K>(client: &Client) -> Api<K>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
{
    Api::namespaced(client.clone(), names::NAMESPACE)
}

/// `request`, given up after [`TIME_LIMIT`].
pub async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let late = |_| kube::Error::Service(format!("no answer in {TIME_LIMIT:?}").into());
    tokio::time::timeout(TIME_LIMIT, request).await.map_err(late)?
}

/// The HTTP status with which the server refused.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// The server's message, or the innermost cause: the layers around it say nothing to a user.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    match (error.downcast_ref::<kube::Error>(), error.source()) {
        (Some(kube::Error::Api(status)), _) => status.message.clone(),
        (_, Some(source)) => cause(source),
        (_, None) => error.to_string(),
    }
}

/// An error with its contexts, in one line.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for layer in error.chain() {
        if layer.is::<kube::Error>() {
            parts.push(cause(layer));
            break;
        }
        parts.push(layer.to_string());
    }
    parts.join(": ")
}
