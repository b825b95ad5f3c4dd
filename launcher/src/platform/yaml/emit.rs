//! Writes YAML that versions 1.1 and 1.2 read alike. The library writes the string `no` bare, which
//! kubectl would take for a boolean.

use std::fmt::Write;

use serde_json::Value;

/// Formats `value` as YAML in which every string reads back as the same string.
pub fn to_string(value: &Value) -> String {
    lines(value).into_iter().map(|line| line + "\n").collect()
}

fn is_block(value: &Value) -> bool {
    value.as_object().is_some_and(|map| !map.is_empty())
        || value.as_array().is_some_and(|list| !list.is_empty())
}

fn lines(value: &Value) -> Vec<String> {
    let mut output = Vec::new();
    match value {
        Value::Object(map) if is_block(value) => {
            for (key, child) in map {
                if is_block(child) {
                    let indent = if child.is_array() { "" } else { "  " };
                    output.push(format!("{}:", string(key)));
                    output.extend(lines(child).iter().map(|line| format!("{indent}{line}")));
                } else {
                    output.push(format!("{}: {}", string(key), lines(child).concat()));
                }
            }
        }
        Value::Array(items) if is_block(value) => {
            for (position, line) in
                items.iter().flat_map(|item| lines(item).into_iter().enumerate())
            {
                output.push(format!("{} {line}", if position == 0 { '-' } else { ' ' }));
            }
        }
        Value::String(text) => output.push(string(text)),
        other => output.push(other.to_string()),
    }
    output
}

fn string(text: &str) -> String {
    const SPECIAL: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_bare = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:@+=".contains(&byte))
        && !text.ends_with(':')
        && !SPECIAL.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_bare {
        return text.into();
    }
    let mut quoted = String::from('"');
    for character in text.chars() {
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            '\n' => write!(quoted, "\\n"),
            ..' '
            | '\x7f'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                write!(quoted, "\\u{:04x}", u32::from(character))
            }
            _ => write!(quoted, "{character}"),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::json;

    use super::*;

    #[test]
    fn words_that_yaml_1_1_takes_for_other_things_are_quoted() {
        let value = json!({"args": ["no", "On", "1_000", "0o7", "plain", {"a": [], "b": null}]});
        let expected =
            "args:\n- \"no\"\n- \"On\"\n- \"1_000\"\n- \"0o7\"\n- plain\n- a: []\n  b: null\n";
        assert_eq!(to_string(&value), expected);
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let text = || prop_oneof![any::<String>(), "[a-z:#\\- \n\t\u{85}\u{2028}\"'\\\\]{0,8}"];
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            text().prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 24, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text(), inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn what_is_written_reads_back_the_same(value in any_value()) {
            prop_assert_eq!(serde_yaml::from_str::<Value>(&to_string(&value)).unwrap(), value);
        }
    }
}
