//! Finds the *requested destination*: the one that the workload passed to `connect` or `sendmsg`. Policies
//! apply to it, and not to the address in the packet.
//!
//! Two things can change a destination on its way, in this order:
//!
//! 1. Another sock_addr program, such as a socket load balancer, which may run before or after Paddock's.
//!    `syscalls` and `connects` undo that.
//! 2. NAT in the socket's network namespace, which a TCP socket's peer or a datagram's conntrack entry undoes.
//!
//! Where a packet cannot be paired with its request for certain, it keeps the address that it has. So a race
//! can make a service unreachable, but cannot pass one destination off as another.

pub mod addresses;
pub mod connects;
pub mod packets;
pub mod syscalls;
