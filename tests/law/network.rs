//! No socket unless the network is allowed, and for an agent never one of the host's Unix sockets.

use std::any::Any;
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use super::*;

pub struct Servers {
    /// Ways to reach them. The first two use IP.
    pub attempts: Vec<String>,
    _sockets: Box<dyn Any>,
}

impl Servers {
    pub fn bind(world: &World) -> Self {
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let name = world.path("abstract").to_str().unwrap().to_owned();
        let unix = (
            UnixListener::bind(world.path("out/stream")).unwrap(),
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap(),
            UnixDatagram::bind(world.path("out/datagram")).unwrap(),
        );
        let attempts = [
            format!(r#"s.socket().connect(("127.0.0.1", {}))"#, tcp.local_addr().unwrap().port()),
            format!(r#"s.socket(type=s.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", {}))"#, udp.local_addr().unwrap().port()),
            r#"s.socket(s.AF_UNIX).connect("@out/stream")"#.to_owned(),
            format!(r#"s.socket(s.AF_UNIX).connect("\0{name}")"#),
            r#"s.socketpair(type=s.SOCK_DGRAM)[0].sendto(b"x", "@out/datagram")"#.to_owned(),
            r#"s.socketpair(type=s.SOCK_RAW)[0].sendto(b"x", "@out/datagram")"#.to_owned(),
        ];
        Self { attempts: attempts.iter().map(|code| python(code)).collect(), _sockets: Box::new((tcp, udp, unix)) }
    }
}

#[test]
fn an_agent_has_no_network() {
    let mut trial = Trial::new();
    let servers = Servers::bind(&trial.world);
    trial.forbids(&servers.attempts);
    let pair = [python(r#"a, b = s.socketpair(); a.send(b"x"); b.recv(1)"#)];
    assert_eq!(trial.by_agent(&pair, "", "", ANY_PROGRAM), pair);
}

#[test]
fn there_is_no_ring_to_open_a_socket_through() {
    let setup = format!("ctypes.CDLL(None).syscall({}, 1, ctypes.create_string_buffer(120))", libc::SYS_io_uring_setup);
    let mut trial = Trial::new();
    // Many hosts turn it off.
    let possible = trial.by_command(&[python(&format!("exit({setup} < 0)"))], "", "");
    trial.forbids(&possible);
}

#[test]
fn a_flow_or_a_station_can_allow_ip_and_no_more() {
    let mut trial = Trial::new();
    let Servers { attempts, _sockets } = Servers::bind(&trial.world);
    let allowing = format!("{ANY_PROGRAM}, network_egress: allow");
    assert_eq!(trial.by_agent(&attempts, "", "", &allowing), attempts[..2]);
    assert_eq!(trial.by_agent(&attempts, "", "network_egress: allow", ANY_PROGRAM), attempts[..2]);
    assert_eq!(trial.by_agent(&attempts, "", "network_egress: deny", &allowing), NONE);
}

#[test]
fn denying_it_binds_a_plain_command_too() {
    let mut trial = Trial::new();
    let Servers { attempts, _sockets } = Servers::bind(&trial.world);
    assert_eq!(trial.by_command(&attempts, "", "network_egress: deny"), NONE);
    assert_eq!(trial.by_command(&attempts, "", "network_egress: deny, unconfined: true"), NONE);
    assert_eq!(trial.by_command(&attempts, "", ""), attempts);
}
