//! The script that the mock of a model's API follows, and the requests that it got.

use std::fs;

use serde_json::{Value, json};

const SCRIPT: &str = "/run/model-script.json";
const REQUESTS: &str = "/run/model-requests";

pub struct MockModel;

impl MockModel {
    /// Makes the model call these tools in turn, each with its input, and then say "all done".
    pub fn script(steps: &[(&str, Value)]) {
        fs::write(SCRIPT, json!(steps).to_string()).expect("a file");
        let _ = fs::remove_dir_all(REQUESTS);
        fs::create_dir(REQUESTS).expect("a directory");
    }

    /// For the server: keeps a request that has this many tool results, and returns the next call.
    pub fn step(results: usize, request: &Value) -> Option<(String, Value)> {
        fs::write(format!("{REQUESTS}/{results}"), request.to_string()).expect("a file");
        let steps: Vec<(String, Value)> = serde_json::from_slice(&fs::read(SCRIPT).ok()?).ok()?;
        steps.into_iter().nth(results)
    }

    /// The request that held the results of this many calls.
    #[track_caller]
    pub fn request(results: usize) -> String {
        fs::read_to_string(format!("{REQUESTS}/{results}")).expect("the agent got that far")
    }
}
