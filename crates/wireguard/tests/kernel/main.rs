//! The engine on a real kernel, in network namespaces, mostly against wireguard-go. Needs root.

mod configuration;
mod end;
mod lifecycle;
mod order;
mod pair;
mod paths;
mod peers;
mod sessions;
mod traffic;
