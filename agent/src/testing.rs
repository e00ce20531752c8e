//! Helpers that the tests of several modules share.

use std::time::Duration;

/// Polls until the condition holds, and panics after two minutes.
pub async fn until(what: &str, holds: impl AsyncFn() -> bool) {
    for _ in 0..6000 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("never saw {what}");
}
