//! The programs' object, which is built twice: for kernels that let it read their memory with plain loads, and for 6.1.

use std::os::fd::RawFd;

use agent_api::hex;
use agent_common::layout::placeholder;
use agent_sys::Sha256;

use super::btf::Cast;

static PORTABLE: &[u8] = aya::include_bytes_aligned!("../../bpf/paddock.bpf.o");
static DIRECT: &[u8] = aya::include_bytes_aligned!("../../bpf/paddock-direct.bpf.o");

const CALL: u8 = 0x85;
const WIDE_MOVE: u8 = 0x18;
const MOVES: [u8; 2] = [0xb4, 0xb7];
/// In a call's registers: its number is a kernel function's BTF id.
const KERNEL_FUNCTION: u8 = 0x20;

/// Equal for two builds only if their programs and maps are the same.
pub fn object_id() -> String {
    let mut hash = Sha256::default();
    hash.update(PORTABLE);
    hash.update(DIRECT);
    hex(&hash.finish()[..6])
}

/// `arrays` has a descriptor for each of `placeholder::ARRAYS`.
pub fn object(cast: Option<Cast>, arrays: &[RawFd]) -> Vec<u8> {
    let mut bytes = if cast.is_some() { DIRECT } else { PORTABLE }.to_vec();
    let descriptors = Vec::from_iter(placeholder::ARRAYS.map(placeholder::of_array).into_iter().zip(arrays));
    // An object's sections of code begin at whole instructions.
    for [code, registers, _, _, number @ ..] in bytes.as_chunks_mut::<8>().0 {
        match (u32::from_le_bytes(*number), cast) {
            (placeholder::CAST, Some(cast)) if *code == CALL => {
                (*registers, *number) = (KERNEL_FUNCTION, cast.function.to_le_bytes())
            }
            (placeholder::WORD_TYPE, Some(cast)) if MOVES.contains(code) => {
                *number = cast.word_type.to_le_bytes()
            }
            (found, _) if *code == WIDE_MOVE => {
                if let Some((_, descriptor)) = descriptors.iter().find(|(array, _)| *array == found) {
                    *number = descriptor.to_le_bytes();
                }
            }
            _ => {}
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_placeholder_is_left_in_either_object() {
        let count = |bytes: &[u8], number: u32| {
            bytes.windows(4).filter(|found| *found == number.to_le_bytes()).count()
        };
        let objects = [Some(Cast { function: 1, word_type: 2 }), None]
            .map(|cast| object(cast, &[3; placeholder::ARRAYS.len()]));
        let arrays = placeholder::ARRAYS.map(placeholder::of_array);
        for number in [placeholder::CAST, placeholder::WORD_TYPE].into_iter().chain(arrays) {
            assert!(count(DIRECT, number) > 0);
            assert_eq!(objects.each_ref().map(|object| count(object, number)), [0, 0]);
        }
    }
}
