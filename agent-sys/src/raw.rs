//! The unsafe calls that set processes and descriptors up.

use std::{
    ffi::{c_int, c_void},
    io, mem,
    net::{Ipv4Addr, UdpSocket},
    os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicI32, Ordering},
};

use rustix::{
    io::ioctl_fionbio,
    process::Signal,
    thread::{UnshareFlags, unshare_unsafe},
};
use tokio::io::{Interest, unix::AsyncFd};

pub(super) fn checked(result: impl Into<i64>) -> io::Result<i64> {
    Some(result.into()).filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

pub fn enter_private_namespaces() -> io::Result<()> {
    // SAFETY: the descriptor table stays shared, so no thread sees a descriptor change.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC) }?)
}

/// Brings up the loopback device of a new network namespace, with one more address.
pub fn set_up_loopback(extra: Ipv4Addr) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let configure = |name: &[u8], request, value| {
        let mut interface = libc::ifreq { ifr_name: [0; _], ifr_ifru: value };
        interface.ifr_name.iter_mut().zip(name).for_each(|(slot, &byte)| *slot = byte as libc::c_char);
        // SAFETY: both requests read one `ifreq`.
        checked(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw const interface) }).map(drop)
    };
    let mut address = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: [0; _] };
    address.sa_data[2..6].copy_from_slice(&extra.octets().map(|byte| byte as libc::c_char));
    configure(b"lo", libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ })?;
    configure(b"lo:1", libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr: address })
}

/// Makes this thread's writes past `RLIMIT_FSIZE` fail, where they would kill the process.
pub fn survive_file_size_limit() {
    // SAFETY: a set of zeroes is the empty one, and both calls use only that set.
    unsafe {
        let mut signals: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&raw mut signals, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, ptr::null_mut());
    }
}

/// Must be called inside a tokio runtime.
pub fn watch_readable(descriptor: BorrowedFd<'_>) -> io::Result<AsyncFd<OwnedFd>> {
    let own = descriptor.try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
}

/// The end of the `SignalQueue` that the handler writes. It is never closed.
static ARRIVALS: AtomicI32 = AtomicI32::new(-1);

/// Caught signals in their order and with their senders, neither of which tokio keeps. A process has one.
pub struct SignalQueue(AsyncFd<OwnedFd>);

#[derive(Clone, Copy)]
pub struct Arrival {
    pub signal: Signal,
    /// As a terminal's are.
    pub is_from_kernel: bool,
}

impl SignalQueue {
    /// Must be called inside a tokio runtime.
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        ioctl_fionbio(&reader, true)?;
        ioctl_fionbio(&writer, true)?;
        ARRIVALS.store(writer.into_raw_fd(), Ordering::SeqCst);
        watch_readable(reader.as_fd()).map(Self)
    }

    pub fn catch(&self, signal: Signal) -> io::Result<()> {
        set_action(signal, note_arrival as *const () as libc::sighandler_t)
    }

    pub fn release(&self, signal: Signal) -> io::Result<()> {
        set_action(signal, libc::SIG_DFL)
    }

    /// Lets a caught signal do what it would have done. After a stop, this returns on CONT.
    pub fn yield_to(&self, signal: Signal) -> io::Result<()> {
        self.release(signal)?;
        // SAFETY: it takes no pointer, and runs no handler.
        unsafe { libc::raise(signal.as_raw()) };
        self.catch(signal)
    }

    pub fn take(&self) -> Option<Arrival> {
        let mut record = [0; 2];
        rustix::io::read(self.0.get_ref(), &mut record).ok()?;
        Some(Arrival { signal: Signal::from_named_raw(record[0].into())?, is_from_kernel: record[1] == 1 })
    }

    /// Safe to cancel.
    pub async fn next(&self) -> io::Result<Arrival> {
        self.0.async_io(Interest::READABLE, |_| self.take().ok_or(io::ErrorKind::WouldBlock.into())).await
    }
}

fn set_action(signal: Signal, handler: libc::sighandler_t) -> io::Result<()> {
    // SAFETY: zeroes are an action with no flags and an empty mask.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) = (handler, libc::SA_SIGINFO | libc::SA_RESTART);
    // SAFETY: the handler is the default, or `note_arrival`, which may interrupt anything.
    checked(unsafe { libc::sigaction(signal.as_raw(), &raw const action, ptr::null_mut()) }).map(drop)
}

extern "C" fn note_arrival(number: c_int, details: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: under SA_SIGINFO the kernel gives the details. The one call is safe in a handler, and
    // the interrupted code gets its errno back.
    unsafe {
        let record = [number as u8, u8::from((*details).si_code == libc::SI_KERNEL)];
        let errno = *libc::__errno_location();
        libc::write(ARRIVALS.load(Ordering::SeqCst), record.as_ptr().cast(), record.len());
        *libc::__errno_location() = errno;
    }
}

/// The C library keeps what was freed, and reading the kernel's BTF frees a great deal.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::malloc_trim(0)
    };
}
