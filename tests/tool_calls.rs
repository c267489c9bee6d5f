//! Function calling in each API, whole and streamed, against a gateway that refuses a malformed conversation.

use std::time::Duration;

use conduit_adapters::models::HttpModels;
use conduit_engine::services::{Endpoint, Fault, ModelRequest, Models, Reply, ToolResult, ToolSpec, Turn, Wanted};
use serde_json::json;

use crate::support::World;
use crate::support::gateway::{Answer, Call, Gateway, KEY};
use crate::support::modelled::failure;

struct Conversation {
    gateway: Gateway,
    endpoint: Endpoint,
    request: ModelRequest,
}

impl Conversation {
    fn in_every_form(script: fn(&Call) -> Answer) -> impl Iterator<Item = Self> {
        [("openai", false), ("openai", true), ("anthropic", false), ("anthropic", true)].into_iter().map(
            move |(protocol, streams)| {
                let gateway = World::new().gateway(script);
                let base_url = format!("{}/v1", gateway.url);
                let parameters = json!({"type": "object", "properties": {"path": {"type": "string"}}});
                let request = ModelRequest {
                    model: "m".into(),
                    system: "Be brief.".into(),
                    prompt: "Rules. Card.".into(),
                    stable_bytes: 6,
                    images: vec![],
                    tools: vec![ToolSpec { name: "Read", description: "Reads a file.".into(), parameters }],
                    turns: vec![],
                    wanted: Wanted::Text,
                    params: [("stream".to_owned(), json!(streams))].into_iter().collect(),
                    timeout: Duration::from_secs(60),
                    idempotency_key: "k".into(),
                };
                let endpoint = Endpoint { protocol: protocol.into(), base_url, api_key: Some(KEY.into()) };
                Self { gateway, endpoint, request }
            },
        )
    }

    fn ask(&self) -> Result<Reply, Fault> {
        HttpModels::default().call(&self.endpoint, &self.request)
    }

    /// Asks, and answers the reply with these results and whether each is an error.
    fn turn(&mut self, results: &[(&str, bool)], remark: &str) -> Reply {
        let reply = self.ask().unwrap();
        let results = results.iter().map(|&(text, is_error)| ToolResult { text: text.into(), is_error }).collect();
        self.request.turns.push(Turn { reply: reply.clone(), results, remark: remark.into() });
        reply
    }
}

#[test]
fn calls_results_and_reasoning_make_the_round_trip() {
    for mut talk in Conversation::in_every_form(|call| match call.turn {
        0 => Answer::tools(&[("Read", json!({"path": "ä.txt"})), ("Read", json!({}))]).thinking("Look at both."),
        1 => Answer::raw_tool("Read", "{\"path\": "),
        2 => Answer::text(""),
        _ => Answer::text("Done."),
    }) {
        let calls = talk.turn(&[("one", false), ("", true)], "").tool_calls;
        let calls: Vec<_> = calls.iter().map(|call| (&*call.name, &*call.arguments)).collect();
        assert_eq!(calls, [("Read", r#"{"path":"ä.txt"}"#), ("Read", "{}")]);
        assert_eq!(talk.turn(&[("not JSON", true)], "Hurry.").tool_calls[0].arguments, "{\"path\": ");
        assert_eq!(talk.turn(&[], "Say something.").tool_calls, []);
        assert_eq!(talk.ask().unwrap().text, "Done.");

        let [first, second, third, last] = talk.gateway.calls().try_into().unwrap();
        let is_anthropic = talk.endpoint.protocol == "anthropic";
        let results: Vec<_> = second.results.iter().map(|result| (&*result.text, result.is_error)).collect();
        assert_eq!(results, [("one", is_anthropic.then_some(false)), ("(empty)", is_anthropic.then_some(true))]);
        assert_eq!([&second.remark, &third.remark, &last.remark], ["", "Hurry.", "Say something."]);
        assert_eq!((&*last.prompt, last.results.len(), last.all_results.len()), ("Rules. Card.", 0, 3));
        assert_eq!(first.tools, ["Read"]);
        if is_anthropic {
            assert_eq!(first.body["max_tokens"], 16384);
            assert_eq!(last.body["messages"][6]["content"][0]["cache_control"]["type"], "ephemeral");
        }
    }
}

#[test]
fn a_server_without_tools_says_so_and_can_hold_a_conversation_in_text() {
    for mut talk in Conversation::in_every_form(|call| match call.tools.len() {
        0 => Answer::text(format!("heard {}", call.remark)).thinking("Hm."),
        _ => failure(400, "api_error", "registry.ollama.ai/library/m:latest does not support tools"),
    }) {
        assert!(matches!(talk.ask(), Err(Fault::NoTools(_))));
        talk.request.tools.clear();
        assert!(talk.turn(&[], "this").echo.is_null());
        assert_eq!(talk.turn(&[], "that").text, "heard this");
        assert_eq!(talk.ask().unwrap().text, "heard that");
    }
}

#[test]
fn a_call_left_unanswered_is_refused() {
    for mut talk in Conversation::in_every_form(|_| Answer::tools(&[("Read", json!({})), ("Read", json!({}))])) {
        talk.turn(&[("one", false)], "");
        assert!(matches!(talk.ask(), Err(Fault::Invalid(words)) if words.contains("tool_")));
    }
}
