//! The programs' object, which is built twice: for kernels that let it read their memory with plain loads, and for 6.1.

use std::borrow::Cow;

use agent_common::layout::placeholder;
use sha2::{Digest, Sha256};

use super::btf::Cast;
use crate::model::hex;

static PORTABLE: &[u8] = aya::include_bytes_aligned!("../../bpf/paddock.bpf.o");
static DIRECT: &[u8] = aya::include_bytes_aligned!("../../bpf/paddock-direct.bpf.o");

const CALL: u8 = 0x85;
const MOVES: [u8; 2] = [0xb4, 0xb7];
/// In a call's registers: its number is a kernel function's BTF id.
const KERNEL_FUNCTION: u8 = 0x20;

/// Equal for two builds only if their programs and maps are the same.
pub fn object_id() -> String {
    hex(&Sha256::new_with_prefix(PORTABLE).chain_update(DIRECT).finalize()[..6])
}

pub fn object(cast: Option<Cast>) -> Cow<'static, [u8]> {
    let Some(Cast { function, word_type }) = cast else { return PORTABLE.into() };
    let mut bytes = DIRECT.to_vec();
    // An object's sections of code begin at whole instructions.
    for [code, registers, _, _, number @ ..] in bytes.as_chunks_mut::<8>().0 {
        match u32::from_le_bytes(*number) {
            placeholder::CAST if *code == CALL => {
                (*registers, *number) = (KERNEL_FUNCTION, function.to_le_bytes())
            }
            placeholder::WORD_TYPE if MOVES.contains(code) => *number = word_type.to_le_bytes(),
            _ => {}
        }
    }
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_placeholder_is_left_in_either_object() {
        let count = |bytes: &[u8], number: u32| {
            bytes.windows(4).filter(|found| *found == number.to_le_bytes()).count()
        };
        for number in [placeholder::CAST, placeholder::WORD_TYPE] {
            assert!(count(DIRECT, number) > 100);
            assert_eq!(
                [Some(Cast { function: 1, word_type: 2 }), None].map(|cast| count(&object(cast), number)),
                [0, 0]
            );
        }
    }
}
