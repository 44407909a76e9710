//! A member's side of the broker.

mod client;
mod credential;
mod link;
mod session;

pub(crate) use self::link::{Intent, Link};
pub use self::{
    credential::Credential,
    session::{Roster, Session, check_expiry},
};
