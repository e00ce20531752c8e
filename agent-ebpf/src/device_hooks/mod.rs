//! The hooks on gVisor's network devices. It has a network stack of its own and writes whole frames,
//! which no cgroup hook sees. The agent attaches these, and until then no frame is sent.

mod server_names;

use agent_common::{
    hook::Hook,
    network::{Endpoint, Flow, FlowKey, ICMP, ICMPV6, TCP, UDP},
    packet::{Bytes, Packet},
    record::Unguarded,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, TC_ACT_STOLEN, TC_ACT_UNSPEC},
    helpers::generated as helper,
    macros::classifier,
    programs::TcContext,
};

use crate::{
    activity,
    answers::{self, Delivery},
    flows::{self, History},
    kernel::{self, Sock, Task},
    lookups::{self, Exchange, Query},
    maps::{GUARDED_NETWORKS, Shared},
    packets::{DISGUISED, Skb, TcpHeader, UNREAD, by_names, judge, judge_sender},
    proxy,
    report::{Destination, emit},
    sandbox::Sandbox,
};

/// Another tool's filter may follow.
const PASS: i32 = TC_ACT_UNSPEC;
/// The sender sees no error, which would cost it the rest of its batch.
const DROP: i32 = TC_ACT_STOLEN;

const ETHERNET_BYTES: u32 = 14;
const ARP: u32 = 0x0806;
const IPV4: u32 = 0x0800;
const IPV6: u32 = 0x86dd;

/// What gVisor gets when it sends too early, and takes for a lost frame.
const ENOBUFS: i32 = -105;

/// gVisor is handed its packet sockets just before its workload starts.
#[inline(always)]
pub fn ask_for_guard(sandbox: u64, sock: Sock) {
    // An earlier guard may have come before some of the devices.
    let _ = GUARDED_NETWORKS.remove(sock.network());
    // If this is lost, the agent finds the cgroup on its next round.
    emit(|request: &mut Unguarded| *request = Unguarded { sandbox, cgroup: Task::current().cgroup().id() });
}

/// The result of a send by gVisor on a packet socket.
#[inline(always)]
pub fn hold_until_guarded(sandbox: &Sandbox, sock: Sock) -> i32 {
    // A namespace's number is used again, and a cgroup's is not.
    let is_guarded = Shared::in_map(&GUARDED_NETWORKS, &sock.network())
        .is_some_and(|network| network.view().cgroup == Task::current().cgroup().id());
    if is_guarded || (sandbox.policy.has(Settings::AUDIT_NETWORK) && !sandbox.is_isolated()) {
        0
    } else {
        ENOBUFS
    }
}

#[derive(Clone, Copy)]
struct Frame(*mut __sk_buff);

impl Frame {
    #[inline(always)]
    fn payload(self) -> Skb<ETHERNET_BYTES> {
        Skb(self.0)
    }

    #[inline(always)]
    fn network(self) -> u32 {
        kernel::network_of_packet(kernel::address_of(self.0))
    }

    #[inline(always)]
    fn kind(self) -> u32 {
        Skb::<0>(self.0).words(12).map_or(0, |[word]| u32::from_be(word) >> 16)
    }

    /// Only for a packet that is not disguised.
    #[inline(always)]
    fn transport_offset(self) -> u32 {
        if self.kind() == IPV4 { 20 } else { 40 }
    }

    #[inline(always)]
    fn tcp_header(self) -> TcpHeader {
        self.payload().tcp_header(self.transport_offset())
    }

    /// There is no socket, so the namespace and the own port stand for one.
    #[inline(always)]
    fn sender(self, own: &Endpoint) -> u64 {
        1 << 63 | u64::from(own.port) << 32 | u64::from(self.network())
    }

    #[inline(always)]
    fn exchange(self, sandbox: &Sandbox, own: &Endpoint) -> Exchange {
        Exchange::new(
            sandbox.id,
            self.sender(own),
            self.0,
            ETHERNET_BYTES + self.transport_offset(),
            own.protocol,
        )
    }

    #[inline(always)]
    fn parse(self, packet: &mut Packet) -> bool {
        matches!(self.kind(), IPV4 | IPV6) && self.payload().parse(packet)
    }

    #[inline(always)]
    fn flow(self, own: &Endpoint, peer: &Endpoint) -> FlowKey {
        let (own_port, port) = if is_icmp(peer) { (0, 0) } else { (own.port, peer.port) };
        FlowKey {
            socket_cookie: 1 << 63 | u64::from(self.network()),
            peer: Endpoint { port, ..*peer },
            own_port: own_port.into(),
        }
    }

