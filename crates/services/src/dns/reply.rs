//! From a query's bytes to the reply's. No I/O.

use hickory_proto::{
    op::{Edns, Message, MessageType, Metadata, OpCode, ResponseCode},
    rr::{DNSClass, Record, RecordType},
    serialize::binary::{BinEncodable, BinEncoder},
};
use tombolo_daemon::metrics::Counters;

use super::zone::{self, Asked, Imports, Lookup};

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

/// The most that passes any path unfragmented.
const MAX_DATAGRAM: u16 = 1232;
const SMALLEST_RECORD: u16 = 16;

static ANSWERS: Counters =
    Counters::new("dns_answers_total", "Answers for clusterset.local.", &["code"]);

/// Nothing for what is not a query: answering it could start a loop.
pub fn to(query: &[u8], transport: Transport, imports: &impl Imports, ttl: u32) -> Option<Vec<u8>> {
    let query =
        Message::from_vec(query).ok().filter(|m| m.metadata.message_type == MessageType::Query)?;
    let limit =
        if transport == Transport::Udp { query.max_payload().min(MAX_DATAGRAM) } else { u16::MAX };
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&query.metadata);
    reply.metadata.response_code = answer(&query, &mut reply, limit, imports, ttl);
    ANSWERS.add([mnemonic(reply.metadata.response_code)], 1.0);
    if query.edns.is_some() {
        reply.edns.insert(Edns::new()).set_max_payload(MAX_DATAGRAM);
    }
    reply.queries = query.queries;

    let mut bytes = Vec::with_capacity(512);
    let mut encoder = BinEncoder::new(&mut bytes);
    // Records that do not fit are left out, and the reply is marked as truncated.
    encoder.set_max_size(limit);
    reply.emit(&mut encoder).ok()?;
    Some(bytes)
}

fn answer(
    query: &Message,
    reply: &mut Message,
    limit: u16,
    imports: &impl Imports,
    ttl: u32,
) -> ResponseCode {
    let [question] = &query.queries[..] else { return ResponseCode::FormErr };
    if query.version() > 0 {
        return ResponseCode::BADVERS;
    }
    if query.metadata.op_code != OpCode::Query
        || [RecordType::AXFR, RecordType::IXFR].contains(&question.query_type)
    {
        return ResponseCode::NotImp;
    }
    let asked = Asked { kind: question.query_type, most: usize::from(limit / SMALLEST_RECORD) + 1 };
    let (records, code) = match zone::look_up(&question.name, asked, imports, ttl) {
        _ if question.query_class != DNSClass::IN => return ResponseCode::Refused,
        Lookup::OutsideZone => return ResponseCode::Refused,
        Lookup::Found(records) if !records.is_empty() => (records, ResponseCode::NoError),
        // A denial would be believed, and cached.
        _ if !imports.is_loaded() => return ResponseCode::ServFail,
        Lookup::NoSuchName => (Vec::new(), ResponseCode::NXDomain),
        Lookup::Found(records) => (records, ResponseCode::NoError),
    };
    reply.metadata.authoritative = true;
    let record = |data| Record::from_rdata(question.name.clone(), ttl, data);
    reply.answers = records.into_iter().map(record).collect();
    if reply.answers.is_empty() {
        reply.authorities.extend(zone::authority(ttl));
    }
    code
}

/// As `dig` and CoreDNS's metrics write it.
fn mnemonic(code: ResponseCode) -> &'static str {
    match code {
        ResponseCode::NoError => "NOERROR",
        ResponseCode::NXDomain => "NXDOMAIN",
        ResponseCode::Refused => "REFUSED",
        ResponseCode::FormErr => "FORMERR",
        ResponseCode::NotImp => "NOTIMP",
        ResponseCode::BADVERS => "BADVERS",
        _ => "SERVFAIL",
    }
}
