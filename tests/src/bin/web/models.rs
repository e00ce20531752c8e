//! Mocks of Anthropic's, OpenAI's and Google's streaming APIs. Each follows the script of `MockModel`.

use paddock_tests::MockModel;
use serde_json::{Value, json};

use crate::routes::OK;

const DONE: &str = "all done";

/// Returns the whole response.
pub fn answer(path: &str, is_upgrade: bool, body: &str) -> String {
    let request = &serde_json::from_str(body).unwrap_or(Value::Null);
    let events = match path {
        _ if is_upgrade => {
            return "HTTP/1.1 426 Upgrade Required\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
                .to_owned();
        }
        "/v1/messages" => anthropic(request),
        _ if path.ends_with("/responses") => openai(request),
        _ if path.ends_with(":streamGenerateContent") => vec![google(request)],
        _ => {
            let body =
                if path.ends_with("/models") { json!({ "models": [], "data": [] }) } else { json!({}) };
            return format!("{OK}Content-Type: application/json\r\n\r\n{body}");
        }
    };
    let event = |data: &Value| {
        data["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default()
            + &format!("data: {data}\n\n")
    };
    format!("{OK}Content-Type: text/event-stream\r\n\r\n{}", String::from_iter(events.iter().map(event)))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The next call's id, tool and input. A request without tools is a side request, such as for a title.
fn next_call(request: &Value, results: usize, has_tools: bool) -> Option<(String, String, Value)> {
    let (tool, input) = has_tools.then(|| MockModel::step(results, request))??;
    Some((format!("call_{results}"), tool, input))
}

fn anthropic(request: &Value) -> Vec<Value> {
    let blocks = items(&request["messages"]).flat_map(|message| items(&message["content"]));
    let results = blocks.filter(|block| block["type"] == "tool_result").count();
    let (block, delta, reason) = match next_call(request, results, items(&request["tools"]).count() > 0) {
        Some((id, name, input)) => (
            json!({ "type": "tool_use", "id": id, "name": name, "input": {} }),
            json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
            "tool_use",
        ),
        None => {
            (json!({ "type": "text", "text": "" }), json!({ "type": "text_delta", "text": DONE }), "end_turn")
        }
    };
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let message = json!({ "id": format!("msg_{results}"), "type": "message", "role": "assistant", "model": request["model"], "content": [], "usage": usage });
    vec![
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ]
}

/// A tool whose input is a string takes free text.
fn openai(request: &Value) -> Vec<Value> {
    let is_result = |item: &&Value| item["type"].as_str().is_some_and(|kind| kind.ends_with("call_output"));
    let results = items(&request["input"]).filter(is_result).count();
    let item = match next_call(request, results, request.to_string().contains("\"parameters\"")) {
        Some((id, name, Value::String(input))) => {
            json!({ "type": "custom_tool_call", "call_id": id, "name": name, "input": input })
        }
        Some((id, name, input)) => {
            json!({ "type": "function_call", "call_id": id, "name": name, "arguments": input.to_string() })
        }
        None => {
            json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": DONE }] })
        }
    };
    let response = json!({ "id": format!("resp_{results}") });
    vec![
        json!({ "type": "response.created", "response": response }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": response }),
    ]
}

fn google(request: &Value) -> Value {
    let parts = items(&request["contents"]).flat_map(|content| items(&content["parts"]));
    let results = parts.filter(|part| part.get("functionResponse").is_some()).count();
    let part = match next_call(request, results, items(&request["tools"]).count() > 0) {
        Some((_, name, args)) => json!({ "functionCall": { "name": name, "args": args } }),
        None => json!({ "text": DONE }),
    };
    json!({ "candidates": [{ "content": { "role": "model", "parts": [part] }, "finishReason": "STOP" }] })
}