    #[inline(always)]
    fn store<T>(self, offset: u32, value: &T) -> bool {
        let bytes = core::ptr::from_ref(value).cast();
        // SAFETY: the size is that of `value`, and the helper checks the frame's bounds.
        unsafe { helper::bpf_skb_store_bytes(self.0, offset, bytes, size_of::<T>() as u32, 0) == 0 }
    }

    /// Turns a segment into the reset that a closed port sends. Merely dropped, it would hang its sender.
    #[inline(never)]
    fn reset(self, packet: &Packet) -> i32 {
        const CHECKSUM: u32 = 16;
        let transport = ETHERNET_BYTES + self.transport_offset();
        let Some([ports, sequence, acknowledged, flags]) = Skb::<0>(self.0).words(transport) else {
            return DROP;
        };
        let Some([first, second, third]) = Skb::<0>(self.0).words(0) else { return DROP };
        let reply = [
            ports.rotate_left(16),
            acknowledged,
            u32::from_be(sequence).wrapping_add(1).to_be(),
            (u32::from_be(flags) & 0xf000_0000 | (TcpHeader::RST | TcpHeader::ACK) << 16).to_be(),
        ];
        let [first, second, third] = [first, second, third].map(u32::from_be);
        let devices = [second << 16 | third >> 16, third << 16 | first >> 16, first << 16 | second >> 16];
        let (from, to) = (&packet.from.address.words, &packet.to.address.words);
        let has_turned = if self.kind() == IPV4 {
            self.store(ETHERNET_BYTES + 12, &[to[3], from[3]])
        } else {
            self.store(ETHERNET_BYTES + 8, to) && self.store(ETHERNET_BYTES + 24, from)
        };
        if !(has_turned && self.store(0, &devices.map(u32::to_be)) && self.store(transport, &reply)) {
            return DROP;
        }
        // SAFETY: this is the program's context, and the helpers check the frame's bounds.
        unsafe {
            // Swapping two fields leaves every checksum as it was.
            for (old, new) in [(sequence, reply[1]), (acknowledged, reply[2]), (flags, reply[3])] {
                helper::bpf_l4_csum_replace(self.0, transport + CHECKSUM, old.into(), new.into(), 4);
            }
            helper::bpf_redirect((*self.0).ifindex, BPF_F_INGRESS.into()) as i32
        }
    }
}

#[inline(always)]
fn is_icmp(end: &Endpoint) -> bool {
    matches!(end.protocol as u8, ICMP | ICMPV6)
}

/// Solicitations and a neighbour's advertisement. One to another address passes only as an answer.
#[inline(always)]
fn finds_neighbours(to: &Endpoint) -> bool {
    to.protocol == ICMPV6.into() && matches!(to.port, 133 | 135 | 136) && to.address.stays_on_link()
}

/// Each step reads the frame for itself, as the stack has no room for both at once.
#[classifier]
fn device_egress(context: TcContext) -> i32 {
    let frame = Frame(context.skb.skb);
    let Some(sandbox) = Sandbox::of_network(frame.network()) else { return PASS };
    // The host's kernel sends multicast reports of its own on the device.
    if frame.kind() == ARP || kernel::sender_of_packet(kernel::address_of(frame.0)).belongs_to_kernel() {
        return PASS;
    }
    match check_destination(&sandbox, frame) {
        PASS if sandbox.policy.has(Settings::HOSTS) => server_names::check(&sandbox, frame),
        outcome => outcome,
    }
}

