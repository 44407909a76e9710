use etherparse::{IpHeaders, Ipv4Header, PacketBuilder};
use proptest::prelude::*;
use tun_rs::VIRTIO_NET_HDR_LEN;

use super::{Frame, split};
use crate::arena::Arena;

/// What a packet is built from. etherparse computes its checksums.
#[derive(Clone, Copy, Debug)]
struct Fields {
    is_ipv6: bool,
    is_tcp: bool,
    host: u8,
    hops: u8,
    id: u16,
    port: u16,
    sequence: u32,
    acknowledged: u32,
    window: u16,
    push: bool,
    finish: bool,
    payload: usize,
}

impl Fields {
    fn new(is_ipv6: bool, is_tcp: bool, payload: usize) -> Fields {
        let (id, sequence, push, finish) = (u16::MAX - 1, u32::MAX - 2000, false, false);
        Fields {
            is_ipv6,
            is_tcp,
            host: 1,
            hops: 64,
            id,
            port: 1,
            sequence,
            acknowledged: 1,
            window: 1,
            push,
            finish,
            payload,
        }
    }

    /// Builds the packet, and moves on to the next of its flow.
    fn next_packet(&mut self) -> Vec<u8> {
        let ip = if self.is_ipv6 {
            PacketBuilder::ipv6([self.host; 16], [9; 16], self.hops)
        } else {
            let mut header =
                Ipv4Header::new(0, self.hops, 0.into(), [self.host; 4], [9; 4]).unwrap();
            (header.identification, header.dont_fragment) = (self.id, false);
            PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
        };
        let (mut packet, payload) = (Vec::new(), vec![self.id as u8; self.payload]);
        if self.is_tcp {
            let tcp = ip.tcp(self.port, 80, self.sequence, self.window).ack(self.acknowledged);
            let tcp = if self.push { tcp.psh() } else { tcp };
            if self.finish { tcp.fin() } else { tcp }.write(&mut packet, &payload).unwrap();
        } else {
            ip.udp(self.port, 53).write(&mut packet, &payload).unwrap();
        }
        self.id = self.id.wrapping_add(1);
        self.sequence = self.sequence.wrapping_add(self.payload as u32);
        (self.push, self.finish) = (false, false);
        packet
    }

    /// Most values change nothing, so that there are runs to join.
    fn disturb(&mut self, how: u8) {
        match how {
            0 => self.is_ipv6 ^= true,
            1 => self.is_tcp ^= true,
            2 => self.host ^= 2,
            3 => self.hops ^= 1,
            4 => self.id ^= 4,
            5 => self.port ^= 2,
            6 => self.sequence ^= 1,
            7 => self.acknowledged ^= 2,
            8 => self.window ^= 2,
            9 => self.push = true,
            10 => self.finish = true,
            11 => self.payload /= 2,
            12 => self.payload += 7,
            _ => {}
        }
    }
}

fn frames(mut packets: &[Vec<u8>], join_udp: bool) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    while let Some(frame) = Frame::join(packets, join_udp) {
        let payloads =
            packets[..frame.packets].iter().map(|packet| &packet[frame.payload_offset..]);
        frames.push([frame.header()].into_iter().chain(payloads).collect::<Vec<_>>().concat());
        packets = &packets[frame.packets..];
    }
    frames
}

fn flow(mut fields: Fields, length: usize) -> Vec<Vec<u8>> {
    (0..length).map(|_| fields.next_packet()).collect()
}

#[test]
fn a_steady_flow_is_joined_up_to_the_kernels_limits() {
    for (is_ipv6, is_tcp) in [(false, false), (false, true), (true, false), (true, true)] {
        for (payload, joined) in [(100, 64), (1360, 48), (8900, 7)] {
            let packets = flow(Fields::new(is_ipv6, is_tcp, payload), 70);
            assert_eq!(Frame::join(&packets, true).unwrap().packets, joined);
        }
    }
}

#[test]
fn udp_is_not_joined_for_a_kernel_that_cannot_take_it() {
    assert_eq!(frames(&flow(Fields::new(false, false, 100), 3), false).len(), 3);
}

#[test]
fn fragments_and_datagrams_without_a_checksum_are_not_joined() {
    for (offset, value) in [(6, [0x20, 0]), (6, [0, 1]), (26, [0, 0])] {
        let mut packets = flow(Fields::new(false, false, 100), 3);
        packets.iter_mut().for_each(|packet| packet[offset..offset + 2].copy_from_slice(&value));
        assert_eq!(frames(&packets, true).len(), 3);
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn splitting_what_was_joined_gives_the_same_packets(
        is_ipv6: bool,
        is_tcp: bool,
        payload in 0..1500usize,
        disturbances in prop::collection::vec(0..60u8, 1..80),
    ) {
        let mut fields = Fields::new(is_ipv6, is_tcp, payload);
        let packets: Vec<_> = disturbances.into_iter().map(|how| { fields.disturb(how); fields.next_packet() }).collect();
        let (mut arena, mut again) = (Arena::default(), Vec::new());
        for mut frame in frames(&packets, true) {
            prop_assert!(split(&mut frame, &mut arena, &mut again).is_some());
        }
        prop_assert!(again == packets);
    }

    #[test]
    fn damaged_packets_and_frames_cause_no_panic(
        is_ipv6: bool,
        is_tcp: bool,
        damage in prop::collection::vec((0..70usize, any::<u8>()), 0..6),
        length in 0..200usize,
    ) {
        let spoil = |bytes: &mut Vec<u8>| {
            damage.iter().for_each(|(offset, value)| bytes[*offset] = *value);
            bytes.truncate(length);
        };
        let mut packets = flow(Fields::new(is_ipv6, is_tcp, 50), 3);
        let mut frame = frames(&packets, true).remove(0);
        spoil(&mut frame);
        split(&mut frame, &mut Arena::default(), &mut Vec::new());
        packets.iter_mut().for_each(spoil);
        prop_assert!(frames(&packets, true).iter().all(|frame| frame.len() >= VIRTIO_NET_HDR_LEN));
    }
}
