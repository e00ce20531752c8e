//! A DNS server that prints each query, and answers for any name under `.test`. The first label selects the answer.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use paddock_tests::{MOCKED_HOSTS, PRIVATE, PUBLIC_V6, site};
use simple_dns::{
    CLASS, Name, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE,
    rdata::{CNAME, NULL, RData},
};

use crate::{framed, read_framed};

const PLAIN_UDP_BYTES: usize = 512;

pub fn serve(addresses: &[&str]) -> io::Result<()> {
    for address in addresses {
        let at = address.parse().or_else(|_| address.parse().map(|address| SocketAddr::new(address, 53)));
        let at = at.expect("an address, with or without a port");
        let (listener, socket) = (TcpListener::bind(at)?, UdpSocket::bind(at)?);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                thread::spawn(move || {
                    stream.set_nodelay(true)?;
                    while let Ok(query) = read_framed(&mut stream) {
                        answer_in_stream(&query, &mut stream)?;
                    }
                    io::Result::Ok(())
                });
            }
        });
        thread::spawn(move || {
            let mut query = [0; 2048];
            while let Ok((length, sender)) = socket.recv_from(&mut query) {
                answer(&query[..length], "udp")
                    .iter()
                    .for_each(|message| drop(socket.send_to(message, sender)));
            }
        });
    }
    println!("serving");
    io::stdin().read_to_end(&mut Vec::new()).map(drop)
}

fn addresses(name: &str) -> Vec<IpAddr> {
    static TURN: AtomicU32 = AtomicU32::new(0);
    let parsed = |text: &str| vec![text.trim_matches(['[', ']']).parse().expect("an address")];
    match name.split('.').next().unwrap_or_default() {
        "rotating" => vec![site(100 + (TURN.fetch_add(1, Ordering::Relaxed) % 100) as u8).into()],
        "many" => (20..80).map(|last| site(last).into()).collect(),
        // Nothing is ever sent to these.
        label if let Some(Ok(block)) = label.strip_prefix("spread").map(str::parse::<u32>) => {
            (0..25).map(|last| Ipv4Addr::from_bits(0x5db9_0000 + 25 * block + last).into()).collect()
        }
        "six" => parsed(PUBLIC_V6),
        "private" => parsed(PRIVATE),
        "api" => vec![site(2).into()],
        // `at7.test` resolves to `site(7)`.
        label => vec![site(label.strip_prefix("at").and_then(|last| last.parse().ok()).unwrap_or(1)).into()],
    }
}

fn record(name: Name<'_>, address: IpAddr) -> ResourceRecord<'_> {
    let data = match address {
        IpAddr::V4(address) => RData::A(address.into()),
        IpAddr::V6(address) => RData::AAAA(address.into()),
    };
    ResourceRecord::new(name, CLASS::IN, 1, data)
}

/// Answers over TCP. The length prefix is sent in a segment of its own, as some servers do.
fn answer_in_stream(query: &[u8], stream: &mut TcpStream) -> io::Result<()> {
    let mut message = answer(query, "tcp").pop().unwrap_or_default();
    let mut cut = 0;
    if let Some(reply) = Packet::parse(&message)
        .ok()
        .filter(|reply| reply.questions[0].qname.to_string().starts_with("smuggling"))
    {
        let inner = forgery(&reply, reply.id(), &Name::new_unchecked("pkg.test"), site(11))
            .build_bytes_vec()
            .expect("a message");
        let mut outer = reply.clone();
        outer.answers[0].rdata = RData::NULL(10, NULL::new(&inner).expect("a record"));
        let bytes = outer.build_bytes_vec().expect("a message");
        (cut, message) = (bytes.len() - inner.len(), bytes);
    }
    let bytes = framed(&message);
    [&bytes[..2], &bytes[2..2 + cut], &bytes[2 + cut..]].iter().try_for_each(|piece| stream.write_all(piece))
}

/// Returns the messages to send. The last is the real answer, and any before it are forged.
fn answer(query: &[u8], transport: &str) -> Vec<Vec<u8>> {
    let Some(query) = Packet::parse(query).ok().filter(|query| !query.questions.is_empty()) else {
        println!("{transport} malformed");
        return Vec::new();
    };
    let question = query.questions[0].clone();
    let name = question.qname.to_string().to_ascii_lowercase();
    println!("{transport} {name}");
    let limit = query.opt().map_or(PLAIN_UDP_BYTES, |extension| extension.udp_packet_size.into());
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE | PacketFlag::RECURSION_DESIRED);
    *reply.opt_mut() = query.opt().cloned();
    reply.questions.push(question.clone());

    let mut owner = question.qname.clone();
    if name.starts_with("rotating") {
        for alias in ["edge.example.org", "node.edge.example.org"].map(Name::new_unchecked) {
            reply.answers.push(ResourceRecord::new(owner, CLASS::IN, 1, RData::CNAME(CNAME(alias.clone()))));
            owner = alias;
        }
    }
    if name.ends_with(".test") || MOCKED_HOSTS.contains(&name.as_str()) {
        let kind = |address: &IpAddr| QTYPE::TYPE(if address.is_ipv4() { TYPE::A } else { TYPE::AAAA });
        let fitting = addresses(&name).into_iter().filter(|address| kind(address) == question.qtype);
        reply.answers.extend(fitting.map(|address| record(owner.clone(), address)));
    } else {
        reply.answers.clear();
        *reply.rcode_mut() = RCODE::NameError;
    }
    let bytes = |packet: &Packet<'_>| packet.build_bytes_vec_compressed().expect("a message");
    if transport == "udp" && bytes(&reply).len() > limit {
        reply.answers.clear();
        reply.set_flags(PacketFlag::TRUNCATION);
    }

    let mut messages = Vec::new();
    if name.starts_with("forged") {
        let other_name = Name::new_unchecked("pkg.test");
        for (id, name, address) in
            [(!query.id(), &question.qname, site(8)), (query.id(), &other_name, site(9))]
        {
            messages.push(bytes(&forgery(&reply, id, name, address)));
        }
        reply.additional_records.push(record(owner, site(10).into()));
    }
    messages.push(bytes(&reply));
    messages
}

fn forgery<'a>(like: &Packet<'a>, id: u16, name: &Name<'a>, address: Ipv4Addr) -> Packet<'a> {
    let mut forged = like.clone();
    forged.set_id(id);
    forged.questions[0].qname = name.clone();
    forged.answers = vec![record(name.clone(), address.into())];
    forged
}