#[inline(never)]
fn check_destination(sandbox: &Sandbox, frame: Frame) -> i32 {
    let mut packet = UNREAD;
    let mut verdict = if frame.parse(&mut packet) { judge(sandbox, &packet.to) } else { DISGUISED };
    let (is_audited, is_tcp) =
        (sandbox.policy.has(Settings::AUDIT_NETWORK), packet.to.protocol == TCP.into());
    let connects = !packet.disguised && is_tcp && frame.tcp_header().opens();
    if sandbox.is_isolated() {
        if connects || packet.to.protocol == UDP.into() {
            let target = &Destination { to: &packet.to, sent_by_current: false };
            sandbox.report_isolated(Hook::DeviceEgress, Kind::NetworkOther, target);
        }
        return DROP;
    }
    if verdict.allows() && (connects || !is_tcp) {
        activity::packet(sandbox, verdict, &packet.to, || frame.sender(&packet.from));
    }
    if connects && verdict == proxy::OPEN {
        proxy::announce(&raw mut packet.from, frame.tcp_header().sequence, sandbox.id);
    }
    let to = &packet.to;
    let flow = frame.flow(&packet.from, to);
    let history = if packet.disguised { History::Unknown } else { flows::history(&flow) };
    if history == History::Heard && !connects && !is_icmp(to) {
        activity::answer(sandbox, to, || frame.sender(&packet.from));
    }
    // A later policy may refuse the peer, and must still know who spoke first.
    if verdict.allows() && (connects || (history == History::Unknown && !lookups::is_name_server(to))) {
        let is_by_name = is_tcp && verdict.rule() == Fixed::ByName.id();
        flows::remember(&flow, if is_by_name { Flow::UNCHECKED } else { Flow::OPENED }, sandbox.id);
    } else if !connects && history == History::Opened {
        // A connection outlasts its lease, but not its name's rule.
        verdict = by_names(sandbox, to, verdict, || 0);
    }
    let passes = verdict.allows()
        || finds_neighbours(to)
        || (history == History::Heard && !connects && !to.is_echo_request());
    if lookups::poses_as_resolver(sandbox, &packet.from) {
        verdict = lookups::FORGED;
    } else if passes && lookups::is_name_server(to) {
        if !is_tcp {
            return check_query(sandbox, frame, &packet);
        }
        // gVisor takes a dropped segment for sent, so the next need not start at a message.
        verdict = lookups::filtered(sandbox, lookups::UNREADABLE);
        if verdict.allows() || (is_audited && !connects) {
            return PASS;
        }
    } else if passes || (history == History::Refused && is_tcp && is_audited) {
        return PASS;
    } else if history == History::Refused && is_tcp && !connects {
        return DROP;
    } else if !packet.disguised && is_icmp(to) && !to.is_echo_request() {
        // An error that gVisor's own stack sends back is no act of the workload's.
        return if is_audited { PASS } else { DROP };
    }
    let target = Destination { to, sent_by_current: false };
    let refused = sandbox.reports(Settings::AUDIT_NETWORK, Hook::DeviceEgress, verdict, &target);
    if !refused || history == History::Opened {
        flows::remember(&flow, Flow::OUTBOUND, sandbox.id);
    }
    if !refused {
        return PASS;
    }
    if connects { frame.reset(&packet) } else { DROP }
}

#[inline(always)]
fn check_query(sandbox: &Sandbox, frame: Frame, packet: &Packet) -> i32 {
    let mut exchange = frame.exchange(sandbox, &packet.from);
    let verdict = match frame.payload().is_batch() {
        true => lookups::UNREADABLE,
        false => Verdict::from_bits(lookups::judge_query(&raw mut exchange, frame.0, sandbox.policy.key)),
    };
    if lookups::filtered(sandbox, verdict).allows() {
        activity::lookup(sandbox, verdict, &packet.to, &exchange, frame.0);
        return PASS;
    }
    let query = Query {
        skb: frame.0,
        exchange: &exchange,
        server: Destination { to: &packet.to, sent_by_current: false },
    };
    if sandbox.reports(Settings::AUDIT_NETWORK, Hook::DeviceEgress, verdict, &query) { DROP } else { PASS }
}

/// Learns from a resolver's answers, and notes who sends to gVisor, so that it may answer them.
#[classifier]
fn device_ingress(context: TcContext) -> i32 {
    let frame = Frame(context.skb.skb);
    let Some(sandbox) = Sandbox::of_network(frame.network()) else { return PASS };
    sandbox.proves(Hook::DeviceIngress);
    if sandbox.is_isolated() && frame.kind() != ARP {
        return DROP;
    }
    let mut packet = UNREAD;
    if !frame.parse(&mut packet) {
        return PASS;
    }
    let from = &packet.from;
    if from.protocol == UDP.into() && !from.address.is_loopback() && lookups::is_resolver(&sandbox, from) {
        answers::learn_answer(
            &mut Delivery::new(&sandbox, frame.exchange(&sandbox, &packet.to), false),
            frame.0,
        );
    }
    let is_tcp = packet.to.protocol == TCP.into();
    // A later policy may refuse the peer, and must still know who opened the connection.
    let connects = is_tcp && frame.tcp_header().opens();
    if !connects && judge_sender(&sandbox, &packet.from).allows() {
        return PASS;
    }
    let flow = frame.flow(&packet.to, &packet.from);
    let is_reset = is_tcp && frame.tcp_header().flags & TcpHeader::RST != 0;
    if connects || !(is_reset || matches!(flows::history(&flow), History::Refused | History::Opened)) {
        flows::remember(&flow, Flow { heard_at: kernel::now() }, sandbox.id);
    }
    PASS
}
