//! Any text comes out as text, and JSON keeps its meaning.

use control::text::{Lines, OneLine, metric_label};

#[test]
fn only_what_acts_is_escaped() {
    let text = "é \\ \"a\"\n\t\r\x1b[2J\u{9b}\u{202e}";
    let rest = r"\r\u001b[2J\u009b\u202e";
    assert_eq!(OneLine(text).to_string(), format!(r#"é \ "a"\n\t{rest}"#));
    assert_eq!(Lines(text).to_string(), format!("é \\ \"a\"\n\t{rest}"));
    assert_eq!(metric_label("a\"\\\n\x1b"), r#"a\"\\\n\\u001b"#);
}

#[test]
fn json_keeps_its_meaning_and_a_second_pass_changes_nothing() {
    let mut rng = fastrand::Rng::with_seed(23);
    for _ in 0..2000 {
        let highest = ['\u{a0}', '\u{2100}'][rng.usize(..2)];
        let text = String::from_iter((0..12).map(|_| rng.char(..highest)));
        let shown = OneLine(serde_json::json!(text)).to_string();
        assert!(!shown.contains(char::is_control), "{shown:?}");
        assert_eq!(serde_json::from_str::<String>(&shown).unwrap(), text);
        assert_eq!(OneLine(&shown).to_string(), shown);
    }
}
