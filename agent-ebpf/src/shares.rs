//! Keeps one sandbox from crowding the others out of the maps that they share.

use agent_common::{leases::LeaseKey, limits, network::FlowKey, sandbox::Window};
use aya_ebpf::bindings::BPF_NOEXIST;

use crate::{
    kernel,
    maps::{FLOWS, HINTS, LEASES, NOTES, PLACES, Shared},
    sandbox::take_turn,
};

#[derive(Clone, Copy)]
pub enum Store {
    Leases,
    Hints,
    Flows,
}

/// What a sandbox has added so far.
#[repr(C)]
pub struct Notes {
    window: Window,
    entries: [u64; 3],
}

#[repr(C)]
pub struct Place {
    sandbox: u64,
    store: u32,
    index: u32,
}

/// A key of any of the stores.
pub type Occupant = [u64; 4];
const _: () =
    assert!(size_of::<LeaseKey>() == size_of::<Occupant>() && size_of::<FlowKey>() == size_of::<Occupant>());

static NO_NOTES: Notes = Notes { window: Window { started: 0, used: 0 }, entries: [0; _] };
static NOBODY: Occupant = [0; _];

#[inline(always)]
fn notes_of(sandbox: u64) -> Option<Shared<Notes>> {
    Shared::in_lru(&NOTES, &sandbox).or_else(|| {
        // Losing a race to another CPU is as good as winning it.
        let _ = NOTES.insert(sandbox, &NO_NOTES, BPF_NOEXIST.into());
        Shared::in_lru(&NOTES, &sandbox)
    })
}

verified_once! {
    /// Returns 1 if the sandbox may add an entry that is soon used, and so needs only to last a moment.
    pub fn may_note(; sandbox: u64) -> u32 {
        let turn = |notes: Shared<Notes>| take_turn(notes.part(|notes| &mut notes.window), kernel::now(), limits::NOTES_PER_SECOND);
        notes_of(sandbox).is_none_or(turn).into()
    }
}

/// Call it before adding an entry that must last. Past its share, a sandbox loses its own oldest.
#[inline(always)]
pub fn make_room<K>(store: Store, key: &K, sandbox: u64) {
    take_place(core::ptr::from_ref(key).cast_mut().cast(), sandbox, store as u32);
}

verified_once! {
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
    fn take_place(newcomer: &mut Occupant; sandbox: u64, store: u32) -> u32 {
        let Some(notes) = notes_of(sandbox) else { return 0 };
        let (entries, size) = match store {
            _ if store == Store::Leases as u32 => (notes.part(|notes| &mut notes.entries[0]), limits::LEASES),
            _ if store == Store::Hints as u32 => (notes.part(|notes| &mut notes.entries[1]), limits::HINTS),
            _ => (notes.part(|notes| &mut notes.entries[2]), limits::FLOWS),
        };
        let index = entries.fetch_add(1) as u32 % (size / limits::SHARES) as u32;
        let place = &Place { sandbox, store, index };
        let _ = PLACES.insert(place, &NOBODY, BPF_NOEXIST.into());
        let Some(occupant) = Shared::in_lru(&PLACES, place) else { return 0 };
        // SAFETY: the keys have an occupant's size, and any bytes make them valid.
        let _ = unsafe {
            match store {
                _ if store == Store::Leases as u32 => LEASES.remove(&*occupant.pointer().cast()),
                _ if store == Store::Hints as u32 => HINTS.remove(&*occupant.pointer().cast()),
                _ => FLOWS.remove(&*occupant.pointer().cast()),
            }
        };
        occupant.change(|occupant| *occupant = *newcomer);
        0
    }
}
