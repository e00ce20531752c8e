//! The scrubber by itself.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::{collection::vec, prelude::*, sample::select};

use super::{rig::SECRET, seeded};
use crate::{forms::Forms, limits::HELD_WORD_BYTES, scrub::Scrubber};

fn scrubber(secret: &str) -> Scrubber {
    Scrubber::new(vec![Arc::new(Forms::of([secret]))])
}

fn scrub(secret: &str, text: &str) -> String {
    let mut scrubber = scrubber(secret);
    String::from_utf8([scrubber.push(text.as_bytes()), scrubber.finish()].concat()).unwrap()
}

#[test]
fn the_usual_escapes_are_masked() {
    for echo in [
        "SK-TEST/0123+456789=ABC",
        "sk-Test%2F0123%2B456789%3Dabc",
        "sk-Test/0123%2b456789%3dabc",
        r"sk-Test\/0123+456789=abc",
        r"sk-Test/0123\u002B456789=abc",
        r"sk-Test/0123+456789\u003dabc",
    ] {
        assert_eq!(scrub(SECRET, &format!("<{echo}>")), format!("<{}>", "*".repeat(echo.len())));
    }
}

#[test]
fn a_line_never_waits_and_an_unfinished_word_waits_for_the_next_piece_or_the_end() {
    let mut scrubber = scrubber(SECRET);
    assert_eq!(scrubber.push(b"data: sk-Te\n"), "data: sk-Te\n");
    assert_eq!(scrubber.push(b"one tw"), "one ");
    assert_eq!(scrubber.push(b"o three"), "two ");
    assert_eq!(scrubber.finish(), "three");
}

#[test]
fn what_waits_is_bounded_and_the_same_for_a_right_guess_and_a_wrong_one() {
    let endless = "x".repeat(10_000) + "sk-Te";
    for secret in [SECRET, "sk-Tx-is-another", &"\"<".repeat(50)] {
        assert_eq!(scrubber(secret).push(b"try sk-Te"), "try ");
        assert_eq!(scrubber(secret).push(endless.as_bytes()).len(), endless.len() - HELD_WORD_BYTES);
    }
}

#[test]
fn a_secret_longer_than_what_usually_waits_is_masked_across_pieces() {
    let secret = "k".repeat(2 * HELD_WORD_BYTES) + "!";
    let (mut scrubber, (start, end)) = (scrubber(&secret), secret.as_bytes().split_at(secret.len() - 1));
    let output = [scrubber.push(start), scrubber.push(end), scrubber.finish()].concat();
    assert_eq!(output, "*".repeat(secret.len()).as_bytes());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn pieces_change_nothing(
        secret in select(&["abababab", "ab ab/\"ab", SECRET][..]),
        parts in vec((0..30_usize, select(&["", "a", "b", " ", "\n", "é"][..])), 0..12),
        cuts in vec(1..20_usize, 1..10),
    ) {
        let text: String = parts.iter().flat_map(|&(length, filler)| [&secret[..length.min(secret.len())], filler]).collect();
        let (mut scrubber, mut rest, mut output) = (scrubber(secret), text.as_bytes(), Vec::new());
        for &length in cuts.iter().cycle().take(text.len()) {
            output.extend(scrubber.push(rest.split_off(..length.min(rest.len())).unwrap()));
        }
        output.extend(scrubber.finish());
        let mut expected = text.clone().into_bytes();
        for at in (0..text.len()).filter(|&at| text.as_bytes()[at..].starts_with(secret.as_bytes())) {
            expected[at..at + secret.len()].fill(b'*');
        }
        prop_assert_eq!(output, expected);
    }

    #[test]
    fn what_real_encoders_write_is_masked(secret in vec(b' '..=b'~', 8..24), before in 0..6_usize) {
        let secret = String::from_utf8(secret).unwrap();
        let json = serde_json::to_string(&secret).unwrap();
        for echo in [&json[1..json.len() - 1], &utf8_percent_encode(&secret, NON_ALPHANUMERIC).to_string()] {
            prop_assert_eq!(scrub(&secret, echo), "*".repeat(echo.len()));
        }
        let base64 = STANDARD.encode(format!("{}{secret}!", "x".repeat(before)));
        // At each end one digit is shared with a neighbour.
        prop_assert!(scrub(&secret, &base64).matches('*').count() >= secret.len() * 8 / 6 - 1);
    }
}
