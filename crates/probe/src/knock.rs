//! A question to one of a gateway's addresses, outside the tunnel: "does this lead to you?"
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | `TBK` and the version, 1 |
//! | 1 | the slot of the lane whose port it leaves by |
//! | 1 | 0 for a question, 1 for an answer |
//! | 8 | the first characters of the public key that is asked for, in base64 |
//! | 8 | a random number, which the answer repeats |
//! | 16 + 2 | an address, with IPv4 mapped, and a port; or zeros |
//!
//! An answer only makes an address worth trying. The tunnel itself proves who is there.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Knock {
    pub slot: u8,
    pub is_answer: bool,
    pub key: [u8; 8],
    pub nonce: u64,
    /// In an answer, where the question came from. In a question through a relay, where the
    /// sender's NAT shows it.
    pub address: Option<SocketAddr>,
}

impl Knock {
    /// Neither WireGuard nor VXLAN begins like this.
    pub const MAGIC: [u8; 4] = *b"TBK\x01";
    pub const SLOT_OFFSET: usize = 4;
    pub const LENGTH: usize = 40;

    /// The part of a public key by which a knock asks for it.
    pub fn name_of(public_key: &str) -> Option<[u8; 8]> {
        public_key.as_bytes().first_chunk().copied()
    }

    pub fn encode(&self) -> Vec<u8> {
        let address = match self.address.map(|address| address.ip()) {
            Some(IpAddr::V4(address)) => address.to_ipv6_mapped(),
            Some(IpAddr::V6(address)) => address,
            None => Ipv6Addr::UNSPECIFIED,
        };
        let port = self.address.map_or(0, |address| address.port());
        [
            &Self::MAGIC[..],
            &[self.slot, self.is_answer.into()],
            &self.key,
            &self.nonce.to_be_bytes(),
            &address.octets(),
            &port.to_be_bytes(),
        ]
        .concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[slot, kind @ 0..=1], rest) =
            bytes.strip_prefix(&Self::MAGIC)?.split_first_chunk()?
        else {
            return None;
        };
        let (&key, rest) = rest.split_first_chunk()?;
        let (&nonce, rest) = rest.split_first_chunk()?;
        let (&address, rest) = rest.split_first_chunk::<16>()?;
        let address = SocketAddr::new(
            Ipv6Addr::from(address).to_canonical(),
            u16::from_be_bytes(*rest.first_chunk()?),
        );
        Some(Self {
            slot,
            is_answer: kind == 1,
            key,
            nonce: u64::from_be_bytes(nonce),
            address: Some(address).filter(|address| address.port() != 0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A released format: these bytes must be read by every later version.
    const ANSWER: &[u8; Knock::LENGTH] = b"TBK\x01\x02\x01abcdefgh\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\0\x09";

    #[test]
    fn an_answer_has_the_documented_bytes_and_a_short_one_is_refused() {
        let answer = Knock {
            slot: 2,
            is_answer: true,
            key: *b"abcdefgh",
            nonce: 7,
            address: "192.0.2.1:9".parse().ok(),
        };
        assert_eq!(answer.encode(), ANSWER);
        assert_eq!(Knock::decode(&[&ANSWER[..], b"later"].concat()), Some(answer));
        assert!((0..ANSWER.len()).all(|length| Knock::decode(&ANSWER[..length]).is_none()));
    }
}
