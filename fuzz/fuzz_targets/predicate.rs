//! Any text is refused or has a value, which `!` reverses. Run it with `cargo fuzz run --sanitizer none predicate`.
#![no_main]

use conduit_flow::{Holds, Predicate};
use serde_json::json;

fn parse(text: &str) -> Result<Predicate, String> {
    Predicate::parse(text, &|steps| match steps[0].as_str() {
        "n" => Ok(Holds::Names),
        "e" => Ok(Holds::OneOf(vec!["a".to_owned()])),
        "x" => Err("no such path".to_owned()),
        _ => Ok(Holds::Anything),
    })
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(predicate) = parse(text) else { return };
    let roots = json!({"n": ["İ ", "b"], "e": "a", "s": {"l": [1, -0.0, [null]], "t": "é", "u": u64::MAX}});
    let holds = predicate.holds(&roots);
    // The wrapping may take it past a limit.
    if let Ok(negated) = parse(&format!("!({text})")) {
        assert_ne!(negated.holds(&roots), holds);
    }
});
