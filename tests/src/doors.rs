//! The ways into a guest that has a network card. They lead only inwards, from the host's loopback.

use std::{
    io,
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use crate::HOST;

pub const CARD: &str = "10.0.2.15";
/// It leads on to the daemon's usual place, on the guest's loopback.
const RELAY: u16 = 9745;

pub fn open_doors() {
    HOST.sh(&format!("modprobe virtio_net; ip address add {CARD}/24 dev eth0; ip link set eth0 up"));
    let listener = TcpListener::bind((CARD, RELAY)).expect("the card has its address");
    thread::spawn(move || {
        for visitor in listener.incoming().flatten() {
            thread::spawn(move || {
                let daemon = TcpStream::connect("127.0.0.1:9744")?;
                thread::scope(|scope| {
                    scope.spawn(|| pour(&visitor, &daemon));
                    pour(&daemon, &visitor)
                })
            });
        }
    });
}

fn pour(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let _ = to.set_nodelay(true).and_then(|()| io::copy(&mut from, &mut to));
    to.shutdown(Shutdown::Write)
}
