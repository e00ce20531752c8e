//! Finds the sandbox of a task, a socket or a cgroup.

use agent_common::{
    hook::Hook,
    programs::{self, ProgramId},
    sandbox::{self, FillableMap, Membership, NO_POLICY, SandboxState, Settings},
    shortcuts,
    violation::EventCounts,
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_NOEXIST},
    helpers::generated as helper,
};

use super::{cgroup_cache, grants::apply_grants, isolation};
use crate::{
    kernel::{self, Barrier, Cgroup, Task},
    maps::{
        ENROLLED, GUARDED_NETWORKS, POLICIES, PROOFS, SANDBOXES, SETTINGS_COPIES, Shared, TOTALS,
        counting_failure,
    },
    node,
};

/// Stands in for a policy that is missing from its map. It enforces, and has no rule that allows.
/// The verifier wants a global function's argument writable.
#[unsafe(link_section = ".data")]
static MISSING_POLICY: Settings = Settings::NOTHING_ALLOWED;
static NEW_STATE: SandboxState = SandboxState::NEW;

/// A sandbox and its current policy. The id is that of its cgroup.
pub struct Sandbox<'a> {
    pub id: u64,
    pub policy: &'a Settings,
}

const OUTSIDE: Membership = Membership { sandbox: 0, policy: NO_POLICY };

#[inline(always)]
fn search(ancestor: impl Fn(u32) -> u64, found: &mut Membership) -> u32 {
    let enrolment = |id| {
        let enrolment = Shared::in_map(&ENROLLED, &id).map(Shared::get);
        // What the agent wrote before this entry, such as the policy's rules, must be read after it.
        kernel::barrier();
        enrolment
    };
    *found = sandbox::find(ancestor, enrolment).unwrap_or(OUTSIDE);
    0
}

global_function! {
    fn search_current(found: &mut Membership;) -> u32 {
        let current = kernel::current_cgroup_id();
        if cgroup_cache::get(current, found, Barrier::for_this_machine()) {
            return 0;
        }
        cgroup_cache::fill(current, found, |found| {
            // The helper for a task's ancestors would look its cgroup up again for each level.
            let cgroup = Task::current().cgroup();
            search_cgroup(found, cgroup.0);
            cgroup.id()
        });
        0
    }
}

global_function! {
    fn search_cgroup(found: &mut Membership; cgroup: u64) -> u32 {
        search(|depth| Cgroup(cgroup).ancestor_id(node::cgroup_level(depth)), found)
    }
}

global_function! {
    fn search_network(found: &mut Membership; network: u32) -> u32 {
        let Some(network) = Shared::in_map(&GUARDED_NETWORKS, &network) else { return 0 };
        search(|level| network.view().ancestors.get(level as usize - 1).copied().unwrap_or(0), found);
        apply_grants(found)
    }
}

global_function! {
    fn search_packet(found: &mut Membership; packet: *mut __sk_buff, cgroup: u64) -> u32 {
        if cgroup_cache::get(cgroup, found, Barrier::for_this_machine()) {
            return 0;
        }
        cgroup_cache::fill(cgroup, found, |found| {
            // SAFETY: `packet` is the program's context, and the helper accepts any level.
            search(|depth| unsafe { helper::bpf_skb_ancestor_cgroup_id(packet, node::cgroup_level(depth).cast_signed()) }, found);
            cgroup
        });
        0
    }
}

