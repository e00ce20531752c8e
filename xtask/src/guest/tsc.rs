//! The frequency of the guest's time stamp counter, which under QEMU is the host's.
//!
//! On a busy host the guest kernel's own calibration can be wrong several times over. All its timeouts then expire early.

/// The kernel parameter that replaces the calibration.
#[cfg(target_arch = "x86_64")]
pub fn boot_parameter() -> &'static str {
    use std::{
        sync::LazyLock,
        thread,
        time::{Duration, Instant},
    };

    #[expect(unsafe_code, reason = "the standard library has no safe form of it")]
    fn sample() -> (Instant, u64) {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() })
    }

    static PARAMETER: LazyLock<String> = LazyLock::new(|| {
        let (start, first) = sample();
        thread::sleep(Duration::from_millis(250));
        let (end, last) = sample();
        format!("tsc_early_khz={}", u128::from(last - first) * 1000 / (end - start).as_micros())
    });
    &PARAMETER
}

/// Other hosts have no such counter to measure.
#[cfg(not(target_arch = "x86_64"))]
pub fn boot_parameter() -> &'static str {
    ""
}
