use fastrand::Rng;
use serde_json::json;

use super::*;

fn parse(text: &str) -> Result<Predicate, String> {
    Predicate::parse(text, &|steps| match steps[0].as_str() {
        "status" | "labels" => Ok(Holds::Names),
        "verdict" => Ok(Holds::OneOf(vec!["pass".to_owned(), "reject".to_owned()])),
        "s" => Ok(Holds::Anything),
        other => Err(format!("no {other}")),
    })
}

#[test]
fn each_operator_means_what_the_manual_says() {
    let s =
        json!({"n": 2, "zero": 0.0, "t": "a1", "none": null, "empty": [], "list": [1, "x"], "o": {}, "my-key": true});
    let roots = json!({"s": s, "status": "In Progress ", "labels": ["bug"], "verdict": "pass"});
    let truths = [
        "s.n == 2.0 && s.n === 2 && s.n != '2' && s.n > -1 && s.n <= 2e0 && s.t < 'b'",
        "!s.none && !s.none.deeper && !s.empty && !s.zero && !'' && s.o && s.list && s.my-key",
        "true || false && false",
        "!(s.none > 0) && !(s.none <= 0) && !(s.t > 1) && !(1 in s.none) && !(s.n matches '2')",
        r"s.t matches '^a\d$' && 'it\'s' == \x22it's\x22 && '1' in s.t && 1.0 in s.list && s.t in [s.n, 'a1',]",
        "s.list.length == 2 && s.list.1 == 'x' && s.t.length == 2 && s.list == [1.0, 'x'] && s.absent == null",
        "status == 'in progress' && status in ['Todo', 'IN PROGRESS'] && 'Bug' in labels && status matches '^in'",
        "verdict in ['pass'] && 9007199254740993 != 9007199254740992",
    ];
    for text in truths.map(|text| text.replace(r"\x22", "\"")) {
        assert!(parse(&text).unwrap().holds(&roots), "{text}");
        assert!(!parse(&format!("!({text})")).unwrap().holds(&roots), "{text}");
    }
}

#[test]
fn mistakes_are_named() {
    for (text, problem) in [
        ("", "ends where a value"),
        ("s.a = 1", "at `= 1`"),
        ("s.a and s.b", "at `and s.b`"),
        ("1 < s.a < 3", "at `< 3`"),
        ("(s.a", "`)`"),
        ("[1 2]", "`,` or `]`"),
        ("s.a == 'x", "not closed"),
        ("s.a == pass", "no pass"),
        ("s..a", "a value or a path"),
        ("s.a matches '('", "regular expression"),
        ("s.a matches s.b", "in quotes"),
        ("verdict in ['pass', 'rejected']", "never \"rejected\""),
        (&"!".repeat(40), "nested"),
        (&"1 || ".repeat(1000), "longer"),
    ] {
        assert!(parse(text).unwrap_err().contains(problem), "{text}: {:?}", parse(text));
    }
}

/// A formula over three flags, and its value as Rust has it.
fn formula(random: &mut Rng, flags: [bool; 3], depth: u32) -> (String, bool) {
    let (kind, index) = (if depth == 0 { 0 } else { random.u8(..5) }, random.usize(..3));
    let mut part = || formula(random, flags, depth.saturating_sub(1));
    match kind {
        0 => (format!("s.{index}"), flags[index]),
        1 => [part()].map(|(text, value)| (format!("!({text})"), !value))[0].clone(),
        _ => {
            let [(a, x), (b, y), (c, z)] = [part(), part(), part()];
            match kind {
                2 => (format!("({a}||{b} && {c})"), x || y && z),
                3 => (format!("({a} && {b} || {c})"), x && y || z),
                _ => (format!("({a} == {b} && {c} in [true])"), x == y && z),
            }
        }
    }
}

#[test]
fn random_formulas_agree_with_rust() {
    let mut random = Rng::with_seed(1);
    for _ in 0..2_000 {
        let flags = [random.bool(), random.bool(), random.bool()];
        let (text, expected) = formula(&mut random, flags, 4);
        assert_eq!(parse(&text).unwrap().holds(&json!({"s": flags})), expected, "{text} with {flags:?}");
    }
}

#[test]
fn any_text_is_refused_or_has_a_value_that_negation_reverses() {
    let pieces: Vec<&str> =
        "s s.0 s.a.b .length ( ) [ ] , ! == != < >= in matches && || ' \" \\ 1 -2.5 null é 'x'".split(' ').collect();
    let (mut random, mut accepted) = (Rng::with_seed(2), 0);
    for _ in 0..50_000 {
        let text = (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]).collect::<Vec<_>>().join(" ");
        let Ok(predicate) = parse(&text) else { continue };
        accepted += 1;
        for s in [json!(null), json!([[1], "x"]), json!({"a": {"b": 1e308}}), json!("é")] {
            let roots = json!({"s": s});
            assert_ne!(predicate.holds(&roots), parse(&format!("!({text})")).unwrap().holds(&roots), "{text}");
        }
    }
    assert!(accepted > 1_000);
}