impl Sandbox<'_> {
    #[inline(always)]
    fn found_by(search: impl FnOnce(&mut Membership) -> u32) -> Option<Self> {
        let mut found = OUTSIDE;
        search(&mut found);
        if found.sandbox == 0 {
            return None;
        }
        let copy = SETTINGS_COPIES
            .get(shortcuts::settings_slot(found.policy))
            .filter(|copy| copy.key == found.policy);
        // SAFETY: the agent never changes an entry, and removes one only after all its readers are done.
        let policy = copy.or_else(|| unsafe { POLICIES.get(found.policy) }).unwrap_or(&MISSING_POLICY);
        Some(Self { id: found.sandbox, policy })
    }

    #[inline(always)]
    pub fn current() -> Option<Self> {
        Self::found_by(|found| search_current(found))
    }

    #[inline(always)]
    pub fn of_packet(packet: *mut __sk_buff) -> Option<Self> {
        // SAFETY: `packet` is the program's context. A socket never changes its cgroup.
        let cgroup = unsafe { helper::bpf_skb_cgroup_id(packet) };
        // Every packet of the host comes here twice, so the usual case makes no call. Barriers are left to the call,
        // as the packet programs' own stack has no space for them.
        let barrier = Barrier::for_this_machine();
        Self::found_by(|found| {
            let is_cached = !barrier.is_needed && cgroup_cache::get(cgroup, found, barrier);
            if is_cached { 0 } else { search_packet(found, packet, cgroup) }
        })
    }

    #[inline(always)]
    pub fn of_network(namespace: u32) -> Option<Self> {
        Self::found_by(|found| search_network(found, namespace))
    }

    /// The policy is the sandbox's own, without its grants.
    #[inline(always)]
    pub fn of(cgroup: Cgroup) -> Option<Self> {
        Self::found_by(|found| search_cgroup(found, cgroup.0))
    }

    /// The key of a run's policy, without its grants. A run's cgroup has an entry of its own.
    #[inline(always)]
    pub fn own_policy_of_run(&self) -> u64 {
        Shared::in_map(&ENROLLED, &self.id).map_or(NO_POLICY, |enrolment| enrolment.view().own)
    }

    /// The sandbox with the network rules that also hold for a listed program. Without those, it is unchanged.
    #[inline(always)]
    pub fn for_program(self, program: ProgramId) -> Self {
        // SAFETY: as in `found_by`.
        let policy = unsafe { POLICIES.get(programs::policy_key(self.policy.key, program)) };
        Self { policy: policy.unwrap_or(self.policy), ..self }
    }

    #[inline(always)]
    pub fn contains(&self, cgroup: Cgroup) -> bool {
        id_of(cgroup) == self.id
    }

    #[inline(always)]
    pub fn is_isolated(&self) -> bool {
        isolation::may_be_any() && isolation::has_isolation(self.id) == 1
    }

    /// The policy as a raw pointer, for a global function, which can take it only as an argument of its own.
    #[inline(always)]
    pub fn policy_pointer(&self) -> *mut Settings {
        core::ptr::from_ref(self.policy).cast_mut()
    }

    /// Its counters and rate limits, created on first use. `None` only if the node has too many sandboxes, or
    /// no memory.
    #[inline(always)]
    pub fn state(&self) -> Option<Shared<SandboxState>> {
        Shared::in_map(&SANDBOXES, &self.id).or_else(|| {
            // Losing a race to another CPU is as good as winning it.
            #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
            counting_failure(
                FillableMap::Sandboxes,
                SANDBOXES.insert(self.id, &NEW_STATE, BPF_NOEXIST.into()),
            );
            Shared::in_map(&SANDBOXES, &self.id)
        })
    }

    /// The counters of its policy.
    #[inline(always)]
    pub fn totals(&self) -> Option<Shared<EventCounts>> {
        Shared::in_map(&TOTALS, &{ self.policy.ledger })
    }

    /// Returns whether this is the agent's self-test sandbox, and if so records that `hook` ran.
    #[inline(always)]
    pub fn record_self_test(&self, hook: Hook) -> bool {
        let is_self_test = self.policy.has(Settings::SELF_TEST);
        if is_self_test && let Some(hits) = Shared::in_array(&PROOFS, hook as u32) {
            hits.add(1);
        }
        is_self_test
    }
}

/// The id of the sandbox that contains a cgroup, or 0 outside every sandbox.
#[inline(always)]
pub fn id_of(cgroup: Cgroup) -> u64 {
    let mut found = OUTSIDE;
    search_cgroup(&raw mut found, cgroup.0);
    found.sandbox
}
