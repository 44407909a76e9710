use nix::errno::Errno;
use proptest::prelude::*;

use super::{Request, describe, parse};
use crate::protocol::{AllowedIpChange, Change, PeerChange, PeerStatus, Secret, Status};

/// Parses words as lines, with KEY standing for a key of bytes 0xab.
fn parse_words(words: &str) -> Result<Request, Errno> {
    parse(words.replace(' ', "\n").replace("KEY", &"ab".repeat(32)).as_bytes())
}

const EVERYTHING: &str = "set=1 private_key=KEY listen_port=7 fwmark=8 replace_peers=true \
    public_key=KEY update_only=true preshared_key=KEY endpoint=[fe80::1%3]:9 persistent_keepalive_interval=25 \
    replace_allowed_ips=true allowed_ip=10.1.2.3/16 allowed_ip=-fd00::/8 protocol_version=1 \
    public_key=KEY remove=true endpoint=[::ffff:192.0.2.1]:9";

#[test]
fn every_setting_is_understood() {
    let (public_key, secret) = ([0xab; 32], Some(Secret([0xab; 32])));
    let updated = PeerChange {
        public_key,
        remove: false,
        update_only: true,
        preshared_key: secret,
        endpoint: "[fe80::1%3]:9".parse().ok(),
        persistent_keepalive: Some(25),
        allowed_ips: vec![
            AllowedIpChange::RemoveAll,
            AllowedIpChange::Add("10.1.0.0/16".parse().unwrap()),
            AllowedIpChange::Remove("fd00::/8".parse().unwrap()),
        ],
    };
    let removed = PeerChange {
        public_key,
        remove: true,
        endpoint: "192.0.2.1:9".parse().ok(),
        ..Default::default()
    };
    let change = Change { private_key: secret, replace_peers: true, peers: vec![updated, removed] };
    assert_eq!(
        parse_words(EVERYTHING),
        Ok(Request::Set { listen_port: Some(7), fwmark: Some(8), change })
    );
    assert_eq!(parse_words("get=1"), Ok(Request::Get));
}

#[test]
fn what_is_not_the_protocol_is_refused() {
    for request in ["", "get=2", "get=1 fwmark=1", "set", "set=1 fwmark", "put=1"] {
        assert_eq!(parse_words(request), Err(Errno::EPROTO), "{request}");
    }
    assert_eq!(parse(b"set=1\nfwmark=\xff"), Err(Errno::EPROTO));
}

#[test]
fn a_bad_or_misplaced_setting_is_refused() {
    let of_device = "private_key=ab private_key=KEYab listen_port=65536 fwmark=-1 replace_peers=false remove=true x=1";
    let of_peer = "listen_port=1 endpoint=example.org:1 endpoint=192.0.2.1 allowed_ip=10.0.0.0 allowed_ip=::/129 \
        allowed_ip=10/8 persistent_keepalive_interval=65536 protocol_version=2 remove=false public_key=";
    for (start, settings) in [("set=1", of_device), ("set=1 public_key=KEY", of_peer)] {
        for setting in settings.split(' ') {
            assert_eq!(parse_words(&format!("{start} {setting}")), Err(Errno::EINVAL), "{setting}");
        }
    }
}

#[test]
fn a_request_that_is_printed_shows_no_secret() {
    let printed = format!("{:x?}", parse_words("set=1 private_key=KEY"));
    assert!(printed.contains("(hidden)") && !printed.contains("ab"), "{printed}");
}

#[test]
fn what_is_not_set_is_not_reported() {
    let status = Status { private_key: Secret::default(), peers: vec![PeerStatus::default()] };
    let reply = describe(&status, 7, 0);
    assert!(
        ["private_key", "fwmark", "preshared_key", "endpoint"]
            .iter()
            .all(|name| !reply.contains(name)),
        "{reply}"
    );
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn a_damaged_request_causes_no_panic(
        damage in prop::collection::vec((0..EVERYTHING.len(), prop::sample::select(&b" =/-:[]%019afx"[..])), 1..4),
    ) {
        let mut words = EVERYTHING.as_bytes().to_vec();
        damage.into_iter().for_each(|(offset, byte)| words[offset] = byte);
        let _ = parse_words(str::from_utf8(&words).unwrap());
    }
}
